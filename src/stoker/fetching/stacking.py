"""Faster replacements for the entries of torch's collation table.

Each handles the usual case, and passes anything else to the entry that it replaces, so that odd
input gets torch's result or torch's error.
"""

import array
import ctypes
import itertools
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from stoker import _torch
from stoker._types import Batch, Sample, UserObject
from stoker.transport.pool import MIN_POOLED_BYTES, Pool

Table = dict[Any, Callable[..., Any]]

TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}

# With fewer runs in a sample, torch's cost for each sample outweighs NumPy's for each run.
_MIN_RUNS = 512
_SHORT_RUN = 32
# The bytes of tensors from which pooling in the main process repays its checks.
_MIN_POOLED = 512 << 10
# Below this, a second copy costs the main process less than the pool does.
_MAX_COPIED_TWICE = 128 << 10

_AnyBytes = ctypes.c_char * (sys.maxsize // 2)
_CPU = torch.device("cpu")
_tensor_kind = attrgetter("__class__", "dtype", "requires_grad")
_array_kind = attrgetter("__class__", "dtype", "shape", "strides")


class Stacker:
    """Stacks tensors and arrays as torch's collation does, into `pool` if there is one."""

    def __init__(self, pool: Pool | None, *, as_worker: bool = False) -> None:
        self._pool = pool
        self._as_worker = as_worker
        #: The tensors that an `EagerStacker` has already filled, each with its rows.
        self.ready: list[tuple[torch.Tensor, list[Sample]]] = []

    @property
    def replacements(self) -> Table:
        """The faster functions, by the one of torch's that each replaces."""
        return {
            _torch.collate_tensors: self.tensors,
            _torch.collate_arrays: self.arrays,
            _torch.collate_ints: _ints,
            _torch.collate_floats: _floats,
        }

    def tensors(self, batch: Sequence[Sample], *, collate_fn_map: Table | None = None) -> Batch:
        """Replaces torch's `collate_tensor_fn`."""
        if self.ready and (stacked := self._already_stacked(batch)) is not None:
            return stacked
        first = batch[0]
        in_worker = self._as_worker or get_worker_info() is not None
        is_strided = type(first) is torch.Tensor and first.layout is torch.strided
        is_small = is_strided and not first.is_nested and first.nbytes * len(batch) < _MIN_POOLED
        if is_small and not in_worker:
            return torch.stack(batch)  # type: ignore[arg-type]
        if self._pool is None or not is_plain(first) or _torch.function_modes():
            return _torch.collate_tensors(batch, collate_fn_map=collate_fn_map)
        # In a worker torch too stacks into a contiguous tensor of the first sample's dtype.
        # Elsewhere it promotes dtypes, tracks gradients and keeps a channels-last layout.
        if not in_worker and (
            (first.ndim > 3 and not first.is_contiguous()) or not _all_alike(batch, _tensor_kind)
        ):
            return torch.stack(batch)  # type: ignore[arg-type]
        if not all(map(isinstance, batch, itertools.repeat(torch.Tensor))):
            return _torch.collate_tensors(batch, collate_fn_map=collate_fn_map)
        out = self._pool.tensor((len(batch), *first.shape), first.dtype)
        return torch.stack(batch, out=out)  # type: ignore[arg-type]

    def arrays(self, batch: Sequence[Sample], *, collate_fn_map: Table | None = None) -> Batch:
        """Replaces torch's `collate_numpy_array_fn`."""
        first = batch[0]
        stack = (collate_fn_map or {}).get(torch.Tensor)
        if (
            type(first) is not np.ndarray
            or not has_stackable_rows(first, first.strides)
            or has_short_runs(first)
            or not _all_alike(batch, _array_kind)
            or getattr(stack, "__func__", None) is not Stacker.tensors
            or _torch.function_modes()
        ):
            return _torch.collate_arrays(batch, collate_fn_map=collate_fn_map)
        if self.ready and (stacked := self._already_stacked(batch)) is not None:
            return stacked
        dtype = TORCH_DTYPES[first.dtype]
        size = first.nbytes * len(batch)
        is_sent = size >= MIN_POOLED_BYTES and get_worker_info() is not None
        if self._pool is None or (size < _MAX_COPIED_TWICE and not is_sent):
            if first.flags.c_contiguous:
                return _tensor_from(b"".join(batch), (len(batch), *first.shape), dtype)
            return copy_to_tensor(np.array(batch, order="C"), dtype)
        out = self._pool.tensor((len(batch), *first.shape), dtype)
        np.stack(batch, out=out.numpy())
        return out

    def _already_stacked(self, batch: Sequence[Sample]) -> torch.Tensor | None:
        for stacked, rows in self.ready:
            if len(rows) == len(batch) and all(map(is_, rows, batch)):
                return stacked
        return None


def is_plain(tensor: UserObject) -> bool:
    """Returns whether `tensor` is nothing more than strided CPU memory."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def has_stackable_rows(rows: NDArray[Any], strides: tuple[int, ...]) -> bool:
    """Returns whether torch accepts rows with these strides, and stacks them contiguously."""
    if rows.dtype not in TORCH_DTYPES:
        return False
    if len(strides) > 3 and not rows.flags.c_contiguous:
        return False
    size = rows.itemsize
    for stride in strides:  # noqa: SIM110 (a generator would double this function's cost)
        if stride < 0 or stride % size:
            return False
    return True


def has_short_runs(sample: NDArray[Any]) -> bool:
    """Returns whether NumPy would copy an array a few elements at a time, slower than torch."""
    if sample.size < _MIN_RUNS or sample.flags.c_contiguous:
        return False
    run: int = next(length for length in reversed(sample.shape) if length > 1)
    return run < _SHORT_RUN and sample.size >= _MIN_RUNS * run


def copy_to_tensor(rows: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    """Copies an array into torch's own memory, which is aligned and can be resized."""
    if rows.nbytes < MIN_POOLED_BYTES or not rows.flags.c_contiguous:
        return _tensor_from(rows.tobytes(), rows.shape, dtype)
    tensor = torch.empty(rows.shape, dtype=dtype, device=_CPU)
    ctypes.memmove(tensor.data_ptr(), rows.ctypes.data, rows.nbytes)  # It releases the GIL.
    return tensor


def _tensor_from(memory: bytes, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Returns a new tensor with these bytes, of which there must be exactly enough."""
    tensor = torch.empty(size=shape, dtype=dtype, device=_CPU)  # It is parsed sooner by name.
    _AnyBytes.from_address(tensor.data_ptr()).raw = memory
    return tensor


def _all_alike(batch: Sequence[Sample], kind: Callable[[Any], object]) -> bool:
    try:
        kinds = list(map(kind, batch))
    except AttributeError:
        return False
    return kinds.count(kinds[0]) == len(kinds)


def _numbers(batch: Sequence[Sample], kind: type, code: str, dtype: torch.dtype) -> Batch:
    if set(map(type, batch)) != {kind} or _torch.function_modes():
        return None
    try:
        values = array.array(code, batch)
    except OverflowError:
        return None
    return _tensor_from(values.tobytes(), (len(values),), dtype)


def _ints(batch: Sequence[Sample], *, collate_fn_map: Table | None = None) -> Batch:
    tensor = _numbers(batch, int, "q", torch.int64)
    return _torch.collate_ints(batch) if tensor is None else tensor


def _floats(batch: Sequence[Sample], *, collate_fn_map: Table | None = None) -> Batch:
    tensor = _numbers(batch, float, "d", torch.float64)
    return _torch.collate_floats(batch) if tensor is None else tensor
