"""Putting a loader back exactly as it was, for a framework that goes on in the middle of a loop.

`load_state_dict` makes the next pass the rest of the saved epoch. A framework may instead drop that
epoch, or hold a batch that it has read ahead. So the adapters open the saved epoch's iterator, read
again what had been read ahead, and then restore every generator. After that, nothing tells the
loader from the one that was saved.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker import _torch
from stoker.checkpoint import save_load
from stoker.checkpoint.state_format import State, check_version
from stoker.diagnostics.errors import DataWarning
from stoker.loader.engine import Engine
from stoker.loader.installation import engine_of
from stoker.randomness.generators import Generators, global_generators
from stoker.sampling.sampler_info import SamplerInfo

#: Of what the adapters store around a loader's state, which has a version of its own.
VERSION = 1


def check(saved: Any) -> None:
    check_version(saved.get("format_version") if isinstance(saved, Mapping) else None, VERSION)


def warn_inexact(why: str, stacklevel: int = 2) -> None:
    message = f"{why}, so this run will differ from an unbroken one."
    warnings.warn(message, DataWarning, stacklevel=stacklevel)


def take(loader: DataLoader[Any]) -> State | Exception:
    """An error waits for `usable`, since most bookmarks are never saved."""
    try:
        state = save_load.save(loader, _engine(loader).ledger)
    except Exception as error:
        return error.with_traceback(None)
    # It is set by hooks and loops, which do not run again in the middle of an epoch.
    dataset: Any = loader.dataset
    epoch: Any = getattr(dataset, "epoch", None) if hasattr(type(dataset), "set_epoch") else None
    return state | {"dataset_epoch": int(epoch) if hasattr(epoch, "__index__") else None}


def usable(bookmark: State | Exception) -> State:
    if isinstance(bookmark, Exception):
        raise bookmark
    return bookmark


def load(loader: DataLoader[Any], bookmark: State) -> None:
    """Check that it fits. `reopen` follows, before the loader is iterated."""
    _engine(loader).load(loader, bookmark)
    if (epoch := bookmark["dataset_epoch"]) is not None and hasattr(loader.dataset, "set_epoch"):
        loader.dataset.set_epoch(epoch)


def reopen(loader: DataLoader[Any]) -> Iterator[Any]:
    """The iterator that was open. Whether or not it is used, the next pass is a new epoch."""
    ledger = _engine(loader).ledger
    if ledger.loaded is None or ledger.loaded["position"] is None:
        return iter(())
    if not ledger.is_foreign:
        _generators(loader).write(ledger.loaded["generators"])
    iterator = iter(loader)
    ledger.loaded = None
    return iterator


def choose_epoch(loader: DataLoader[Any], epoch: int) -> None:
    """As `set_epoch`, less what it tells the dataset: that is the framework's business."""
    _engine(loader).ledger.epochs.set(SamplerInfo(_torch.index_sampler(loader)), epoch)


def next_epoch(loader: DataLoader[Any]) -> int:
    return _engine(loader).ledger.epochs.counted


def generators(loaders: Iterable[DataLoader[Any]], device: torch.device | None) -> Generators:
    """The loaders' own, and those that a model draws from."""
    found = global_generators()
    for number, loader in enumerate(loaders):
        found |= {f"{number}.{name}": each for name, each in _generators(loader).items()}
    if device is not None and hasattr(getattr(torch, device.type, None), "get_rng_state"):
        found[device.type] = _Device(device)
    return found


class _Device:
    def __init__(self, device: torch.device) -> None:
        self._module, self._device = getattr(torch, device.type), device

    def read(self) -> torch.Tensor:
        return self._module.get_rng_state(self._device)  # type: ignore[no-any-return]

    def write(self, state: torch.Tensor) -> None:
        self._module.set_rng_state(state.cpu(), self._device)


def _generators(loader: DataLoader[Any]) -> Generators:
    sampler_info = SamplerInfo(_torch.index_sampler(loader))
    return save_load.generators_of(loader, _engine(loader).ledger, sampler_info)


def _engine(loader: DataLoader[Any]) -> Engine:
    engine = engine_of(loader)
    assert engine is not None
    return engine
