"""`prepare`, and the hooks that put the loaders into `save_state` and `load_state`."""

import weakref
from typing import Any

from torch.utils import data

from stoker.diagnostics.errors import StateError
from stoker.integrations.accelerate import files
from stoker.integrations.accelerate.wrappers import Resumable, adopt
from stoker.loader.dataloader import DataLoader
from stoker.loader.options import DEFAULTS


def prepare(accelerator: Any, *objects: Any, **keywords: Any) -> Any:
    """As `accelerator.prepare(*objects)`, but each loader runs on Stoker and keeps its options.

    `accelerator.save_state` and `load_state` then include each rank's place in those loaders.
    """
    prepared = accelerator.prepare(*objects, **keywords)
    for given, made in zip(objects, [prepared] if len(objects) == 1 else prepared, strict=True):
        if isinstance(given, data.DataLoader):
            is_ours = isinstance(given, DataLoader)
            options = {name: getattr(given, name) for name in DEFAULTS if is_ours}
            adopt(made, options, accelerator.device)
    if not hasattr(accelerator, "_stoker_hooks"):
        accelerator._stoker_hooks = hooks = _Hooks(accelerator)
        accelerator.register_save_state_pre_hook(hooks.save)
        accelerator.register_load_state_pre_hook(hooks.load)
    return prepared


class _Hooks:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = weakref.proxy(accelerator)

    def save(self, models: Any, weights: Any, folder: str) -> None:
        states = [loader.state_dict() for loader in self._loaders]
        files.write(folder, self._accelerator, {"loaders": states})

    def load(self, models: Any, folder: str) -> None:
        if not self._loaders or (saved := files.read(folder, self._accelerator)) is None:
            return
        if len(saved["loaders"]) != len(self._loaders):
            raise StateError(
                f"{folder} was saved with {len(saved['loaders'])} prepared loaders, and this run "
                f"has {len(self._loaders)}. Prepare the same ones, in the same order."
            )
        for loader, state in zip(self._loaders, saved["loaders"], strict=True):
            loader.load_state_dict(state)

    @property
    def _loaders(self) -> list[Resumable]:
        return [each for each in self._accelerator._dataloaders if isinstance(each, Resumable)]
