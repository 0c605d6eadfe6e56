"""Stoker's loader under Accelerate, with an exact `save_state` and `load_state`."""

from stoker.integrations.accelerate.preparing import prepare

__all__ = ["prepare"]
