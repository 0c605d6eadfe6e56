"""Making each sample's sequence from parts or from one number, and assigning to a part of it."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.fetching.stacking import TORCH_DTYPES
from stoker.planning.programs import arithmetic, ragged
from stoker.planning.programs.sequences import as_lists, ends_of, kind_of
from stoker.planning.programs.values import (
    DEFAULT_DTYPE,
    Local,
    Operation,
    Ragged,
    Tensors,
    atoms,
    refusal,
)
from stoker.planning.refusals import NoPlan


def concatenation(kind: type) -> Operation:
    """`torch.cat` and `np.concatenate`, along the first dimension."""

    def concatenate(count: int, parts: Any, /, dim: Any = 0) -> Ragged:
        if type(parts) is not Local or type(parts.members) is dict or (type(dim), dim) != (int, 0):
            raise refusal(parts)
        made = ragged.concatenated([ragged.as_ragged(part, count) for part in parts.members])
        if made.kind is not kind:
            raise refusal(*parts.members)
        return made

    return concatenate


def filled(value: int | None) -> Operation:
    """`torch.zeros`, `torch.ones`, or for None `torch.full`, with one dimension."""

    def make(count: int, sizes: Any, /, *given: Any, dtype: Any = None) -> Ragged:
        (number,) = given if value is None else (float(value), *given)
        if type(sizes) is Local and type(sizes.members) is not dict:
            (sizes,) = sizes.members
        elif value is None:
            raise refusal(sizes)
        times = arithmetic.as_ints(sizes, count).array
        inferred = {int: torch.int64, bool: torch.bool}.get(type(number), DEFAULT_DTYPE.get())
        if times.min() < 0:
            raise NoPlan("a size is negative")
        return _constant(number, times, inferred if dtype is None else dtype)

    return make


def filled_like(value: int | None) -> Operation:
    """`torch.zeros_like`, `torch.ones_like`, or for None `torch.full_like`."""

    def make(count: int, model: Any, /, *given: Any, dtype: Any = None) -> Ragged:
        (number,) = given if value is None else (value, *given)
        whole = ragged.as_ragged(model, count)
        if whole.kind is not torch.Tensor or whole.flat.ndim > 1:
            raise refusal(model)
        own = TORCH_DTYPES[whole.flat.dtype]
        return _constant(number, whole.lengths, own if dtype is None else dtype)

    return make


def _constant(number: Any, times: Any, dtype: Any) -> Ragged:
    if type(dtype) is not torch.dtype or dtype not in ragged.NUMPY_DTYPES:
        raise refusal(dtype)
    stored = ragged.NUMPY_DTYPES[dtype]
    return Ragged(
        np.full(times.sum(), ragged.number_as(number, stored), stored), times, torch.Tensor
    )


def pad(count: int, data: Any, /, pad: Any, mode: Any = "constant", value: Any = None) -> Ragged:
    """`torch.nn.functional.pad`, of a tensor with one dimension."""
    whole = ragged.as_ragged(data, count)
    is_usual = (
        kind_of(pad) in (list, tuple) and type(pad) is Local and atoms(mode, 1) == ["constant"]
    )
    if not is_usual or whole.kind is not torch.Tensor or whole.flat.ndim > 1:
        raise refusal(data, pad)
    dtype = TORCH_DTYPES[whole.flat.dtype]
    before, after = (arithmetic.as_ints(n, count).array for n in pad.members)
    if min(before.min(), after.min()) < 0:
        raise NoPlan("padding by a negative amount is not compiled")
    number = float(value or 0) if value is None or type(value) is int else value  # As torch has it.
    ends = [_constant(number, times, dtype) for times in (before, after)]
    return ragged.concatenated([ends[0], whole, ends[1]])


def overwritten(count: int, target: Any, key: Any, value: Any) -> Ragged:
    """Returns what `target[key] = value` leaves in a tensor, for a mask or a slice."""
    whole = target if type(target) is Ragged else ragged.as_ragged(target, count)
    if whole.kind is not torch.Tensor or whole.flat.ndim > 1:
        raise refusal(target)
    flat = whole.flat.copy()
    if type(key) in (Ragged, Tensors):
        mask = key if type(key) is Ragged else ragged.as_ragged(key, count)
        form: Callable[[Ragged], Any] = operator.attrgetter("kind", "is_row", "flat.ndim")
        is_alike = form(mask) == form(whole) and (mask.lengths == whole.lengths).all()
        if not is_alike or mask.flat.dtype.kind != "b":
            raise refusal(target, key)
        flat[mask.flat] = ragged.number_as(value, flat.dtype)
    elif whole.is_row:
        raise refusal(target, key)
    else:
        first, sizes = ragged.clipped(*ends_of(key), whole.lengths)
        runs = np.array([first, sizes, whole.lengths - first - sizes]).T.ravel()
        flat[np.tile([False, True, False], count).repeat(runs)] = stored(value, sizes, whole)
    return Ragged(flat, whole.lengths, torch.Tensor, whole.is_row)


def stored(value: Any, sizes: Any, target: Ragged) -> Any:
    """Returns the numbers that assigning `value` to slices of these sizes puts into `target`."""
    dtype = target.flat.dtype
    if type(value) in ragged.LIST_DTYPES:
        return ragged.number_as(value, dtype)
    source = ragged.as_ragged(value, len(sizes))
    is_accepted = source.kind is target.kind or (source.kind, target.kind) == (list, np.ndarray)
    is_alike = source.flat.shape[1:] == target.flat.shape[1:] and (source.lengths == sizes).all()
    if not (is_accepted and is_alike):
        raise NoPlan("what it assigns has another type or shape than the slice")
    if source.flat.dtype == dtype:
        return source.flat
    if source.flat.dtype.kind == "i" and abs(source.flat).max(initial=0) >= 1 << 53:
        raise NoPlan("an integer may be too large")
    return ragged.numbers_as(as_lists(source).flat, dtype)
