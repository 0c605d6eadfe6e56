"""`DatasetFingerprint`, which notices that a dataset changed after workers took their copies.

Large containers and arrays are only sampled, so a change to a few of their items can go unseen.
"""

import enum
import functools
import pathlib
import types
import zlib
from collections import deque
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import _torch
from stoker._types import UserDataset, UserObject
from stoker.objects import members, references

_MAX_OBJECTS = 1000
_MAX_ITEMS = 16
_MAX_TRANSFORMS = 128
_ABSENT = object()
_SELF_NAMES = ("self", "__self__")
_MAX_NUMBERS = 1024
_VALUES = (enum.Enum, pathlib.PurePath, np.number, np.bool_, torch.dtype)


class _Entry(NamedTuple):
    """An object that is waiting to be summarised."""

    path: str
    obj: UserObject
    #: The names of the attributes that matter, or None if all do.
    names: Container[str] | None


class DatasetFingerprint:
    """A cheap summary of a dataset and other objects, with what their code reads."""

    def __init__(self, dataset: UserDataset, **others: UserObject) -> None:
        self._dataset = dataset
        self._others = others
        self._summaries: dict[str, object] = {}
        roots = {type(dataset).__name__: dataset, **others}
        seen = set()
        queue: deque[_Entry] = deque(_Entry(path, root, None) for path, root in roots.items())
        while queue and len(self._summaries) < _MAX_OBJECTS:
            path, obj, names = queue.popleft()
            if (summary := _summary_of(obj)) is not None:
                self._summaries[path] = summary
                continue
            is_container = members.is_container(obj)
            self._summaries[path] = _ObjectSummary(obj, members.size_of(obj) if is_container else 0)
            if id(obj) in seen:
                continue
            seen.add(id(obj))
            found = [(f"{path}.{name}", held) for name, held in _attributes(obj, names)]
            found += _some_items(path, obj) if is_container else []
            entries = [_Entry(at, held, None if callable(held) else names) for at, held in found]
            entries += _read_by_code(path, obj)
            # Transforms go first, so that many records cannot crowd them out.
            queue.extendleft(reversed([entry for entry in entries if _is_transform(entry.obj)]))
            queue += [entry for entry in entries if not _is_transform(entry.obj)]
        self._is_partial = bool(queue)

    def difference(self) -> str | None:
        """Returns the path of something that has changed, such as `Photos.transform`, or None."""
        ignored: tuple[str, ...] = ()
        for path, summary in DatasetFingerprint(self._dataset, **self._others)._summaries.items():
            before = self._summaries.get(path, summary if self._is_partial else _ABSENT)
            if before == summary or path.startswith(ignored):
                continue
            # A file or a connection that is opened on first use is opened by each worker too.
            is_opened = (
                before in ("None", _ABSENT)
                and type(summary) is _ObjectSummary
                and summary.is_opaque
            )
            name = path.rpartition(".")[2]
            is_memo = "cache" in name.lower() or (before is _ABSENT and name.startswith("_"))
            if not (is_opened or is_memo):
                return path
            ignored += (f"{path}.", f"{path}[")
        return None

    def has_opened(self) -> bool:
        """Returns whether the dataset has gained an object, which may be a file or a connection."""
        summaries = DatasetFingerprint(self._dataset, **self._others)._summaries.items()
        return any(
            type(t) is _ObjectSummary and type(self._summaries.get(p)) is not _ObjectSummary
            for p, t in summaries
        )


class _ObjectSummary:
    """The summary of an object whose members are summarised separately."""

    def __init__(self, obj: UserObject, size: int) -> None:
        self.is_opaque = not callable(obj) and not members.is_container(obj)
        identity: Any = obj.__code__ if type(obj) is types.FunctionType else None
        if issubclass(type(obj), type | np.ufunc | types.BuiltinFunctionType):
            identity = obj.__name__
        self._key = type(obj), size, identity

    def __eq__(self, other: object) -> bool:
        return type(other) is _ObjectSummary and self._key == other._key


def _is_transform(obj: UserObject) -> bool:
    """Returns whether `obj` is callable, or a list that begins with something that is."""
    return callable(obj[0] if type(obj) in (list, tuple) and obj else obj)


def _read_by_code(path: str, obj: UserObject) -> list[_Entry]:
    """Returns what an object's code reaches apart from its attributes.

    That is often a configuration or a trainer, of which only the attributes that it names matter.
    """
    if type(obj) is types.MethodType:
        found = [("__self__", obj.__self__), ("__func__", obj.__func__)]
    elif type(obj) is types.FunctionType:
        is_users = str(obj.__module__).partition(".")[0] not in ("torch", "stoker")
        found = references.enclosed(obj) + references.globals_read(obj) if is_users else []
    else:
        found = references.globals_read(obj)
    found = [(n, held) for n, held in found if not issubclass(type(held), type | types.ModuleType)]
    names = references.names_used(obj) if found else ()
    return [
        _Entry(
            f"{path}.{name}", held, None if callable(held) and name not in _SELF_NAMES else names
        )
        for name, held in found
        if type(held) is not types.FunctionType
        or name == "__func__"
        or _is_from_same_module(held, obj)
    ]


def _is_from_same_module(function: types.FunctionType, user: UserObject) -> bool:
    """Returns whether a function is from the module of the code that uses it."""
    return (
        function.__module__ == (user if type(user) is types.FunctionType else type(user)).__module__
    )


def _attributes(obj: UserObject, names: Container[str] | None) -> Iterable[tuple[str, Any]]:
    """Returns an object's attributes and its class's plain defaults, less cached properties."""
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


def _summary_of(obj: UserObject) -> object:
    """Returns the summary of a value that holds no objects, or None for any other."""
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


def _of_tensor(tensor: torch.Tensor) -> object:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return type(tensor)
    # Workers see writes into shared memory, which any that torch does not own may be.
    is_private = not tensor.is_shared() and tensor.untyped_storage().resizable()
    writes = _torch.version_counter(tensor) if is_private else None
    return tensor.shape, tensor.data_ptr(), writes


def _of_array(array: Any) -> object:
    owner = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if not isinstance(owner, np.ndarray) or array.dtype.kind not in "biufcSU":
        return array.shape  # A mapped file or shared memory, perhaps.
    some = np.asarray(array).flat[:: array.size // _MAX_NUMBERS + 1]
    return array.shape, zlib.crc32(some.tobytes())


def _some_items(path: str, container: UserObject) -> list[tuple[str, Any]]:
    pairs = members.items(container, _MAX_ITEMS)
    if type(container) in (list, tuple):
        step = len(container) // (_MAX_TRANSFORMS if _is_transform(container) else _MAX_ITEMS) + 1
        pairs = zip(range(0, len(container), step), container[::step], strict=False)
    return [(f"{path}[{key!r}]", held) for key, held in pairs if type(key) in (int, str)]
