"""Indexing a tensor or an array that is the same in every batch, with its checks made once."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch

from stoker.fetching.stacking import TORCH_DTYPES, is_plain
from stoker.planning.programs import indexing
from stoker.planning.programs.conversions import to_torch
from stoker.planning.programs.gathering import most_at_once
from stoker.planning.programs.values import Ints, Operation, Tensors, Window
from stoker.transport.pool import Pool, memory_of

_INTEGERS = {theirs: ours for ours, theirs in TORCH_DTYPES.items() if ours.kind in "iu"}
_SHORT_WINDOW = 512

_form = attrgetter("shape", "dtype", "requires_grad", "is_cpu")


def specialised(data: Any, key: Any) -> Operation:
    """Returns the quickest operation for `data[key]`, given that `data` is a graph's constant."""
    if is_plain(data) and 0 < data.ndim <= 4 and data.is_contiguous() and data.numel():
        if type(key) is Ints:
            return _Rows(data).select
        if type(key) is Window and data.ndim == 1 and data.dtype in _INTEGERS:
            return _TokenWindows(data).select
    return indexing.subscript


class _Rows:
    """One row of a tensor for each sample."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._nbytes = tensor.nbytes
        self._most = most_at_once(tensor.nbytes // len(tensor))

    def select(self, count: int, tensor: torch.Tensor, key: Ints, pool: Pool) -> Any:
        is_same = tensor.nbytes == self._nbytes and not tensor.requires_grad
        if is_same and count <= self._most and tensor.is_contiguous():
            try:
                return Tensors(tensor.index_select(0, key.tensor), True, True)
            except (IndexError, RuntimeError):
                pass  # It takes no negative index, and looking for one first would double the cost.
        return indexing.subscript(count, tensor, key, pool)


class _TokenWindows:
    """Short windows of integers. With each as one item, NumPy takes half of torch's time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._form = _form(tensor), tensor.data_ptr(), tensor.stride()
        self._dtype = _INTEGERS[tensor.dtype]
        self._memory = memory_of(tensor.detach())
        #: By their length, all the windows.
        self._windows: dict[int, Any] = {}

    def select(self, count: int, tensor: torch.Tensor, key: Window, pool: Pool) -> Any:
        start, stop = key.start, key.stop
        length = stop.shift - start.shift
        is_even = start.base is stop.base and 0 < length <= _SHORT_WINDOW
        if is_even and (_form(tensor), tensor.data_ptr(), tensor.stride()) == self._form:
            starts = start.array
            try:
                if starts[starts.argmin()] >= 0:
                    windows = self._all(length)[starts].view(self._dtype).reshape(count, length)
                    return Tensors(to_torch(windows), is_whole=True)
            except (IndexError, ValueError):
                pass  # One reaches beyond the end, and is shorter.
        return indexing.subscript(count, tensor, key, pool)

    def _all(self, length: int) -> Any:
        if (windows := self._windows.get(length)) is None:
            step = self._dtype.itemsize
            count = len(self._memory) // step - length + 1
            windows = np.ndarray(count, f"V{length * step}", self._memory, 0, (step,))
            self._windows[length] = windows
        return windows
