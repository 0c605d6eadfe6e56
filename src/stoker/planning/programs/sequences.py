"""The operations on each sample's sequence of numbers, whose length may differ between samples."""

import functools
import operator
from typing import Any

import numpy as np
import torch

from stoker.planning.programs import arithmetic, conversions, ragged
from stoker.planning.programs.values import (
    DEFAULT_DTYPE,
    OPEN_END,
    Arrays,
    Ints,
    Local,
    Objects,
    Operation,
    Ragged,
    Tensors,
    Window,
    each,
    refusal,
)
from stoker.planning.refusals import NoPlan

_NUMBERS = (int, float)
_PYTHON_TYPES: dict[str, type] = {"i": int, "u": int, "f": float, "b": bool}


def lengths(value: Any, count: int) -> Ints:
    """`len` of each sample's value."""
    if type(value) is Objects:
        sizes = ragged.lengths_of(value)
    else:
        sizes = np.ones(count, np.int64) if value.is_row else value.lengths
    return Ints(sizes, 1 << 40)


def size(count: int, value: Any, dimension: Any, /) -> Any:
    """`Tensor.size`, of one dimension."""
    is_tensor = type(value) is Tensors or kind_of(value) is torch.Tensor
    if not (is_tensor and has_shape(value)) or type(dimension) is not int:
        raise refusal(value, dimension)
    return shape(count, value).members[dimension]


def has_shape(value: Any) -> bool:
    """Returns whether each sample has its own tensor or array."""
    if type(value) in (Objects, Ragged):
        return kind_of(value) in (torch.Tensor, np.ndarray)
    return type(value) in (Tensors, Arrays)


def is_sequence(value: Any) -> bool:
    """Returns whether each sample has its own list, or its own tensor or array with a dimension."""
    if type(value) in (Tensors, Arrays):
        return bool(value.stack.ndim > 1)
    return type(value) in (Objects, Ragged) and kind_of(value) in (list, torch.Tensor, np.ndarray)


def shape(count: int, value: Any) -> Local:
    """Returns each sample's sizes as a tuple, for a value that `has_shape`."""
    if type(value) in (Tensors, Arrays):
        return Local(tuple(value.stack.shape[1:]))
    if type(value) is Objects:
        sizes = zip(*(item.shape for item in value.items), strict=True)
        return Local(tuple(Ints(np.array(n, np.int64), 1 << 40) for n in sizes))
    return Local((*[1] * value.is_row, Ints(value.lengths, 1 << 40), *value.flat.shape[1:]))


def kind_of(value: Any) -> type | None:
    """Returns the type of each sample's value, if that is a sequence or is the same for all."""
    if type(value) is Ragged:
        return value.kind
    if type(value) is Objects:
        kinds = set(map(type, value.items))
        return kinds.pop() if len(kinds) == 1 else None
    return type(value.members) if type(value) is Local else type(value)


def over_numbers(operation: Operation, *, has_dtype: bool = False) -> Operation:
    """Extends an operation that treats every number alike to sequences of different lengths.

    `has_dtype` says that what it makes of an empty list does not depend on its arguments.
    """

    @functools.lru_cache(maxsize=64)
    def form(number: type, default: torch.dtype, *arguments: Any, **keywords: Any) -> Ragged:
        """What the operation makes of a list of one number."""
        return ragged.as_ragged(operation(1, Objects([[number()]]), *arguments, **keywords), 1)

    def apply(count: int, value: Any, *arguments: Any, **keywords: Any) -> Any:
        if not ragged.is_uneven(value):
            return operation(count, value, *arguments, **keywords)
        whole = value if type(value) is Ragged else ragged.as_ragged(value, count)
        flat = whole.flat
        if whole.kind is not list:  # All the numbers pass for one sample's.
            is_torch = whole.kind is torch.Tensor
            one = Tensors(torch.from_numpy(flat[None])) if is_torch else Arrays(flat[None])
            made = ragged.as_ragged(operation(1, one, *arguments, **keywords), 1)
            return Ragged(made.flat, whole.lengths, made.kind, whole.is_row)
        dtypes = [dtype for dtype in (*arguments, *keywords.values()) if dtype is not None]
        if not {torch.dtype, type, str}.issuperset(map(type, dtypes)):
            raise refusal(*dtypes)
        if not (has_dtype or dtypes or np.count_nonzero(whole.lengths) == count):
            raise NoPlan("an empty list gives another dtype")
        made = form(_PYTHON_TYPES[flat.dtype.kind], DEFAULT_DTYPE.get(), *arguments, **keywords)
        return Ragged(ragged.numbers_as(flat, made.flat.dtype), whole.lengths, made.kind)

    return apply


def reshaping(name: str) -> Operation:
    """Extends `conversions.reshaping` to adding and removing a first dimension of size 1."""
    even = conversions.reshaping(name)

    def reshape(count: int, value: Any, *arguments: Any) -> Any:
        if type(value) is Ragged and value.kind is not list and value.flat.ndim == 1:
            call = (name, *arguments) if {int}.issuperset(map(type, arguments)) else None
            is_torch = value.kind is torch.Tensor
            keeps_last = (value.lengths != 1).all()
            if (
                call in (("flatten",), ("reshape", -1))
                or (call == ("view", -1) and is_torch)
                or (call == ("squeeze", 0) and (value.is_row or (is_torch and keeps_last)))
                or (call == ("squeeze",) and keeps_last)
            ) and (name not in ("view", "reshape") or value.lengths.all()):
                return Ragged(value.flat, value.lengths, value.kind)
            if call == ("unsqueeze", 0) and is_torch and not value.is_row:
                return Ragged(value.flat, value.lengths, value.kind, is_row=True)
        return even(count, conversions.stacked(value), *arguments)

    return reshape


def to_list(count: int, value: Any, /) -> Ragged:
    """`tolist`, of a tensor or an array with one dimension."""
    whole = ragged.as_ragged(value, count)
    if whole.kind is list or whole.flat.ndim > 1:
        raise refusal(value)
    return as_lists(whole)


def copied_list(count: int, value: Any) -> Ragged:
    """`list(value)`, of each sample's list of numbers."""
    if kind_of(value) is not list:
        raise refusal(value)
    whole = ragged.as_ragged(value, count)
    return Ragged(whole.flat, whole.lengths, list)


def as_lists(whole: Ragged) -> Ragged:
    """Returns the sequences as lists of Python's numbers."""
    kind = _PYTHON_TYPES[whole.flat.dtype.kind]
    return Ragged(whole.flat.astype(ragged.LIST_DTYPES[kind], copy=False), whole.lengths, list)


def subscript(whole: Ragged, key: Any) -> Any:
    """`sequence[key]`, for a slice or a fixed int."""
    if whole.is_row:
        if type(key) is not int or key not in (0, -1):
            raise refusal(whole, key)
        return Ragged(whole.flat, whole.lengths, whole.kind)
    if type(key) is not int:
        return ragged.sliced(whole, *ends_of(key))
    if not -whole.lengths.min() <= key < whole.lengths.min():
        raise NoPlan("an index is out of range")
    found = whole.flat[whole.starts + (key if key >= 0 else whole.lengths + key)]
    if whole.kind is list:
        return Objects(found.tolist())
    return Arrays(found) if whole.kind is np.ndarray else Tensors(conversions.to_torch(found))


def ends_of(key: Any) -> tuple[Any, Any]:
    """Returns the start and the stop of a slice without a step, as ints or as arrays."""
    if type(key) is Window:
        return key.start.array, key.stop.array
    if type(key) is not slice or key.step is not None:
        raise NoPlan("a sequence is indexed by an int, or by a slice without a step")
    return key.start or 0, OPEN_END if key.stop is None else key.stop


def combine(count: int, apply: arithmetic.Operator, left: Any, right: Any) -> Any:
    """Extends `arithmetic.combine` to joining and repeating lists, and to `Ragged` values."""
    if apply is operator.add and kind_of(left) is list and kind_of(right) is list:
        return ragged.concatenated([ragged.as_ragged(side, count) for side in (left, right)])
    if apply is operator.mul and type(right) is Local:
        left, right = right, left
    if apply is operator.mul and type(left) is Local and kind_of(left) is list:
        (member,) = left.members
        times = np.maximum(arithmetic.as_ints(right, count).array, 0)
        if type(member) in ragged.LIST_DTYPES:
            return Ragged(
                np.full(times.sum(), member, ragged.LIST_DTYPES[type(member)]), times, list
            )
        return Ragged(ragged.as_ragged(left, count).flat.repeat(times), times, list)
    if type(left) is Ragged and left.kind is not list and type(right) in _NUMBERS:
        return over_numbers(lambda one, rows: arithmetic.combine(apply, rows, right, one))(
            count, left
        )
    left, right = (conversions.stacked(s) if type(s) is Ragged else s for s in (left, right))
    return arithmetic.combine(apply, left, right, count)


def negative(count: int, value: Any) -> Any:
    """`-value`."""
    if type(value) is Ints or kind_of(value) is int:
        return arithmetic.combine(operator.sub, 0, value, count)
    if type(value) not in _NUMBERS:
        raise NoPlan("it is compiled for a fixed number")
    return -value


def is_compared(left: Any, right: Any) -> bool:
    """Returns whether `compare` is for these operands."""
    return type(right) is int and (
        (type(left) is Ragged and left.kind is not list)
        or (type(left) in (Tensors, Arrays) and left.stack.ndim > 1)
    )


def compare(apply: arithmetic.Operator, left: Any, right: int, count: int) -> Any:
    """Compares each number of a tensor or an array with an int."""

    def even(count: int, rows: Any) -> Any:
        if not rows.dense and rows.stack.ndim > 4:
            raise NoPlan("torch may keep the memory format of the result")
        return type(rows)(apply(rows.stack, right), rows.dense)

    return over_numbers(even)(count, left)


def chosen(truths: list[bool], first: Any, second: Any) -> Any:
    """Returns each sample's sequence from `first` where its condition holds, or else `second`."""
    count = len(truths)
    if kind_of(first) is list and kind_of(second) is list:
        rows = zip(truths, each(first, count), each(second, count), strict=True)
        return Objects([a if truth else b for truth, a, b in rows])
    stops = np.array(truths) * OPEN_END
    sides = ((first, stops), (second, OPEN_END - stops))
    return ragged.concatenated([ragged.sliced(ragged.as_ragged(v, count), 0, n) for v, n in sides])
