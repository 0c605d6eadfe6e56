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
from stoker.objects import members, references

_MAX_OBJECTS = 1000
_MAX_ITEMS = 16
_MAX_TRANSFORMS = 128
_ABSENT = object()
_SELVES = ("self", "__self__")
_MAX_NUMBERS = 1024
_VALUES = (enum.Enum, pathlib.PurePath, np.number, np.bool_, torch.dtype)


class DatasetFingerprint:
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
        while queue and len(self._traits) < _MAX_OBJECTS:
            path, obj, names = queue.popleft()
            if (trait := _trait(obj)) is not None:
                self._traits[path] = trait
                continue
            is_container = members.is_container(obj)
            self._traits[path] = _Holder(obj, members.size_of(obj) if is_container else 0)
            if id(obj) in seen:
                continue
            seen.add(id(obj))
            found = [(f"{path}.{name}", held) for name, held in _attributes(obj, names)]
            found += _some_items(path, obj) if is_container else []
            entries = [(at, held, None if callable(held) else names) for at, held in found]
            entries += _read_by_code(path, obj)
            # Transforms go first, so that many records cannot crowd them out.
            queue.extendleft(reversed([entry for entry in entries if _is_transform(entry[1])]))
            queue += [entry for entry in entries if not _is_transform(entry[1])]
        self._is_partial = bool(queue)

    def difference(self) -> str | None:
        """The name of something that is not as it was."""
        excused: tuple[str, ...] = ()
        for path, trait in DatasetFingerprint(self._dataset, **self._others)._traits.items():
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
        traits = DatasetFingerprint(self._dataset, **self._others)._traits.items()
        return any(
            type(t) is _Holder and type(self._traits.get(p)) is not _Holder for p, t in traits
        )


class _Holder:
    def __init__(self, obj: Any, size: int) -> None:
        self.is_opaque = not callable(obj) and not members.is_container(obj)
        identity: Any = obj.__code__ if type(obj) is types.FunctionType else None
        if issubclass(type(obj), type | np.ufunc | types.BuiltinFunctionType):
            identity = obj.__name__
        self._form = type(obj), size, identity

    def __eq__(self, other: object) -> bool:
        return type(other) is _Holder and self._form == other._form


def _is_transform(obj: Any) -> bool:
    """Whether `obj` is callable, or a list that begins with something that is."""
    return callable(obj[0] if type(obj) in (list, tuple) and obj else obj)


def _read_by_code(path: str, obj: Any) -> list[tuple[str, Any, Container[str] | None]]:
    """What an object's code reaches apart from its attributes.

    That is often a configuration or a trainer, of which only the attributes that it names matter.
    """
    if type(obj) is types.MethodType:
        found = [("__self__", obj.__self__), ("__func__", obj.__func__)]
    elif type(obj) is types.FunctionType:
        is_users = str(obj.__module__).partition(".")[0] not in ("torch", "stoker")
        found = references.enclosed(obj) + references.globals_read(obj) if is_users else []
    else:
        found = references.globals_read(obj)
    found = [pair for pair in found if not issubclass(type(pair[1]), type | types.ModuleType)]
    names = references.names_used(obj) if found else ()
    return [
        (f"{path}.{name}", held, None if callable(held) and name not in _SELVES else names)
        for name, held in found
        if type(held) is not types.FunctionType or name == "__func__" or _is_near(held, obj)
    ]


def _is_near(function: types.FunctionType, user: Any) -> bool:
    """Whether a function is from the module of the code that uses it, and so of no library."""
    return (
        function.__module__ == (user if type(user) is types.FunctionType else type(user)).__module__
    )


def _attributes(obj: Any, names: Container[str] | None) -> Iterable[tuple[str, Any]]:
    """With the plain defaults of its class, and without what is computed on first use."""
    if type(obj) is functools.partial:
        return [("func", obj.func), ("args", obj.args), ("keywords", obj.keywords)]
    found = dict(members.own_attributes(obj))
    for kind in type(obj).__mro__ if found else ():
        for name, default in vars(kind).items():
            if type(default) is functools.cached_property:
                found.pop(name, None)
            elif type(default) in members.ATOMS and not name.startswith("_"):
                found.setdefault(name, default)
    wanted = found if names is None else names
    return [(name, held) for name, held in found.items() if type(name) is str and name in wanted]


def _trait(obj: Any) -> Any:
    """What stands for a value that holds no objects."""
    kind = type(obj)
    if kind in (str, bytes):
        return len(obj), obj[:4096]
    if kind in members.ATOMS or issubclass(kind, _VALUES):
        return hex(obj) if kind is int else repr(obj)
    if issubclass(kind, torch.Tensor):
        return _of_tensor(obj)
    if issubclass(kind, np.ndarray):
        return _of_array(obj)
    if str(kind.__module__).startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
        return obj.shape, id(obj.index)
    if kind in (set, frozenset):
        return len(obj), hash(frozenset(obj)) if len(obj) <= _MAX_NUMBERS else 0
    if kind in (list, tuple) and obj and type(obj[0]) in (int, str):
        some = obj[:: len(obj) // _MAX_NUMBERS + 1]
        if {int, str}.issuperset(map(type, some)):
            return len(obj), hash(tuple(some))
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
    some = np.asarray(array).flat[:: array.size // _MAX_NUMBERS + 1]
    return array.shape, zlib.crc32(some.tobytes())


def _some_items(path: str, container: Any) -> list[tuple[str, Any]]:
    pairs = members.items(container, _MAX_ITEMS)
    if type(container) in (list, tuple):
        step = len(container) // (_MAX_TRANSFORMS if _is_transform(container) else _MAX_ITEMS) + 1
        pairs = zip(range(0, len(container), step), container[::step], strict=False)
    return [(f"{path}[{key!r}]", held) for key, held in pairs if type(key) in (int, str)]
