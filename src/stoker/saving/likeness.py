"""A cheap likeness of a dataset, to notice that it was changed after workers took their copies.

Large containers and arrays are only sampled, so a change to a few of their items can go unseen.
"""

import enum
import functools
import pathlib
import types
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker.saving import members

_MOST_OBJECTS = 1000
_MOST_ITEMS = 16
_ABSENT = object()
_MOST_NUMBERS = 1024
_VALUES = (enum.Enum, pathlib.PurePath, np.number, np.bool_, torch.dtype)


class Likeness:
    def __init__(self, dataset: Any) -> None:
        self._traits: dict[str, Any] = {}
        seen, queue = set(), deque([(type(dataset).__name__, dataset)])
        while queue and len(self._traits) < _MOST_OBJECTS:
            path, thing = queue.popleft()
            if (trait := _trait(thing)) is not None:
                self._traits[path] = trait
                continue
            is_container = members.is_container(thing)
            self._traits[path] = _Holder(thing, members.size_of(thing) if is_container else 0)
            if id(thing) not in seen:
                seen.add(id(thing))
                queue += [(f"{path}.{name}", held) for name, held in _attributes(thing)]
                if is_container:
                    queue += _some_items(path, thing)
        self._is_partial = bool(queue)

    def difference(self, dataset: Any) -> str | None:
        """The name of something in `dataset` that is not as it was."""
        excused: tuple[str, ...] = ()
        for path, trait in Likeness(dataset)._traits.items():
            before = self._traits.get(path, trait if self._is_partial else _ABSENT)
            if before == trait or path.startswith(excused):
                continue
            # A file or a connection that is opened on first use is opened by each worker too.
            is_opened = before in ("None", _ABSENT) and type(trait) is _Holder and trait.is_opaque
            name = path.rpartition(".")[2]
            is_memo = "cache" in name.lower() or (before is _ABSENT and name.startswith("_"))
            if not (is_opened or is_memo):
                return path
            excused += (f"{path}.", f"{path}[")
        return None

    def has_opened(self, dataset: Any) -> bool:
        """Whether `dataset` has gained an object, which may be a file or a connection."""
        traits = Likeness(dataset)._traits.items()
        return any(
            type(t) is _Holder and type(self._traits.get(p)) is not _Holder for p, t in traits
        )


class _Holder:
    def __init__(self, thing: Any, size: int) -> None:
        self.is_opaque = not callable(thing) and not members.is_container(thing)
        identity: Any = thing.__code__ if type(thing) is types.FunctionType else None
        if issubclass(type(thing), type | np.ufunc | types.BuiltinFunctionType):
            identity = thing.__name__
        self._form = type(thing), size, identity

    def __eq__(self, other: object) -> bool:
        return type(other) is _Holder and self._form == other._form


def _attributes(thing: Any) -> Iterable[tuple[str, Any]]:
    """With the plain defaults of its class, and without what is computed on first use."""
    if type(thing) is functools.partial:
        return [("func", thing.func), ("args", thing.args), ("keywords", thing.keywords)]
    found = dict(members.attributes(thing))
    for kind in type(thing).__mro__ if found else ():
        for name, default in vars(kind).items():
            if type(default) is functools.cached_property:
                found.pop(name, None)
            elif type(default) in members.ATOMS and not name.startswith("_"):
                found.setdefault(name, default)
    return [(name, held) for name, held in found.items() if type(name) is str]


def _trait(thing: Any) -> Any:
    """What stands for a value that holds no objects."""
    kind = type(thing)
    if kind in (str, bytes):
        return len(thing), thing[:4096]
    if kind in members.ATOMS or issubclass(kind, _VALUES):
        return hex(thing) if kind is int else repr(thing)
    if issubclass(kind, torch.Tensor):
        return _of_tensor(thing)
    if issubclass(kind, np.ndarray):
        return _of_array(thing)
    if str(kind.__module__).startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
        return thing.shape, id(thing.index)
    if kind in (set, frozenset):
        return len(thing), hash(frozenset(thing)) if len(thing) <= _MOST_NUMBERS else 0
    if kind in (list, tuple) and thing and type(thing[0]) in (int, str):
        some = thing[:: len(thing) // _MOST_NUMBERS + 1]
        if {int, str}.issuperset(map(type, some)):
            return len(thing), hash(tuple(some))
    return None


def _of_tensor(tensor: torch.Tensor) -> Any:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return type(tensor)
    # Workers see writes into shared memory, which any that torch does not own may be.
    is_private = not tensor.is_shared() and tensor.untyped_storage().resizable()
    writes = _torch.writes_to(tensor) if is_private else None
    return tensor.shape, tensor.data_ptr(), writes


def _of_array(array: Any) -> Any:
    owner = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if not isinstance(owner, np.ndarray) or array.dtype.kind not in "biufcSU":
        return array.shape  # A mapped file or shared memory, perhaps.
    some = np.asarray(array).flat[:: array.size // _MOST_NUMBERS + 1]
    return array.shape, zlib.crc32(some.tobytes())


def _some_items(path: str, container: Any) -> list[tuple[str, Any]]:
    pairs = members.items(container, _MOST_ITEMS)
    if type(container) in (list, tuple):
        step = len(container) // _MOST_ITEMS + 1
        pairs = zip(range(0, len(container), step), container[::step], strict=False)
    return [(f"{path}[{key!r}]", held) for key, held in pairs if type(key) in (int, str)]
