"""Calling `on_train_epoch_start` again, for an epoch that is resumed in its middle.

Those hooks set what no checkpoint holds: an accumulation, a dropout rate, frozen layers, a
dataset's samples. They may also change what one does hold, which must not happen twice.
"""

import copy

import torch

from stoker._types import UserObject
from stoker.integrations.lightning.internals import Trainer


def replay_epoch_start(trainer: Trainer) -> None:
    """Calls the hooks, and then restores everything that has a `state_dict`."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    module = trainer.lightning_module
    holders = [module, *trainer.optimizers, *schedulers, *trainer.callbacks]
    states = [_copy_on_cpu(holder.state_dict()) for holder in holders]
    for listener in (*trainer.callbacks, module):
        module._current_fx_name = "on_train_epoch_start"  # Which lets the hook log.
        listener.on_train_epoch_start(*() if listener is module else (trainer, module))
    module._current_fx_name = None
    for holder, state in zip(holders, states, strict=True):
        if holder is module:
            module.load_state_dict(state, strict=False)  # Its `state_dict` may leave parts out.
        elif state:
            holder.load_state_dict(state)


def _copy_on_cpu(state: UserObject) -> UserObject:
    if isinstance(state, torch.Tensor):
        return state.detach().to("cpu", copy=True) if state.ndim else state.detach().clone()
    if isinstance(state, dict):
        copied = copy.copy(state)
        copied.update({key: _copy_on_cpu(member) for key, member in state.items()})
        return copied
    return list(map(_copy_on_cpu, state)) if type(state) is list else state
