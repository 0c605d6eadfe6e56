"""Telling shared memory from private memory.

A forked worker keeps its own copy of private memory, but sees later writes to shared memory.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker import _linux

#: `as_forked` or `as_spawned`.
Keep = Callable[[Any], Any]

_mapped_shared: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]"
_mapped_shared = weakref.WeakKeyDictionary()


def is_shared(value: Any) -> bool:
    """Whether `value` is a tensor or an array in memory that forked processes may share."""
    if isinstance(value, np.ndarray):
        while isinstance(value, np.ndarray):
            value = value.base
        if not isinstance(value, torch.Tensor):
            return value is not None and type(value) not in (bytes, bytearray)
    if not isinstance(value, torch.Tensor) or not value.is_cpu or value.layout is not torch.strided:
        return False
    storage = value.untyped_storage()
    if storage.is_shared() or storage.resizable():
        return bool(storage.is_shared())
    # torch does not know where memory that it took from NumPy or a buffer lies.
    if storage not in _mapped_shared:
        _mapped_shared[storage] = _is_mapped_shared(storage.data_ptr())
    return _mapped_shared[storage]


def as_forked(value: Any) -> Any:
    """A list, array or tensor as a forked worker has it: a copy, unless its memory is shared."""
    if type(value) is torch.Tensor:
        return value.detach() if is_shared(value) else value.clone()
    return value.view() if type(value) is np.ndarray and is_shared(value) else copy.copy(value)


def as_spawned(value: Any) -> Any:
    """A list, array or tensor as a spawned worker has it: pickling shares torch's tensors."""
    return value.detach() if type(value) is torch.Tensor else copy.copy(value)


def _is_mapped_shared(address: int) -> bool:
    """True where that cannot be told."""
    if not _linux.IS_AVAILABLE:
        return True
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, permissions, _ = line.split(maxsplit=2)
                if address < int(span.partition(b"-")[2], 16):
                    return permissions.endswith(b"s")
    except OSError:
        pass
    return True
