"""Exact resume under Lightning: `Trainer(callbacks=[ExactResume()])`."""

from stoker.integrations.lightning.callback import ExactResume

__all__ = ["ExactResume"]
