"""Sources that are one tensor or one array."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.fetching.stacking import TORCH_DTYPES, copy_to_tensor, has_stackable_rows, is_plain
from stoker.planning.layout import Layout, Leaf, sample_bytes
from stoker.planning.shared_memory import Keep
from stoker.planning.source import CHANGED, GiveWay, NoPlan, within
from stoker.sampling.orders import Block
from stoker.transport.pool import MIN_POOLED_BYTES, Pool

# Below this, malloc reuses memory by itself, and sooner than the pool.
_MIN_POOLED = 128 << 10

_form = attrgetter("shape", "dtype", "requires_grad", "is_cpu")


class TensorRows:
    def __init__(self, tensor: torch.Tensor) -> None:
        if not is_plain(tensor):
            raise NoPlan("a tensor needs gradients, or is not plain CPU memory")
        if tensor.ndim == 0:
            raise NoPlan("a tensor has no rows")
        self._needs_contiguous = tensor.ndim > 4
        if self._needs_contiguous and not tensor.is_contiguous():
            raise NoPlan("torch may keep the memory format of a tensor's rows")
        self._tensor = tensor
        self._form = _form(tensor)
        self.layout: Layout = Leaf(torch.Tensor, tensor.dtype, (*tensor.shape[1:],))
        self._row_bytes = sample_bytes(self.layout)

    def gather(self, indices: Block, pool: Pool) -> list[torch.Tensor]:
        tensor = self._tensor
        if _form(tensor) != self._form or (self._needs_contiguous and not tensor.is_contiguous()):
            raise GiveWay(CHANGED)
        return [select_rows(tensor, self._row_bytes, indices, pool)]

    def snapshot(self, keep: Keep) -> torch.Tensor:
        return self._tensor.detach()

    def describe(self) -> str:
        return "tensor"


def select_rows(tensor: torch.Tensor, row_bytes: int, indices: Block, pool: Pool) -> torch.Tensor:
    """Returns `tensor[indices]`, given the size of one row."""
    if row_bytes:  # torch checks no index for empty rows.
        try:
            if len(indices) * row_bytes < _MIN_POOLED:
                return tensor.index_select(0, torch.from_numpy(indices))
            out = pool.tensor((len(indices), *tensor.shape[1:]), tensor.dtype)
            return torch.index_select(tensor, 0, torch.from_numpy(indices), out=out)
        except (IndexError, RuntimeError):
            pass  # It takes no negative index, and looking for one first would double the cost.
    return tensor.index_select(0, torch.from_numpy(within(indices, len(tensor))))


class ArrayRows:
    def __init__(self, array: NDArray[Any]) -> None:
        if array.ndim == 0 or not has_stackable_rows(array, array.strides[1:]):
            raise NoPlan(f"an array of {array.dtype} has a dtype or strides that are not gathered")
        self._array = array
        kind = np.ndarray if array.ndim > 1 else array.dtype.type
        self._leaf = Leaf(kind, TORCH_DTYPES[array.dtype], array.shape[1:])
        self._row_bytes = sample_bytes(self._leaf)
        self._form = array.shape, array.strides, array.dtype
        # `take` is the quickest, but would first copy the whole of any other array.
        self._takes = array.flags.c_contiguous and array.flags.aligned
        self.layout: Layout = self._leaf

    def gather(self, indices: Block, pool: Pool) -> list[torch.Tensor]:
        array = self._array
        leaf = self._leaf
        if (array.shape, array.strides, array.dtype) != self._form:
            raise GiveWay(CHANGED)
        if 0 < len(indices) * self._row_bytes < MIN_POOLED_BYTES:
            rows = array.take(indices, 0) if self._takes else array[indices]
            return [copy_to_tensor(rows, leaf.dtype)]
        indices = within(indices, len(array))
        out = pool.tensor((len(indices), *leaf.shape), leaf.dtype)
        if self._takes:
            # The default mode would gather into a temporary array.
            array.take(indices, 0, out.numpy(), mode="clip")
        else:
            out.numpy()[...] = array[indices]
        return [out]

    def snapshot(self, keep: Keep) -> NDArray[Any]:
        return self._array.view()

    def describe(self) -> str:
        return "array"
