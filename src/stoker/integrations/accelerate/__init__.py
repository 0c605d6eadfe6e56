"""Stoker's loader under Accelerate, with an exact `save_state` and `load_state`.

`preparing` has the entry point and the checkpoint hooks, which write `files`. `wrappers` makes
Accelerate's wrapper resumable, and puts a `read_ahead` loader inside it.
"""

from stoker.integrations.accelerate.preparing import prepare

__all__ = ["prepare"]
