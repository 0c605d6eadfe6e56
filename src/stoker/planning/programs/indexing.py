"""`container[key]`."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.fetching.stacking import TORCH_DTYPES, is_plain
from stoker.planning.programs import ragged, sequences
from stoker.planning.programs.conversions import stacked, to_torch
from stoker.planning.programs.values import (
    ATOMS,
    Arrays,
    Ints,
    Local,
    Objects,
    Ragged,
    Tensors,
    Ungathered,
    Varying,
    Window,
    atoms,
    each,
    refusal,
)
from stoker.planning.rows import select_rows
from stoker.planning.source import NoPlan, within
from stoker.transport.pool import Pool, memory_of

CONTAINERS = frozenset({list, tuple, dict, range, str})
ARRAYS = (np.ndarray, np.memmap)
_INTEGERS = {theirs: ours for ours, theirs in TORCH_DTYPES.items() if ours.kind in "iu"}
# Copying the whole of a row this small costs less than putting that off.
_SMALL_ROW_BYTES = 4096
_SHORT_WINDOW = _SMALL_ROW_BYTES // 8


def subscript(container: Any, key: Any, count: int, pool: Pool) -> Any:
    kind = type(container)
    if kind is Local:
        if not is_fixed(key):
            raise refusal(key)
        if container.first is not None and type(key) is not str:
            raise refusal(key)
        found = container.members[key]
        return Local(found) if type(key) is slice else found
    if kind in (Tensors, Arrays) and type(key) is not Window:
        return _inside(container, parts_of(key))
    if kind in (Tensors, Arrays):
        return sequences.subscript(ragged.as_ragged(container, count), key)
    if kind is Ragged:
        if type(key) is Local and container.kind is not list:
            return _inside(stacked(container), parts_of(key))
        return sequences.subscript(container, key)
    if kind is torch.Tensor or kind in ARRAYS:
        if type(key) is not Local:
            return _rows(container, key, pool)
        first, *rest = parts_of(key)
        rows = _rows(container, first, pool)
        # A window keeps its dimension, so the next index is for the one after it.
        return _inside(rows, [slice(None)] * (type(first) is Window) + rest) if rest else rows
    if kind in CONTAINERS and is_fixed(key):
        return container[key]
    if kind in CONTAINERS:
        return Objects(list(map(container.__getitem__, _keys(key, count))))
    if kind is Objects and CONTAINERS.issuperset(map(type, container.items)):
        return Objects(list(map(operator.getitem, container.items, _keys(key, count))))
    if kind is Objects and type(key) in (slice, Window):
        if set(ARRAYS).issuperset(map(type, container.items)):  # They may be whole files.
            return Objects(list(map(operator.getitem, container.items, _keys(key, count))))
        return sequences.subscript(ragged.as_ragged(container, count), key)
    raise refusal(container)


def parts_of(key: Any) -> tuple[Any, ...]:
    """One index for each dimension. A list is one index, and picks several items."""
    return key.members if type(key) is Local and type(key.members) is tuple else (key,)


def is_fixed(key: Any) -> bool:
    if type(key) is slice:
        return all(type(end) in (int, type(None)) for end in (key.start, key.stop, key.step))
    return type(key) in ATOMS


def positions(key: Any) -> NDArray[np.int64]:
    """One integer for each sample, which picks one row."""
    if type(key) is Ints:
        return key.array
    if type(key) is Arrays and key.stack.ndim == 1 and key.stack.dtype.kind == "i":
        return key.stack.astype(np.int64)
    if type(key) is Objects and set(map(type, key.items)) == {int}:
        return np.array(key.items, np.int64)
    raise NoPlan("its index is not one integer for each sample")


def _keys(key: Any, count: int) -> list[Any]:
    if type(key) is Window:
        return list(map(slice, key.start.array.tolist(), key.stop.array.tolist()))
    return each(key, count) if is_fixed(key) else atoms(key, count)


def _rows(data: Any, key: Any, pool: Pool) -> Varying:
    is_tensor = type(data) is torch.Tensor
    if is_tensor and not is_plain(data):
        raise NoPlan("a tensor needs gradients, or is not plain CPU memory")
    if not is_tensor and data.dtype not in TORCH_DTYPES:
        if data.ndim == 1 and data.dtype.kind in "OU" and type(key) is not Window:
            return Objects(list(data[positions(key)]))
        raise NoPlan(f"an array of {data.dtype} is not gathered")
    dense = data.is_contiguous() if is_tensor else data.flags.c_contiguous
    if not dense and (
        data.ndim > (3 if type(key) is Window else 4) or (not is_tensor and not _suits_torch(data))
    ):
        raise NoPlan("the strides of its data are not gathered")
    kind = Tensors if is_tensor else Arrays
    if type(key) is not Window:
        return kind(_gathered(data if is_tensor else np.asarray(data), positions(key), pool), dense)
    starts = key.start.array
    length = key.stop.shift - key.start.shift
    if key.start.base is not key.stop.base:
        lengths = key.stop.array - starts
        length = int(lengths[0]) if (lengths == lengths[0]).all() else 0
    size, *rest = data.shape
    if (
        not 0 < length <= size
        or starts[starts.argmin()] < 0
        or starts[starts.argmax()] > size - length
    ):
        return _uneven_windows(data, key)
    shape = (size - length + 1, length, *rest)
    if is_tensor and dense and not rest and data.dtype in _INTEGERS and length <= _SHORT_WINDOW:
        # With each window as one item, NumPy takes half of torch's time.
        dtype = _INTEGERS[data.dtype]
        step = dtype.itemsize
        items = np.ndarray(shape[0], f"V{length * step}", memory_of(data), 0, (step,))
        return Tensors(to_torch(items[starts].view(dtype).reshape(-1, length)))
    if is_tensor:
        windows = data.as_strided(shape, (data.stride(0), *data.stride()))
    elif dense:
        windows = np.ndarray(shape, data.dtype, data, 0, (data.strides[0], *data.strides))
    else:
        strides = (data.strides[0], *data.strides)
        windows = np.lib.stride_tricks.as_strided(data, shape, strides, writeable=False)
    return kind(_gathered(windows, starts, pool), dense)


def _uneven_windows(data: Any, key: Window) -> Ragged:
    is_tensor = type(data) is torch.Tensor
    if not (data.is_contiguous() if is_tensor else data.flags.c_contiguous):
        raise NoPlan("its windows differ in length, or count from the end")
    numbers = ragged.array_of(data) if is_tensor else np.asarray(data)
    starts, lengths = ragged.clipped(key.start.array, key.stop.array, len(numbers))
    ragged.check_size(numbers[:1].nbytes, lengths)
    kind = torch.Tensor if is_tensor else np.ndarray
    return Ragged(ragged.gathered(numbers, starts, lengths), lengths, kind)


def _gathered(rows: Any, places: NDArray[np.int64], pool: Pool) -> Any:
    """`rows[places]`. Large rows wait until they are needed, as only a part of them may be."""
    size = rows.shape[0]
    if rows.nbytes <= _SMALL_ROW_BYTES * size:
        return _gather(places, pool, rows)
    return Ungathered(rows, functools.partial(_gather, within(places, size), pool))


def _gather(places: NDArray[Any], pool: Pool, rows: Any) -> Any:
    if type(rows) is torch.Tensor:
        return select_rows(rows, rows.nbytes // (rows.shape[0] or 1), places, pool)
    # `take` is quicker, but would first copy the whole of any other array.
    return rows.take(places, 0) if rows.ndim > 1 and rows.flags.carray else rows[places]


def _suits_torch(array: NDArray[Any]) -> bool:
    return all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)


def _inside(value: Any, keys: Any) -> Varying:
    """The same ints and slices in every sample's tensor or array."""
    if type(value) not in (Tensors, Arrays):
        raise refusal(value)
    for key in keys:
        if not is_fixed(key) or type(key) not in (int, slice):
            raise NoPlan("only a fixed int or slice is compiled after the first index")
        if type(key) is slice and (key.step or 1) < 0:
            raise NoPlan("a slice runs backwards")
    waiting = value.ungathered
    stack = value.stack if waiting is None else waiting.rows
    if stack.ndim > 4 or len(keys) >= stack.ndim:
        raise NoPlan("a sample has too many dimensions, or too few")
    stack = stack[(slice(None), *keys)]
    part = stack if waiting is None else waiting._replace(rows=stack)
    result: Varying = type(value)(part, dense=stack.ndim == 1)
    return result
