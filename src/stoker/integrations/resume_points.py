"""Putting a loader back exactly as it was, for a framework that goes on in the middle of a loop.

`load_state_dict` makes the next pass the rest of the saved epoch. A framework may instead drop that
epoch, or hold a batch that it has read ahead. So an adapter saves a resume point, which is the
loader's state from before such batches. To resume, it opens the saved epoch's iterator, reads those
batches again, and then restores every generator.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from stoker._types import AnyLoader
from stoker.diagnostics.data_warnings import warn
from stoker.loader import extension
from stoker.loader.extension import Generators, StateDict

#: The version of what the adapters store around a loader's state, which has a version of its own.
VERSION = 1

#: A loader's state, with the dataset's epoch under `dataset_epoch`.
ResumePoint = StateDict


def check(saved: object) -> None:
    """Raises `StateError` unless `saved` is an adapter's entry in a format that can be read."""
    version = saved.get("format_version") if isinstance(saved, Mapping) else None
    extension.check_version(version, VERSION)


def warn_inexact(why: str) -> None:
    """Warns that a checkpoint cannot be resumed exactly."""
    warn("inexact-checkpoint", f"{why}, so this run will differ from an unbroken one.")


def take(loader: AnyLoader) -> ResumePoint | Exception:
    """Returns the loader's resume point, or an error for `usable` to raise if it is ever saved."""
    try:
        state = extension.save_state(loader)
    except Exception as error:
        return error.with_traceback(None)
    # It is set by hooks and loops, which do not run again in the middle of an epoch.
    dataset = loader.dataset
    epoch: Any = getattr(dataset, "epoch", None) if hasattr(type(dataset), "set_epoch") else None
    return state | {"dataset_epoch": int(epoch) if hasattr(epoch, "__index__") else None}


def usable(point: ResumePoint | Exception) -> ResumePoint:
    """Returns a resume point that is about to be saved, or raises the error from taking it."""
    if isinstance(point, Exception):
        raise point
    return point


def load(loader: AnyLoader, point: ResumePoint) -> None:
    """Loads a resume point. Call `extension.reopen` next, before the loader is iterated."""
    extension.load_state(loader, point)
    if (epoch := point["dataset_epoch"]) is not None and hasattr(loader.dataset, "set_epoch"):
        loader.dataset.set_epoch(epoch)


def generators(loaders: Iterable[AnyLoader], device: torch.device | None) -> Generators:
    """Returns the loaders' generators, and those that a model on `device` draws from."""
    found = extension.global_generators()
    for number, loader in enumerate(loaders):
        own = extension.generators_of(loader)
        found |= {f"{number}.{name}": generator for name, generator in own.items()}
    if device is not None and hasattr(getattr(torch, device.type, None), "get_rng_state"):
        found[device.type] = _DeviceGenerator(device)
    return found


class _DeviceGenerator:
    """An accelerator's default generator, in the form that `Generators` holds."""

    def __init__(self, device: torch.device) -> None:
        self._module = getattr(torch, device.type)
        self._device = device

    def read(self) -> torch.Tensor:
        return self._module.get_rng_state(self._device)  # type: ignore[no-any-return]

    def write(self, state: torch.Tensor) -> None:
        self._module.set_rng_state(state.cpu(), self._device)
