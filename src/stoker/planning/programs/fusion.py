"""Which operations on large samples join a `RowWise`. Each function returns None for the others.

NumPy does torch's arithmetic here too, as IEEE 754 fixes the result of each of these operations.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.fetching.stacking import TORCH_DTYPES, is_plain
from stoker.planning.programs.rowwise import RowWise
from stoker.planning.programs.values import DEFAULT_DTYPE, Arrays, Stacked, Tensors

S = TypeVar("S", bound=Stacked)

# With fewer numbers in a sample, each step over the whole batch still fits in the cache.
_MIN_NUMBERS = 8192
# A larger int may round in another way on its way to a float.
_MAX_INT = 1 << 24
_FLOATS: dict[Any, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_SOURCES = {torch.uint8, torch.int8, torch.int16, torch.int32, *_FLOATS}
_UFUNCS: dict[Any, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
}


def as_tensors(value: Arrays) -> Tensors | None:
    """`torch.from_numpy`."""
    rows = _rows_of(value)
    return Tensors(rows, value.dense) if rows else None


def cast(value: S, dtype: Any) -> S | None:
    """A cast to torch's or NumPy's `float32` or `float64`."""
    target = _FLOATS.get(TORCH_DTYPES.get(dtype, dtype))
    if target is None or not (rows := _rows_of(value)):
        return None
    return type(value)(rows.cast(target), value.dense)


def viewed(value: S, view: Callable[[NDArray[Any]], NDArray[Any]], dense: bool) -> S | None:
    """A view of rows on which something has been computed."""
    rows = value.rowwise
    return type(value)(rows.viewed(view), dense) if rows else None


def combine(apply: Any, left: Any, right: Any) -> Any:
    """`+ - * /` in floats, of a sample and something fixed."""
    if type(left) in (int, float) and left == left and apply in (operator.add, operator.mul):
        left, right = right, left
    if apply not in _UFUNCS or not isinstance(left, Stacked) or not (rows := _rows_of(left)):
        return None
    is_torch = type(left) is Tensors
    if type(right) is float or (type(right) is int and abs(right) <= _MAX_INT):
        if rows.dtype.kind != "f":
            promoted = _FLOATS.get(DEFAULT_DTYPE.get() if is_torch else torch.float64)
            if promoted is None or (type(right) is int and apply is not operator.truediv):
                return None
            rows = rows.cast(promoted)
        with np.errstate(all="raise"):
            return type(left)(rows.then(_UFUNCS[apply], rows.dtype.type(right)), left.dense)
    if is_torch and is_plain(right) and right.dtype in _FLOATS:
        right = np.from_dlpack(right)
    elif is_torch or type(right) not in (np.ndarray, np.float32, np.float64):
        return None
    is_same_form = np.broadcast_shapes(rows.shape, right.shape) == rows.shape
    if not is_same_form or right.dtype != rows.dtype or rows.dtype.kind != "f":
        return None
    dense = left.dense and right.ndim < 2
    if not dense and len(rows.shape) > 3:
        return None  # torch may keep the memory format of the result.
    return type(left)(rows.then(_UFUNCS[apply], right), dense)


def _rows_of(value: Stacked) -> RowWise | None:
    """Returns a value's rows, if they are large and have not been copied yet."""
    if value.ungathered is None:
        return value.rowwise
    rows, places, pool = value.ungathered
    is_known = TORCH_DTYPES.get(rows.dtype, rows.dtype) in _SOURCES
    if not is_known or math.prod(rows.shape[1:]) < _MIN_NUMBERS:
        return None
    array = np.from_dlpack(rows) if type(rows) is torch.Tensor else rows
    return RowWise(lambda at: array[places[at]], len(places), array.shape[1:], array.dtype, pool)
