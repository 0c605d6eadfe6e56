"""The releases of Lightning that `ExactResume` supports, and the private names that it needs."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any, TypeAlias

from stoker.integrations import versions

#: Lightning's objects, which come from either of its two packages and so have no one type.
Trainer: TypeAlias = Any
LightningModule: TypeAlias = Any
Loop: TypeAlias = Any

OLDEST = "2.5"

#: Lightning is published under two names. Each has its `Callback` in this module.
_MODULES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}

_OF_TRAINER = ("_logger_connector._first_loop_iter", "lightning_module._current_fx_name")
_OF_FIT_LOOP = (
    "_combined_loader",
    "_data_fetcher",
    "_last_train_dl_reload_epoch",
    "_should_reload_train_dl",
    "advance",
    "epoch_progress.increment_ready",
    "on_advance_end",
    "on_iteration_done",
    "on_run_start",
)
_OF_EPOCH_LOOP = (
    "_num_ready_batches_reached",
    "_on_before_fetch",
    "_restarting",
    "_results",
    "_should_accumulate",
    "_should_check_val_fx",
    "_skip_next_val",
    "batch_progress.is_last_batch",
    "on_advance_end",
    "on_run_start",
    "reset",
    "update_lr_schedulers",
    "val_loop._combined_loader",
)


def callback_classes() -> list[type]:
    """Returns each installed package's `Callback`, as a trainer accepts only its own package's.

    One package may be an old one that the program does not use, so only the newer is checked here.
    """
    names = [name for name in _MODULES if importlib.util.find_spec(name)] or ["lightning"]
    packages = [importlib.import_module(name) for name in names]
    versions.require_release(max(packages, key=lambda p: versions.release(p.__version__)), OLDEST)
    return [importlib.import_module(_MODULES[name]).Callback for name in names]


def package_of(trainer: Trainer) -> ModuleType:
    """Returns `lightning` or `pytorch_lightning`, whichever `trainer` comes from."""
    roots = (kind.__module__.partition(".")[0] for kind in type(trainer).__mro__)
    return sys.modules[next(root for root in roots if root in _MODULES)]


def check_trainer(trainer: Trainer) -> None:
    """Refuses a trainer that is too old or lacks a private name, before it loads anything."""
    package = package_of(trainer)
    versions.require_release(package, OLDEST)
    versions.require_names(package, trainer, *_OF_TRAINER)
    versions.require_names(package, trainer.fit_loop, *_OF_FIT_LOOP)
    versions.require_names(package, trainer.fit_loop.epoch_loop, *_OF_EPOCH_LOOP)
    stock_saver = sys.modules[_MODULES[package.__name__]].callbacks.ModelCheckpoint
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, stock_saver):
            names = "_every_n_train_steps", "_last_global_step_saved"
            versions.require_names(package, saver, *names)


def check_fetcher(trainer: Trainer) -> None:
    """Refuses a trainer that lacks a private name of the objects that it makes for its loaders."""
    package = package_of(trainer)
    fit = trainer.fit_loop
    combined = fit._combined_loader
    fetcher = fit._data_fetcher
    versions.require_names(package, combined, "_mode", "_iterator.iterators")
    if combined._mode == "max_size_cycle":
        versions.require_names(package, combined, "_iterator._consumed")
    versions.require_names(package, fetcher, "iterator", "length", "reset")
    # The fetcher for a `training_step(dataloader_iter)` reads nothing ahead.
    if not hasattr(fetcher, "iterator_wrapper"):
        versions.require_names(package, fetcher, "batches")
