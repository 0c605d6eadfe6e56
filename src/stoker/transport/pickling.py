"""A pickler that hands the memory of tensors and arrays to the caller, wherever they are nested.

It replaces torch's reducers for CPU memory, which cost a file in `/dev/shm`, a descriptor and a
connection to a socket in the temporary folder for each tensor. All other reducers are kept.
"""

import copyreg
import ctypes
import io
import pickle
import types
from collections import ChainMap
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker._types import Batch, Reduction, UserObject
from stoker.objects import members
from stoker.transport.local_classes import reduce_definition
from stoker.transport.pool import MIN_POOLED_BYTES, tensor_over
from stoker.transport.segments import Bytes, View

_PROTOCOL = 5
_MAX_DEPTH = 16
# ForkingPickler's reducers, which it would copy for every message.
_REDUCERS = ChainMap(vars(ForkingPickler)["_extra_reducers"], copyreg.dispatch_table)
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def dumps(value: object, in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickles `value`. Memory that `in_band` declines must be given to `pickle.loads` as arrays."""
    file = io.BytesIO()
    _Pickler(file, _PROTOCOL, buffer_callback=in_band).dump(value)
    return file.getvalue()


def unsendable_field(batch: Batch) -> str:
    """Describes the innermost part of `batch` that cannot be pickled."""
    path = ""
    seen = {id(batch)}
    while True:
        parts = [(f".{name}", part) for name, part in members.attributes(batch)]
        if members.is_container(batch):
            parts += [(f"[{key!r}]", part) for key, part in members.items(batch)]
        failing = ((step, p) for step, p in parts if id(p) not in seen and not _can_pickle(p))
        if len(seen) > _MAX_DEPTH or (found := next(failing, None)) is None:
            what = f"a {type(batch).__name__}"
            return f"its field {path} is {what}" if path else f"it is {what}"
        step, batch = found
        path += step
        seen.add(id(batch))


def _can_pickle(value: object) -> bool:
    try:
        dumps(value, lambda buffer: False)
    except Exception:
        return False
    return True


def reduce_storage(storage: torch.UntypedStorage) -> Reduction:
    """Reduces a CPU storage to its bytes, which stay out of band if they are many."""
    return _rebuild_storage, (_memory(storage.data_ptr(), storage.nbytes(), storage),)


def reduce_array(array: np.typing.NDArray[Any]) -> Reduction:
    """Reduces a read-only or strided array to a writable, plain copy, as torch's workers do."""
    if array.flags.behaved and array.flags.forc and array.dtype.isnative:
        return NotImplemented
    return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


class _Pickler(pickle.Pickler):
    """The pickler behind `dumps`."""

    dispatch_table: Any = _REDUCERS

    def reducer_override(self, obj: UserObject) -> Reduction:
        kind = type(obj)
        if kind is torch.Tensor:
            return _reduce_tensor(obj)
        if kind is types.FunctionType or isinstance(obj, type):
            return NotImplemented if obj is _rebuild_tensor else reduce_definition(obj)
        if kind is np.ndarray:
            return reduce_array(obj)
        if kind is torch.UntypedStorage and obj.device.type == "cpu":
            return reduce_storage(obj)
        if isinstance(obj, torch.Tensor) and kind not in self.dispatch_table:
            return _torch.reduce_tensor_subclass(obj, _PROTOCOL)
        return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Reduction:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    if tensor.requires_grad:
        return NotImplemented
    if tensor.is_quantized:
        return tensor.__reduce_ex__(_PROTOCOL)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    size = tensor.nbytes
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = (1 + sum((length - 1) * step for length, step in steps)) * tensor.itemsize
        if span > size:
            tensor = tensor.clone()  # Leave behind the storage between its elements.
        size = min(span, size)
    memory = _memory(tensor.data_ptr(), size, tensor)
    return _rebuild_tensor, (memory, _DTYPE_NAMES[tensor.dtype], (*tensor.shape,), tensor.stride())


def _memory(address: int, size: int, owner: object) -> bytes | pickle.PickleBuffer:
    if size < MIN_POOLED_BYTES:
        return ctypes.string_at(address, size)
    return pickle.PickleBuffer(View(address, size, owner).bytes().data)


def _rebuild_tensor(
    memory: bytes | bytearray | Bytes, dtype: str, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    if isinstance(memory, np.ndarray):
        return tensor_over(memory, _DTYPES[dtype], shape, strides)
    tensor = torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device="cpu")
    source = memory if isinstance(memory, bytes) else np.frombuffer(memory, np.uint8).ctypes.data
    ctypes.memmove(tensor.data_ptr(), source, len(memory))
    return tensor


def _rebuild_storage(memory: bytes | bytearray | Bytes) -> torch.UntypedStorage:
    return _rebuild_tensor(memory, "torch.uint8", (len(memory),), (1,)).untyped_storage()
