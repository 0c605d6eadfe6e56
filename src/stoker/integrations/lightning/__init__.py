"""Exact resume under Lightning: `Trainer(callbacks=[ExactResume()])`.

`callback` saves and restores three things for each rank: the position in Lightning's `loops`, the
loaders through `loader_tracker`, and the `logs`. `hook_replay` repeats a resumed epoch's first
hooks, and `internals` checks the private names of Lightning that all of these need.
"""

from stoker.integrations.lightning.callback import ExactResume

__all__ = ["ExactResume"]
