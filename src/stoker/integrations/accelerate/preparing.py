"""`prepare`, and the hooks that put the loaders into `save_state` and `load_state`."""

import weakref
from typing import Any

import accelerate
from torch.utils import data

from stoker.diagnostics.errors import StateError
from stoker.integrations import versions
from stoker.integrations.accelerate import files
from stoker.integrations.accelerate.wrappers import Resumable, adopt
from stoker.integrations.resume_points import warn_inexact
from stoker.loader.dataloader import DataLoader
from stoker.loader.installation import fitting, installed_options
from stoker.loader.options import DEFAULTS


def prepare(accelerator: Any, *objects: Any, **keywords: Any) -> Any:
    """As `accelerator.prepare(*objects)`, but each loader runs on Stoker and keeps its options.

    `accelerator.save_state` and `load_state` then include each rank's place in those loaders.
    """
    versions.require_names(accelerate, accelerator, "_dataloaders")
    prepared = accelerator.prepare(*objects, **keywords)
    if not hasattr(accelerator, "_stoker_hooks"):
        accelerator._stoker_hooks = hooks = _Hooks(accelerator)
        accelerator.register_save_state_pre_hook(hooks.save)
        accelerator.register_load_state_pre_hook(hooks.load)
    for given, made in zip(objects, [prepared] if len(objects) == 1 else prepared, strict=True):
        if isinstance(given, data.DataLoader):
            adopt(made, options_of(given), accelerator.device)
            accelerator._stoker_hooks.welcome(made)
    return prepared


def options_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """Stoker's keywords that it would run with, less those that have their defaults."""
    if not isinstance(loader, DataLoader):
        return fitting(installed_options, loader)
    own = {name: getattr(loader, name) for name in DEFAULTS}
    return {name: value for name, value in own.items() if value != DEFAULTS[name]}


class _Hooks:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = weakref.proxy(accelerator)
        #: A checkpoint with loaders' states, that was loaded when there was no loader.
        self._missed: str | None = None

    def welcome(self, loader: Resumable) -> None:
        loader._company = self._accelerator._dataloaders
        if (folder := self._missed) is not None:
            self._missed = None
            warn_inexact(f"{folder} was loaded before this loader was prepared", stacklevel=4)

    def save(self, models: Any, weights: Any, folder: str) -> None:
        states = [loader.state_dict() for loader in self._loaders]
        is_accumulating = not self._accelerator.sync_gradients
        files.write(folder, self._accelerator, {"loaders": states, "accumulating": is_accumulating})

    def load(self, models: Any, folder: str) -> None:
        if not self._loaders:
            self._missed = folder if files.exist(folder) else None
            return
        if (saved := files.read(folder, self._accelerator)) is None:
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
            warn_inexact(why, stacklevel=4)

    @property
    def _loaders(self) -> list[Resumable]:
        return [each for each in self._accelerator._dataloaders if isinstance(each, Resumable)]
