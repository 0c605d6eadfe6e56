"""`container[key]`."""

import operator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.fetching.stacking import TORCH_DTYPES, is_plain
from stoker.planning.programs import arithmetic, conversions, ragged, sequences
from stoker.planning.programs.conversions import stacked
from stoker.planning.programs.gathering import gather
from stoker.planning.programs.values import (
    ATOMS,
    OPEN_END,
    Arrays,
    Ints,
    Local,
    Objects,
    Ragged,
    Tensors,
    Varying,
    Window,
    atoms,
    each,
    refusal,
)
from stoker.planning.refusals import NoPlan, within
from stoker.transport.pool import Pool

CONTAINERS = frozenset({list, tuple, dict, range, str})
ARRAYS = (np.ndarray, np.memmap)
_INDEX_TYPES = {int, np.int64, np.int32}


def subscript(count: int, container: Any, key: Any, pool: Pool) -> Any:
    """Returns `container[key]`, for a container that runs no code of the user's."""
    kind = type(container)
    if kind is torch.Tensor or kind in ARRAYS:
        if type(key) is not Local:
            return _rows(container, key, pool)
        first, *rest = parts_of(key)
        rows = _rows(container, first, pool)
        # A window keeps its dimension, so the next index is for the one after it.
        return _inside(rows, [slice(None)] * (type(first) is Window) + rest) if rest else rows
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
    if kind in CONTAINERS and is_fixed(key):
        return container[key]
    if kind is range and type(key) is Ints:
        bound = max(abs(container.start), abs(container.stop))
        return Ints(within(key.array, len(container)) * container.step + container.start, bound)
    if kind in (list, tuple, range) and type(key) is Tensors:
        return Objects(list(map(container.__getitem__, row_numbers(key).tolist())))
    if kind in CONTAINERS:
        return Objects(list(map(container.__getitem__, _keys(key, count))))
    if kind is Objects and CONTAINERS.issuperset(map(type, container.items)):
        return Objects(list(map(operator.getitem, container.items, _keys(key, count))))
    if kind is Objects and type(key) in (slice, Window):
        if set(ARRAYS).issuperset(map(type, container.items)):  # They may be whole files.
            return Objects(list(map(operator.getitem, container.items, _keys(key, count))))
        return sequences.subscript(ragged.as_ragged(container, count), key)
    raise refusal(container)


def window(count: int, *ends: Any) -> Any:
    """Returns `start:stop:step`."""
    start, stop, step = ends
    if type(start) is Ints and type(stop) is Ints and step is None:
        return Window(start, stop)
    ends = tuple(operator.index(end) if is_plain(end) else end for end in ends)
    if is_fixed(fixed := slice(*ends)):
        return fixed
    if step is not None:
        raise NoPlan("a window with a step is not compiled")
    start, stop = (conversions.item(0, e) if type(e) is Tensors else e for e in ends[:2])
    ends = 0 if start is None else start, OPEN_END if stop is None else stop
    return Window(*(arithmetic.as_ints(end, count) for end in ends))


def as_index(count: int, key: Any) -> Any:
    """Returns a dataset's index as `Ints` if it can be, on which arithmetic is quickest."""
    if type(key) is Objects and set(map(type, key.items)) == {int}:
        kind: type = int
    elif type(key) is Arrays and key.stack.ndim == 1 and key.stack.dtype.type is np.int64:
        kind = np.int64
    else:
        return key
    return ints_of(positions(key), kind)


def ints_of(numbers: NDArray[Any], kind: type) -> Ints:
    """Returns an array of signed integers as `Ints`."""
    if numbers.itemsize < 8:
        return Ints(numbers.astype(np.int64), 1 << 31, kind)
    bound = max(int(numbers[numbers.argmax()]), -int(numbers[numbers.argmin()]))
    return Ints(numbers, bound, kind)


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
    if type(key) is Objects and _INDEX_TYPES.issuperset(map(type, key.items)):
        return np.array(key.items, np.int64)
    raise NoPlan("its index is not one integer for each sample")


def row_numbers(key: Any) -> NDArray[np.int64]:
    """Like `positions`, for a container that also takes a tensor with one integer."""
    if (
        type(key) is Tensors
        and key.stack.ndim == 1
        and key.stack.dtype in (torch.int64, torch.int32)
    ):
        return np.array(key.stack.tolist(), np.int64)
    return positions(key)


def _keys(key: Any, count: int) -> list[Any]:
    if type(key) is Window:
        return list(map(slice, key.start.array.tolist(), key.stop.array.tolist()))
    return each(key, count) if type(key) is Ints or is_fixed(key) else atoms(key, count)


def _rows(data: Any, key: Any, pool: Pool) -> Varying:
    is_tensor = type(data) is torch.Tensor
    if is_tensor and not is_plain(data):
        raise NoPlan("a tensor needs gradients, or is not plain CPU memory")
    if not is_tensor and data.dtype not in TORCH_DTYPES:
        if data.ndim == 1 and data.dtype.kind in "OU" and type(key) is not Window:
            return Objects(list(data[positions(key)]))
        raise NoPlan(f"an array of {data.dtype} is not gathered")
    dense = data.is_contiguous() if is_tensor else data.flags.c_contiguous
    if dense and data.ndim > 3 and 1 in data.shape[1:]:
        dense = _has_usual_strides(data)  # torch may take it for channels-last.
    if (
        not dense
        and (data.ndim > 1 or type(key) is Window)
        and (
            data.ndim > (3 if type(key) is Window else 4)
            or (not is_tensor and not _suits_torch(data))
        )
    ):
        raise NoPlan("the strides of its data are not gathered")
    kind = Tensors if is_tensor else Arrays
    if type(key) is not Window:
        return kind(gather(data if is_tensor else np.asarray(data), row_numbers(key), pool), dense)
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
    if is_tensor:
        windows = data.as_strided(shape, (data.stride(0), *data.stride()))
    elif dense:
        windows = np.ndarray(shape, data.dtype, data, 0, (data.strides[0], *data.strides))
    else:
        strides = (data.strides[0], *data.strides)
        windows = np.lib.stride_tricks.as_strided(data, shape, strides, writeable=False)
    return kind(gather(windows, starts, pool), dense)


def _uneven_windows(data: Any, key: Window) -> Ragged:
    is_tensor = type(data) is torch.Tensor
    if not (data.is_contiguous() if is_tensor else data.flags.c_contiguous):
        raise NoPlan("its windows differ in length, or count from the end")
    numbers = ragged.array_of(data) if is_tensor else np.asarray(data)
    starts, lengths = ragged.clipped(key.start.array, key.stop.array, len(numbers))
    ragged.check_size(numbers[:1].nbytes, lengths)
    kind = torch.Tensor if is_tensor else np.ndarray
    return Ragged(ragged.gathered(numbers, starts, lengths), lengths, kind)


def _has_usual_strides(contiguous: Any) -> bool:
    usual = contiguous.reshape(-1).reshape(contiguous.shape)
    if type(contiguous) is torch.Tensor:
        return bool(contiguous.stride() == usual.stride())
    return bool(contiguous.strides == usual.strides)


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
    dimensions = value.ndim
    if dimensions > 4 or len(keys) >= dimensions:
        raise NoPlan("a sample has too many dimensions, or too few")
    part = value.viewed(operator.itemgetter((slice(None), *keys)))
    result: Varying = type(value)(part, dense=dimensions - [*map(type, keys)].count(int) == 1)
    return result
