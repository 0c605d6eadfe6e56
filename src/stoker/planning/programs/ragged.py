"""Making, joining, slicing and padding `Ragged` values, the sequences of different lengths."""

import functools
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.fetching.numbers import read_numbers
from stoker.fetching.stacking import TORCH_DTYPES, is_plain
from stoker.planning.programs.values import (
    Arrays,
    Lengths,
    Local,
    Objects,
    Ragged,
    Tensors,
    each,
    refusal,
)
from stoker.planning.refusals import NoPlan
from stoker.transport.pool import memory_of

NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
#: What Python's numbers are kept as.
LIST_DTYPES: dict[type, np.dtype[Any]] = {
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    bool: np.dtype(np.bool_),
}
# Beyond this, copying a sequence twice costs more than a call for each sample.
_MAX_MEAN_BYTES = 16 << 10

_shape = attrgetter("shape")
_dtype = attrgetter("dtype")


def as_ragged(value: Any, count: int) -> Ragged:
    """Returns each sample's list, tensor or array of numbers. Raises `NoPlan` for anything else."""
    kind = type(value)
    if kind is Ragged and not value.is_row:
        return value  # type: ignore[no-any-return]
    if kind in (Tensors, Arrays) and value.stack.ndim > 1:
        stack = value.stack if kind is Arrays else array_of(value.stack.contiguous())
        flat = stack.reshape(-1, *stack.shape[2:])
        lengths = np.full(count, stack.shape[1], np.int64)
        return Ragged(flat, lengths, np.ndarray if kind is Arrays else torch.Tensor)
    if kind is Objects:
        return _joined(value)
    members = value.members if kind is Local else value
    if type(members) is list and LIST_DTYPES.keys() >= set(map(type, members)):
        lengths = np.full(count, len(members), np.int64)
        return Ragged(_other_numbers([members])[None].repeat(count, 0).ravel(), lengths, list)
    if kind in (Local, torch.Tensor, np.ndarray):
        return _joined(Objects(each(value, count)))
    raise refusal(value)


def array_of(contiguous: torch.Tensor) -> NDArray[Any]:
    """Returns a view of a tensor's memory. Unlike `numpy()`, this leaves the tensor resizable."""
    if contiguous.dtype not in NUMPY_DTYPES:
        raise NoPlan(f"sequences of {contiguous.dtype} are not compiled")
    return memory_of(contiguous).view(NUMPY_DTYPES[contiguous.dtype]).reshape(contiguous.shape)


def lengths_of(value: Objects) -> Lengths:
    """Returns `len` of each item."""
    if value.lengths is None:
        value.lengths = _lengths(value.items)
    return value.lengths


def _lengths(items: list[Any]) -> Lengths:
    kinds = set(map(type, items))
    if kinds == {torch.Tensor}:  # A tensor's `__len__` is written in Python.
        return np.array([shape[0] for shape in map(_shape, items)], np.int64)
    if strangers := kinds - {list, tuple, dict, str, bytes, np.ndarray, np.memmap}:
        raise NoPlan(f"it meets a {strangers.pop().__name__}")
    return np.fromiter(map(len, items), np.int64, len(items))


def is_even(lengths: Lengths) -> bool:
    """Returns whether all the lengths are equal."""
    return bool(lengths[lengths.argmin()] == lengths[lengths.argmax()])


def is_uneven(value: Any) -> bool:
    """Returns whether a value is `Ragged`, or holds sequences that differ in length."""
    if type(value) is not Objects:
        return type(value) is Ragged
    first = value.items[0]
    if type(first) is not list and not (type(first) in (torch.Tensor, np.ndarray) and first.ndim):
        return False
    return not is_even(lengths_of(value))


def _joined(value: Objects) -> Ragged:
    items = value.items
    kinds = set(map(type, items))
    lengths = lengths_of(value)
    if kinds == {list}:
        numbers = read_numbers(items)
        return Ragged(_other_numbers(items) if numbers is None else numbers, lengths, list)
    is_torch = kinds == {torch.Tensor}
    if not (is_torch or kinds <= {np.ndarray, np.memmap}) or len(set(map(_dtype, items))) > 1:
        raise NoPlan("its sequences are not all lists, or all tensors or arrays of one dtype")
    longest = items[lengths.argmax()]
    check_size(longest.nbytes // (longest.shape[0] or 1), lengths)
    # `cat` passes over an empty tensor of the wrong shape.
    if longest.ndim > 1 and not lengths.all():
        raise NoPlan("one of its sequences is empty")
    if not is_torch and longest.dtype in TORCH_DTYPES:
        return Ragged(np.concatenate(items), lengths, np.ndarray)
    if not is_plain(longest) or not is_plain(joined := torch.cat(items)):
        raise NoPlan("a sequence needs gradients, or is not plain numbers in CPU memory")
    return Ragged(array_of(joined.contiguous()), lengths, torch.Tensor)


def check_size(step_bytes: int, lengths: Lengths) -> None:
    """Raises `NoPlan` if joining tensors or arrays of these lengths would not pay."""
    if step_bytes * lengths.sum() > _MAX_MEAN_BYTES * len(lengths):
        raise NoPlan("sequences this large are made as quickly one by one")


def _other_numbers(rows: list[list[Any]]) -> NDArray[Any]:
    """Reads what `read_numbers` does not: bools, large ints, and no numbers at all."""
    numbers = [*chain.from_iterable(rows)]
    kinds = set(map(type, numbers)) or {int}
    if len(kinds) > 1 or not kinds <= LIST_DTYPES.keys():
        raise NoPlan("its lists do not all hold one plain type of number")
    return np.array(numbers, LIST_DTYPES[kinds.pop()])


def gathered(flat: NDArray[Any], starts: Lengths, lengths: Lengths) -> NDArray[Any]:
    """Returns each `flat[start : start + length]`, end to end."""
    return np.concatenate(
        [flat[a:b] for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]
    )


def clipped(start: Any, stop: Any, sizes: Any) -> tuple[Lengths, Lengths]:
    """Returns where `start:stop` begins in sequences of these sizes, and how much it takes."""
    first, last = (
        np.minimum(np.maximum(np.where(end < 0, end + sizes, end), 0), sizes)
        for end in (np.asarray(start), np.asarray(stop))
    )
    return first, np.maximum(last - first, 0)


def sliced(sequences: Ragged, start: Any, stop: Any) -> Ragged:
    """Returns each `sequence[start:stop]`. Each end is an int, or has one for each sample."""
    first, lengths = clipped(start, stop, sequences.lengths)
    if (lengths == sequences.lengths).all():
        return Ragged(sequences.flat, lengths, sequences.kind)
    flat = gathered(sequences.flat, sequences.starts + first, lengths)
    return Ragged(flat, lengths, sequences.kind)


def concatenated(parts: list[Ragged]) -> Ragged:
    """Returns each sample's parts, one after another."""
    kind = parts[0].kind
    # An empty list has no type of number.
    typed = [part for part in parts if kind is not list or len(part.flat)] or parts[:1]
    forms = {(part.flat.dtype, part.flat.shape[1:]) for part in typed}
    if len(forms) > 1 or any(part.kind is not kind for part in parts):
        raise NoPlan("the sequences that it joins differ in type")
    return functools.reduce(_followed_by, typed[1:], Ragged(typed[0].flat, typed[0].lengths, kind))


def _followed_by(first: Ragged, second: Ragged) -> Ragged:
    runs = np.empty(2 * len(first.lengths), np.int64)
    runs[::2] = first.lengths
    runs[1::2] = second.lengths
    is_first = np.frombuffer(b"\1\0" * len(first.lengths), bool).repeat(runs)
    flat = np.empty((len(is_first), *first.flat.shape[1:]), first.flat.dtype)
    flat[is_first] = first.flat
    flat[~is_first] = second.flat
    return Ragged(flat, first.lengths + second.lengths, first.kind)


def span_mask(starts: Lengths | None, lengths: Lengths, width: int) -> Any:
    """Returns rows of `width` that are true for `lengths` places, from `starts` or else from 0."""
    narrow: Any = np.int16 if width < 1 << 15 else np.int64  # Narrow numbers compare sooner.
    columns = np.arange(width, dtype=narrow)
    if starts is None:
        return columns < lengths.astype(narrow)[:, None]
    stops = (starts + lengths).astype(narrow)
    return (columns >= starts.astype(narrow)[:, None]) & (columns < stops[:, None])


def padded(sequences: Ragged, width: int, value: Any, *, left: bool = False) -> NDArray[Any]:
    """Returns a new array with a row of `width` for each sequence, filled up with `value`."""
    flat = sequences.flat
    lengths = sequences.lengths
    if lengths[lengths.argmax()] > width:
        raise NoPlan("a sequence is longer than the length that it is padded to")
    rows = np.empty((len(lengths), width, *flat.shape[1:]), flat.dtype)
    rows.fill(number_as(value, flat.dtype))
    rows[span_mask(width - lengths if left else None, lengths, width)] = flat
    return rows


def number_as(value: Any, dtype: np.dtype[Any]) -> Any:
    """Returns a Python number in a dtype that holds it, or that only rounds it."""
    if type(value) not in LIST_DTYPES:
        raise refusal(value)
    if type(value) is float and dtype.kind != "f" and value.is_integer():
        value = int(value)
    if dtype == np.int64 and type(value) is int:
        return np.int64(value)
    return numbers_as(np.array([value], LIST_DTYPES[type(value)]), dtype)[0]


def numbers_as(numbers: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns Python's numbers as torch and NumPy store them, where neither would complain."""
    if numbers.dtype == dtype or not numbers.size:
        return numbers.astype(dtype, copy=False)
    if dtype.char in "fd":
        with np.errstate(over="raise", under="ignore"):
            return numbers.astype(np.float64, copy=False).astype(dtype, copy=False)
    if numbers.dtype.kind in "ib" and dtype.kind in "iub":
        narrow = numbers.astype(dtype)
        if (narrow == numbers).all():
            return narrow
    raise NoPlan(f"its numbers are not stored as they are in {dtype}")
