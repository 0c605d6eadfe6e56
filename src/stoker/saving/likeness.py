"""A cheap likeness of a dataset, to notice that it was changed after workers took their copies.

Large containers and arrays are only sampled, so a change to a few of their items can go unseen.
"""

import enum
import functools
import pathlib
import types
import zlib
from collections import deque
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker.saving import members, references

_MOST_OBJECTS = 1000
_MOST_ITEMS = 16
_MOST_TRANSFORMS = 128
_ABSENT = object()
_SELVES = ("self", "__self__")
_MOST_NUMBERS = 1024
_VALUES = (enum.Enum, pathlib.PurePath, np.number, np.bool_, torch.dtype)


class Likeness:
    """What a dataset and other objects are like now, with what their code reads."""

    def __init__(self, dataset: Any, **others: Any) -> None:
        self._dataset = dataset
        self._others = others
        self._traits: dict[str, Any] = {}
        roots = {type(dataset).__name__: dataset, **others}
        seen = set()
        # Each object comes with the names of the attributes that matter, or None if all do.
        queue: deque[tuple[str, Any, Container[str] | None]] = deque(
            (path, root, None) for path, root in roots.items()
        )
        while queue and len(self._traits) < _MOST_OBJECTS:
            path, thing, names = queue.popleft()
            if (trait := _trait(thing)) is not None:
                self._traits[path] = trait
                continue
            is_container = members.is_container(thing)
            self._traits[path] = _Holder(thing, members.size_of(thing) if is_container else 0)
            if id(thing) in seen:
                continue
            seen.add(id(thing))
            found = [(f"{path}.{name}", held) for name, held in _attributes(thing, names)]
            found += _some_items(path, thing) if is_container else []
            entries = [(at, held, None if callable(held) else names) for at, held in found]
            entries += _read_by_code(path, thing)
            # Transforms go first, so that many records cannot crowd them out.
            queue.extendleft(reversed([entry for entry in entries if _is_transform(entry[1])]))
            queue += [entry for entry in entries if not _is_transform(entry[1])]
        self._is_partial = bool(queue)

    def difference(self) -> str | None:
        """The name of something that is not as it was."""
        excused: tuple[str, ...] = ()
        for path, trait in Likeness(self._dataset, **self._others)._traits.items():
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

    def has_opened(self) -> bool:
        """Whether the dataset has gained an object, which may be a file or a connection."""
        traits = Likeness(self._dataset, **self._others)._traits.items()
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


def _is_transform(thing: Any) -> bool:
    """Whether `thing` is callable, or a list that begins with something that is."""
    return callable(thing[0] if type(thing) in (list, tuple) and thing else thing)


def _read_by_code(path: str, thing: Any) -> list[tuple[str, Any, Container[str] | None]]:
    """What an object's code reaches apart from its attributes.

    That is often a configuration or a trainer, of which only the attributes that it names matter.
    """
    if type(thing) is types.MethodType:
        found = [("__self__", thing.__self__), ("__func__", thing.__func__)]
    elif type(thing) is types.FunctionType:
        is_users = str(thing.__module__).partition(".")[0] not in ("torch", "stoker")
        found = references.enclosed(thing) + references.globals_read(thing) if is_users else []
    else:
        found = references.globals_read(thing)
    found = [pair for pair in found if not issubclass(type(pair[1]), type | types.ModuleType)]
    names = references.names_used(thing) if found else ()
    return [
        (f"{path}.{name}", held, None if callable(held) and name not in _SELVES else names)
        for name, held in found
        if type(held) is not types.FunctionType or name == "__func__" or _is_near(held, thing)
    ]


def _is_near(function: types.FunctionType, user: Any) -> bool:
    """Whether a function is from the module of the code that uses it, and so of no library."""
    return (
        function.__module__ == (user if type(user) is types.FunctionType else type(user)).__module__
    )


def _attributes(thing: Any, names: Container[str] | None) -> Iterable[tuple[str, Any]]:
    """With the plain defaults of its class, and without what is computed on first use."""
    if type(thing) is functools.partial:
        return [("func", thing.func), ("args", thing.args), ("keywords", thing.keywords)]
    found = dict(members.own_attributes(thing))
    for kind in type(thing).__mro__ if found else ():
        for name, default in vars(kind).items():
            if type(default) is functools.cached_property:
                found.pop(name, None)
            elif type(default) in members.ATOMS and not name.startswith("_"):
                found.setdefault(name, default)
    wanted = found if names is None else names
    return [(name, held) for name, held in found.items() if type(name) is str and name in wanted]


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
        step = len(container) // (_MOST_TRANSFORMS if _is_transform(container) else _MOST_ITEMS) + 1
        pairs = zip(range(0, len(container), step), container[::step], strict=False)
    return [(f"{path}[{key!r}]", held) for key, held in pairs if type(key) in (int, str)]
