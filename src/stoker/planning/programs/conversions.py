"""Making tensors and arrays, and changing their dtypes and shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.fetching.numbers import read_numbers
from stoker.fetching.stacking import TORCH_DTYPES, copy_to_tensor, is_plain
from stoker.planning.programs import fusion
from stoker.planning.programs.values import (
    ATOMS,
    DEFAULT_DTYPE,
    Arrays,
    Ints,
    Local,
    Objects,
    Ragged,
    Tensors,
    Varying,
    atoms,
    each,
    refusal,
)
from stoker.planning.refusals import NoPlan
from stoker.transport.pool import MIN_POOLED_BYTES

_REAL = {*TORCH_DTYPES.values(), torch.bfloat16} - {torch.complex64, torch.complex128}
_PLAIN_FLOATS = (torch.float32, torch.float64)
_STACKED = (torch.Tensor, np.ndarray, np.memmap)
_UNEVEN = "its items differ in type or shape, or are not contiguous"
#: The dtypes of `torch.FloatTensor` and its kin.
TYPED_TENSORS = {
    "Tensor": None,
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "LongTensor": torch.int64,
    "IntTensor": torch.int32,
}


def stacked(value: Any) -> Any:
    """Items that are tensors or arrays of one form, as one stack. Anything else as it is."""
    if type(value) is Ragged and value.kind is not list:
        if value.lengths.min() != value.lengths.max():
            raise NoPlan(_UNEVEN)
        sizes = (len(value.lengths), *[1] * value.is_row, value.lengths[0], *value.flat.shape[1:])
        stack = value.flat.reshape(sizes)
        return Arrays(stack) if value.kind is np.ndarray else Tensors(to_torch(stack))
    if type(value) is not Objects or type(first := value.items[0]) not in _STACKED:
        return value
    if len(set(map(type, value.items))) == 1:
        is_torch = type(first) is torch.Tensor
        usable = is_plain if is_torch else lambda item: item.ndim and item.dtype in TORCH_DTYPES
        if all(map(usable, value.items)) and len({(i.dtype, i.shape) for i in value.items}) == 1:
            if is_torch and all(item.is_contiguous() for item in value.items):
                return Tensors(torch.stack(value.items))
            if not is_torch and all(item.flags.c_contiguous for item in value.items):
                return Arrays(np.array(value.items))
    raise NoPlan(_UNEVEN)


def to_torch(stack: np.typing.NDArray[Any]) -> torch.Tensor:
    if stack.dtype not in TORCH_DTYPES:
        raise NoPlan(f"an array of {stack.dtype} is not converted")
    # torch aligns its memory further, which shows only in how BLAS rounds floats.
    if stack.nbytes >= MIN_POOLED_BYTES and stack.dtype.kind in "iub" and stack.flags.carray:
        owner = stack if stack.base is None else stack.base
        if type(owner) is np.ndarray and owner.flags.owndata and owner.nbytes == stack.nbytes:
            return torch.from_numpy(stack)
    return copy_to_tensor(stack, TORCH_DTYPES[stack.dtype])


def tensor(count: int, data: Any, dtype: Any = None) -> Tensors:
    """`torch.as_tensor`."""
    data = stacked(data)
    data = (type(data) is Arrays and fusion.as_tensors(data)) or data
    if type(data) is Arrays and data.stack.ndim > 1:
        if dtype is torch.float32 and data.stack.dtype.char == "d":
            # One pass, with the same rounding.
            return Tensors(torch.from_numpy(data.stack).float(), data.dense)
        data = Tensors(to_torch(data.stack), data.dense)
    if type(data) is Tensors:
        return data if dtype is None else cast(count, data, dtype)
    if dtype is not None and type(dtype) is not torch.dtype:
        raise refusal(dtype)
    # torch stores numbers one by one, with checks that a cast does not make.
    numbers, inferred = _numbers(data, count)
    if numbers is not None:
        made = to_torch(numbers)
        wanted = dtype or inferred or TORCH_DTYPES[numbers.dtype]
        if made.dtype == wanted:
            return Tensors(made)
        if made.dtype in _PLAIN_FLOATS and wanted in _PLAIN_FLOATS:
            return Tensors(made.to(wanted))
    items = each(data, count)
    flat = items
    if {list, tuple}.issuperset(map(type, items)):
        if len(set(map(len, items))) > 1:
            raise NoPlan("its rows differ in length")
        flat = [number for row in items for number in row]
    if len(kinds := set(map(type, flat))) != 1 or not kinds <= ATOMS:
        raise NoPlan("its numbers are not all of one plain type")
    if dtype is None and kinds == {float}:
        dtype = DEFAULT_DTYPE.get()
    return Tensors(torch.tensor(items, dtype=dtype, device="cpu"))


def _numbers(data: Any, count: int) -> tuple[Any, torch.dtype | None]:
    """As an array, where that is quick; and the dtype that torch would infer, if it is another."""
    if type(data) is Ints:
        return data.array, None
    if type(data) is Arrays:
        return data.stack, None
    if type(data) is not Objects:
        return None, None
    are_rows = type(data.items[0]) in (list, tuple)
    numbers = read_numbers(data.items if are_rows else [data.items])
    if numbers is None or (are_rows and len(set(map(len, data.items))) > 1):
        return None, None
    inferred = DEFAULT_DTYPE.get() if numbers.dtype.kind == "f" else None
    return numbers.reshape(count, -1) if are_rows else numbers, inferred


def new_tensor(count: int, data: Any, /, *, dtype: Any = None) -> Tensors:
    """`torch.tensor`, which takes its dtype only by name."""
    return tensor(count, data, dtype)


def from_numpy(count: int, data: Any, /) -> Tensors:
    if type(data := stacked(data)) is Arrays and (fused := fusion.as_tensors(data)):
        return fused
    if type(data) is not Arrays or data.stack.ndim == 1:
        raise refusal(data)
    return Tensors(to_torch(data.stack), data.dense)


def typed_tensor(dtype: torch.dtype | None) -> Callable[[int, Any], Tensors]:
    """`torch.FloatTensor` and its kin, which take a single number for a size."""

    def make(count: int, data: Any, /) -> Tensors:
        wanted = dtype or DEFAULT_DTYPE.get()
        data = stacked(data)
        is_rows = type(data) is Objects and set(map(type, data.items)) == {list}
        is_list = type(data) is Local and type(data.members) is list
        is_array = type(data) is Arrays and data.ndim > 1
        if not (is_rows or is_list or is_array):
            raise refusal(data)
        return tensor(count, data, wanted)

    return make


def array(count: int, data: Any, dtype: Any = None) -> Arrays:
    """`np.array` and `np.asarray`, of something with a dimension."""
    if type(data := stacked(data)) is Objects and type(data.items[0]) in (list, tuple):
        numbers = _numbers(data, count)[0]
        if numbers is not None and dtype is not None and numpy_dtype(dtype).kind in "iu":
            limits = np.iinfo(dtype)
            if not limits.min <= numbers.min() <= numbers.max() <= limits.max:
                raise NoPlan("a number is out of range")
        if numbers is not None and dtype is None and numbers.dtype.kind == "i":
            numbers = _as_default_ints(numbers)
        data = data if numbers is None else Arrays(numbers)
    if type(data) is not Arrays or data.ndim == 1:
        raise refusal(data)
    return data if dtype is None else astype(count, data, dtype)


def _as_default_ints(numbers: np.typing.NDArray[Any]) -> Any:
    """On Windows, NumPy 1 gives 32 bits to each row whose numbers fit into them."""
    if (default := np.array([0]).dtype) == numbers.dtype:
        return numbers
    if (narrow := numbers.astype(default)).tolist() != numbers.tolist():
        raise NoPlan("its rows may differ in dtype")
    return narrow


def cast(count: int, value: Any, dtype: Any) -> Tensors:
    if type(value) is not Tensors or type(dtype) is not torch.dtype:
        raise refusal(value, dtype)
    if fused := fusion.cast(value, dtype):
        return fused
    stack = value.stack
    if stack.dtype == dtype:
        return value
    if not {stack.dtype, dtype} <= _REAL:
        raise NoPlan(f"a cast from {stack.dtype} to {dtype} is not compiled")
    if dtype.is_floating_point and dtype not in _PLAIN_FLOATS:
        if stack.dtype is not torch.float32 or stack.isnan().any():
            raise NoPlan("a cast to half precision may depend on a number's place")
    elif stack.is_floating_point() and not dtype.is_floating_point and dtype is not torch.bool:
        _check_range(stack, torch.iinfo(dtype))
    return Tensors(stack.to(dtype), value.dense)


def cast_to(dtype: torch.dtype) -> Callable[[int, Any], Tensors]:
    return lambda count, value: cast(count, value, dtype)


def astype(count: int, value: Any, dtype: Any) -> Arrays:
    if type(value) is not Arrays:
        raise refusal(value)
    if fused := fusion.cast(value, dtype := numpy_dtype(dtype)):
        return fused
    stack = value.stack
    if stack.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        raise NoPlan(f"a cast from {stack.dtype} to {dtype} is not compiled")
    if stack.dtype.kind == "f" and dtype.kind in "iu":
        _check_range(stack, np.iinfo(dtype))
    with np.errstate(all="raise"):
        return Arrays(stack.astype(dtype), value.dense)


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Returns `np.dtype(dtype)`, if that runs no user code."""
    is_plain_type = type(dtype) is type and dtype in ATOMS
    if not (is_plain_type or type(dtype) is str or isinstance(dtype, np.dtype)):
        raise refusal(dtype)
    checked: np.dtype[Any] = np.dtype(dtype)
    return checked


def _check_range(stack: Any, limits: Any) -> None:
    """Out of range, what a float becomes depends on the instructions that convert it."""
    if (
        0 not in stack.shape
        and not limits.min <= float(stack.min()) <= float(stack.max()) <= limits.max
    ):
        raise NoPlan("a float is outside the integer's range")


def reshaping(name: str) -> Callable[..., Varying]:
    """A method that moves no number. One sample's stand-in says what shape it gives."""

    def reshape(count: int, value: Any, *arguments: Any) -> Varying:
        flat = [a.members if type(a) is Local else a for a in arguments]
        sizes = [n for a in flat for n in (a if type(a) in (tuple, list) else (a,))]
        if type(value) not in (Tensors, Arrays) or not all(type(n) is int for n in sizes):
            raise refusal(value, *arguments)
        if not value.dense and (name == "view" or value.ndim > 4):
            raise NoPlan("its input may not be contiguous")
        if type(value) is Arrays and name == "view":
            raise refusal(value)
        if (rows := value.rowwise) is None:
            sample = value.stack[0]
        else:
            sample = (torch.empty if type(value) is Tensors else np.empty)(rows.shape)
        shape = tuple(getattr(sample, name)(*flat).shape)
        if (type(value) is Arrays and not shape) or (len(shape) > 3 and not value.dense):
            raise NoPlan("the result has too few dimensions, or too many")
        fused = fusion.viewed(value, lambda row: row.reshape(shape), value.dense)
        result: Varying = fused or type(value)(value.stack.reshape(count, *shape), value.dense)
        return result

    return reshape


def permute(count: int, value: Any, *order: Any) -> Tensors:
    order = tuple(order[0].members) if len(order) == 1 and type(order[0]) is Local else order
    if (
        type(value) is not Tensors
        or not 0 < len(order) <= 3
        or not all(type(n) is int and n >= 0 for n in order)
    ):
        raise refusal(value)
    if fused := fusion.viewed(value, lambda row: row.transpose(order), dense=False):
        return fused
    moved = value.viewed(lambda rows: rows.permute(0, *(n + 1 for n in order)))
    return Tensors(moved, dense=False)


def transpose(count: int, value: Arrays, *order: Any) -> Arrays:
    """NumPy's `transpose`, with the order of the dimensions."""
    order = tuple(order[0].members) if len(order) == 1 and type(order[0]) is Local else order
    if not 0 < len(order) <= 3 or not all(type(n) is int and n >= 0 for n in order):
        raise refusal(value)
    if fused := fusion.viewed(value, lambda row: row.transpose(order), dense=False):
        return fused
    moved = value.viewed(lambda rows: rows.transpose(0, *(n + 1 for n in order)))
    return Arrays(moved, dense=False)


def to_numpy(count: int, value: Tensors) -> Arrays:
    """`Tensor.numpy`. Unlike that, it leaves the memory resizable."""
    rows = value.stack if value.ungathered is None else value.ungathered.rows
    if rows.ndim == 1 or rows.dtype not in (*_PLAIN_FLOATS, torch.uint8, torch.int32, torch.int64):
        raise refusal(value)
    return Arrays(value.viewed(np.from_dlpack), value.dense)


def python_number(kind: type) -> Callable[[int, Any], Any]:
    """`int`, `float` and `str`."""

    def convert(count: int, value: Any, /) -> Any:
        if not isinstance(value, Varying):
            return kind(*atoms(value, 1))
        if type(value) is Ints and kind is int:
            return Ints(value.array, value.bound)
        if isinstance(value, Tensors | Arrays) and value.stack.ndim == 1 and kind is not str:
            stack: Any = value.stack
            if type(value) is Tensors or stack.dtype.kind in "if":
                ints = _truncated(stack) if kind is int and type(value) is Arrays else None
                return ints or Objects(list(map(kind, stack.tolist())))
        return Objects(list(map(kind, atoms(value, count))))

    return convert


def _truncated(numbers: np.typing.NDArray[Any]) -> Ints | None:
    """`int` of each, unless one is not finite or too large."""
    low = float(numbers[numbers.argmin()])
    high = float(numbers[numbers.argmax()])
    if not -(2**53) < low <= high < 2**53:
        return None
    return Ints(numbers.astype(np.int64), int(max(-low, high)))


def item(count: int, value: Any) -> Objects:
    if type(value) not in (Tensors, Arrays) or value.stack.ndim != 1:
        raise refusal(value)
    return Objects(value.stack.tolist())


def copy(count: int, value: Any) -> Any:
    """Nothing here changes a value in place, so a copy is the value."""
    return value
