"""A cheap likeness of a dataset, to notice that it was changed after workers took their copies.

Large containers and arrays are only sampled, so a change to a few of their items can go unseen.
"""

import enum
import pathlib
import zlib
from collections import deque
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker.saving import members

_MOST_OBJECTS = 1000
_MOST_ITEMS = 16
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
                queue += [(f"{path}.{name}", held) for name, held in members.attributes(thing)]
                if is_container:
                    queue += _some_items(path, thing)

    def difference(self, dataset: Any) -> str | None:
        """The name of something in `dataset` that is not as it was."""
        for path, trait in Likeness(dataset)._traits.items():
            before = self._traits.get(path, trait)
            # A file or a connection that is opened on first use is opened by each worker too.
            is_opened = before == "None" and type(trait) is _Holder and not trait.is_callable
            if before != trait and not is_opened:
                return path
        return None


class _Holder:
    def __init__(self, thing: Any, size: int) -> None:
        self.is_callable = callable(thing)
        code = getattr(thing, "__code__", None) if type(thing) is type(_trait) else None
        self._form = type(thing), size, code

    def __eq__(self, other: object) -> bool:
        return type(other) is _Holder and self._form == other._form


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
    if kind.__module__.startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
        return thing.shape, id(thing.index)
    if kind in (list, tuple) and thing and type(thing[0]) in (int, str):
        some = thing[:: len(thing) // _MOST_NUMBERS + 1]
        if {int, str}.issuperset(map(type, some)):
            return len(thing), hash(tuple(some))
    return None


def _of_tensor(tensor: torch.Tensor) -> Any:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return type(tensor)
    # Workers see writes into shared memory.
    writes = None if tensor.is_meta or tensor.is_shared() else _torch.writes_to(tensor)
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
