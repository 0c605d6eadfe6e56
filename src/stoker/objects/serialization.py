"""Converting values to plain data, which `torch.load(weights_only=True)` accepts, and back."""

import pickle
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from stoker._types import PlainData, UserObject
from stoker.objects import members

_TAG = "__stoker__"
_ATOMS = frozenset({int, float, bool, str, type(None)})
# Rough seconds to copy and send an object, an atom inside a container, and a byte of an array.
_OBJECT_SECONDS = 4e-6
_ATOM_SECONDS = 3e-8
_BYTE_SECONDS = 2e-9


def to_plain(value: UserObject) -> PlainData:
    """Returns a deep copy as plain data. Objects of unknown types are copied by pickling."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is bytes:
        # torch refuses the way in which empty bytes are pickled.
        return value or {_TAG: "no bytes"}
    if kind in (list, tuple):
        kinds = set(map(type, value))
        if kind is list and kinds == {np.int64}:
            return _tagged("scalars", "=i8", [len(value)], np.array(value).tobytes())
        return kind(value if kinds <= _ATOMS else map(to_plain, value))
    if kind is range:
        return {_TAG: "range", "ends": [value.start, value.stop, value.step]}
    if kind is dict:
        return {key: to_plain(member) for key, member in value.items()}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        form = "array" if kind is np.ndarray else "scalar"
        return _tagged(form, value.dtype.str, value.shape, value.tobytes())
    if kind is torch.Tensor and value.is_cpu and value.layout is torch.strided and value.numel():
        memory = value.detach().clone().reshape(-1).view(torch.uint8).numpy().tobytes()
        return _tagged("tensor", str(value.dtype).removeprefix("torch."), value.shape, memory)
    return pickle.loads(pickle.dumps(value))


def from_plain(value: PlainData) -> UserObject:
    """Returns a new copy of the value that `to_plain` was given."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(value if _ATOMS.issuperset(map(type, value)) else map(from_plain, value))
    if kind is not dict:
        return value if kind is bytes else to_plain(value)
    if (form := value.get(_TAG)) is None:
        return {key: from_plain(member) for key, member in value.items()}
    if form == "range":
        return range(*value["ends"])
    if form == "no bytes":
        return b""
    memory = bytearray(from_plain(value["bytes"]))
    if form == "tensor":
        tensor = torch.frombuffer(memory, dtype=getattr(torch, value["dtype"]))
        return tensor.reshape(value["shape"]).clone()
    array = np.frombuffer(memory, value["dtype"]).reshape(value["shape"])
    return array[()] if form == "scalar" else list(array) if form == "scalars" else array


def copy_plain(value: PlainData) -> PlainData:
    """Returns a copy of the containers in plain data."""
    kind = type(value)
    if kind is dict:
        return {key: copy_plain(member) for key, member in value.items()}
    if kind in (list, tuple):
        return kind(value if _ATOMS.issuperset(map(type, value)) else map(copy_plain, value))
    return value


def is_quick_to_copy(value: UserObject, seconds: float) -> bool:
    """Estimates, in less time than that, whether `to_plain` would take under `seconds`."""
    seen = set()
    waiting = [value]
    while waiting and seconds > 0:
        if id(obj := waiting.pop()) in seen:
            continue
        seen.add(id(obj))
        seconds -= _OBJECT_SECONDS
        held: Any = ()
        if isinstance(obj, torch.Tensor):
            seconds -= obj.numel() * obj.itemsize * _BYTE_SECONDS
        elif isinstance(obj, np.ndarray):
            seconds -= obj.nbytes * _BYTE_SECONDS
        elif isinstance(obj, str | bytes | bytearray):
            seconds -= len(obj) * _BYTE_SECONDS
        elif isinstance(obj, dict | list | tuple | set | deque):
            held = obj.values() if isinstance(obj, dict) else obj
        else:
            held = [member for _, member in members.attributes(obj)]
        seconds -= len(held) * _ATOM_SECONDS
        if seconds > 0:
            waiting += [member for member in held if type(member) not in (int, float)]
    return seconds > 0


def is_same(one: PlainData, other: PlainData) -> bool:
    """Returns whether two results of `to_plain` are known to be equal."""
    kind = type(one)
    if kind is not type(other):
        return False
    if kind is dict:
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if kind in (list, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if kind in _ATOMS and one == other:
        return True
    return pickle.dumps(one) == pickle.dumps(other)


def checksum(value: PlainData, running: int = 0, *, with_sizes: bool = True) -> int:
    """Returns a checksum of plain data. Of any other object, only the name of its type counts.

    Format 1 left the containers' sizes out, and so cannot see an empty one.
    """
    kind = type(value)
    if kind is bytes:
        return zlib.crc32(value, running)
    if kind not in (dict, list, tuple):
        return zlib.crc32((ascii(value) if kind in _ATOMS else kind.__name__).encode(), running)
    if with_sizes:
        running = zlib.crc32(b"%s%d" % (b"{" if kind is dict else b"[", len(value)), running)
    if kind is dict:
        value = [part for key in sorted(value, key=str) for part in (key, value[key])]
    elif _ATOMS.issuperset(map(type, value)):
        return zlib.crc32(ascii(list(value)).encode(), running)
    for member in value:
        running = checksum(member, running, with_sizes=with_sizes)
    return running


def _tagged(form: str, dtype: str, shape: Iterable[int], memory: bytes) -> PlainData:
    return {_TAG: form, "dtype": dtype, "shape": list(shape), "bytes": to_plain(memory)}
