"""`prepare`, and the hooks that put the loaders into `save_state` and `load_state`."""

import weakref
from typing import Any, TypedDict

import accelerate
from torch.utils import data

from stoker import DataLoader
from stoker._types import AnyLoader, UserObject
from stoker.diagnostics.errors import StateError
from stoker.integrations import versions
from stoker.integrations.accelerate import files
from stoker.integrations.accelerate.wrappers import Resumable, WrapperState, adopt
from stoker.integrations.resume_points import warn_inexact
from stoker.loader.extension import DEFAULTS, installed_options, usable_options


def prepare(
    accelerator: accelerate.Accelerator, *objects: UserObject, **keywords: UserObject
) -> UserObject:
    """Does what `accelerator.prepare(*objects)` does, but keeps each loader on Stoker.

    `accelerator.save_state` and `load_state` then include each rank's position in those loaders, so
    a resumed loop needs no `skip_first_batches`.

    Args:
        accelerator: The `accelerate.Accelerator`.
        *objects: Models, optimisers, schedulers and loaders, as for `accelerator.prepare`.
        **keywords: Passed on to `accelerator.prepare`.

    Returns:
        The prepared object if one was given, or else a tuple of them.

    Raises:
        RuntimeError: If the installed Accelerate lacks something that exact resume relies on.

    Example:
        >>> from accelerate import Accelerator
        >>> loader = prepare(Accelerator(cpu=True), DataLoader(range(4), batch_size=2))
        >>> list(loader)
        [tensor([0, 1]), tensor([2, 3])]
    """
    versions.require_names(accelerate, accelerator, "_dataloaders")
    prepared = accelerator.prepare(*objects, **keywords)
    if not hasattr(accelerator, "_stoker_hooks"):
        hooks = _Hooks(accelerator)
        accelerator._stoker_hooks = hooks
        accelerator.register_save_state_pre_hook(hooks.save)
        accelerator.register_load_state_pre_hook(hooks.load)
    for given, made in zip(objects, [prepared] if len(objects) == 1 else prepared, strict=True):
        if isinstance(given, data.DataLoader):
            adopt(made, options_of(given), accelerator.device)
            accelerator._stoker_hooks.add_loader(made)
    return prepared


def options_of(loader: AnyLoader) -> dict[str, Any]:
    """Returns the values of Stoker's own keywords for a loader, where they are not the defaults."""
    if not isinstance(loader, DataLoader):
        return usable_options(installed_options, loader)
    own = {name: getattr(loader, name) for name in DEFAULTS}
    return {name: value for name, value in own.items() if value != DEFAULTS[name]}


class _File(TypedDict):
    """What each rank adds to a checkpoint."""

    loaders: list[WrapperState]
    #: Whether it was saved between two optimiser steps.
    accumulating: bool


class _Hooks:
    """Adds an accelerator's prepared loaders to its `save_state` and `load_state`."""

    def __init__(self, accelerator: accelerate.Accelerator) -> None:
        self._accelerator = weakref.proxy(accelerator)
        #: A checkpoint with loaders' states, that was loaded when there was no loader.
        self._missed: str | None = None

    def add_loader(self, loader: Resumable) -> None:
        loader._prepared_together = self._accelerator._dataloaders
        if (folder := self._missed) is not None:
            self._missed = None
            warn_inexact(f"{folder} was loaded before this loader was prepared")

    def save(self, models: object, weights: object, folder: str) -> None:
        states = [loader.state_dict() for loader in self._loaders]
        is_accumulating = not self._accelerator.sync_gradients
        files.write(folder, self._accelerator, _File(loaders=states, accumulating=is_accumulating))

    def load(self, models: object, folder: str) -> None:
        if not self._loaders:
            self._missed = folder if files.exist(folder) else None
            return
        saved: _File | None = files.read(folder, self._accelerator)
        if saved is None:
            return
        if len(saved["loaders"]) != len(self._loaders):
            raise StateError(
                f"{folder} was saved with {len(saved['loaders'])} prepared loaders, and this run "
                f"has {len(self._loaders)}. Prepare the same ones, in the same order."
            )
        for loader, state in zip(self._loaders, saved["loaders"], strict=True):
            loader.load_state_dict(state)
        if saved["accumulating"]:
            why = f"{folder} was saved between two optimiser steps, without the gradients so far"
            warn_inexact(why)

    @property
    def _loaders(self) -> list[Resumable]:
        return [each for each in self._accelerator._dataloaders if isinstance(each, Resumable)]
