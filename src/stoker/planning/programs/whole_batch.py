"""A `collate_fn`'s calls on the tensors and arrays of the whole batch, which are made as written.

Only those are listed that draw nothing and change none of their arguments.
"""

import ast
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.fetching.stacking import TORCH_DTYPES, is_plain
from stoker.planning.patches import Attribute, is_original_at, library_code
from stoker.planning.programs import arithmetic, conversions, fillings, indexing, ragged, sequences
from stoker.planning.programs.expressions import COMPARISONS
from stoker.planning.programs.values import (
    ATOMS,
    Local,
    Objects,
    Ragged,
    Samples,
    atoms,
    refusal,
)
from stoker.planning.refusals import NoPlan

_SHARED = (
    *("zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "arange", "where", "stack"),
    *("tril", "triu", "cumsum", "roll", "flip", "max", "sum"),
)
_TORCH = ("tensor", "as_tensor", "from_numpy", "cat", "ne", "eq", *conversions.TYPED_TENSORS)
_FUNCTIONS_AT: list[Attribute] = [
    *((torch, name) for name in (*_SHARED, *_TORCH)),
    *((np, name) for name in (*_SHARED, "array", "asarray", "concatenate")),
    (torch.nn.functional, "pad"),
]
#: By identity, as looking a function up must run no code of its own.
FUNCTIONS = {
    id(function): function
    for function in (
        *(getattr(*at) for at in _FUNCTIONS_AT if is_original_at(*at)),
        *(len, max, min, sum, int, float, any, all),
    )
}
#: The methods that write to their tensor, which the function must have made.
IN_PLACE = ("fill_", "zero_", "masked_fill_")
#: The functions and methods whose result is never a view.
ALLOCATING = (
    *("clone", "copy", "zeros_like", "ones_like", "full_like"),
    *("new_zeros", "new_ones", "new_full"),
)
METHODS = {
    *("long", "int", "float", "double", "bool", "to", "type", "astype", "detach", "contiguous"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "t"),
    *("expand", "expand_as", "repeat", "flip", "roll", "tril", "triu", "masked_fill", "clamp"),
    *("eq", "ne", "lt", "le", "gt", "ge", "logical_not", "sum", "cumsum", "max", "min", "any"),
    *("all", "size", "dim", "numel", "item", "tolist", *IN_PLACE, *ALLOCATING),
}
ATTRIBUTES = ("shape", "dtype", "ndim")
OPERATORS: dict[type, Callable[..., Any]] = {
    **arithmetic.OPERATORS,
    **COMPARISONS,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Invert: operator.invert,
    ast.USub: operator.neg,
}
_KEYWORDS = {
    *("dtype", "dim", "dims", "axis", "keepdim", "min", "max", "value", "fill_value", "size"),
    *("shape", "diagonal", "shifts", "pad"),
}
# NumPy's functions of these names take `out` by position.
_TAKE_OUT = ("stack", "concatenate", "sum", "cumsum", "max", "amax", "min", "any", "all")
_SPECIAL = (
    *("getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "invert", "neg"),
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "radd", "rsub", "rmul", "len"),
)
_OPERATOR_METHODS = tuple((torch.Tensor, f"__{name}__") for name in _SPECIAL)
_CONSTANTS = {*ATOMS, torch.dtype, torch.Size, types.EllipsisType}


class NotWhole(NoPlan):
    """A value is not one plain value for the whole batch."""


def is_array(value: Any) -> bool:
    """Returns whether a value is a tensor or an array of plain numbers."""
    return value.dtype in TORCH_DTYPES if type(value) is np.ndarray else is_plain(value)


def check_operators() -> None:
    """Raises `NoPlan` if one of a tensor's operators has been replaced."""
    library_code(_OPERATOR_METHODS)


def real(value: Any, count: int, arrays: list[Any]) -> Any:
    """Returns a value as the function itself would have it, and adds its arrays to `arrays`."""
    kind = type(value)
    if kind in _CONSTANTS or (kind is slice and indexing.is_fixed(value)):
        return value
    if is_array(value):
        arrays.append(value)
        return value
    if kind is Samples:
        return value.kind(atoms(value.value, count))
    members = value.members if kind is Local else value
    if type(members) in (list, tuple):
        return type(members)(real(member, count, arrays) for member in members)
    if (kind is type and value in ATOMS) or isinstance(value, np.dtype):
        return value
    raise NotWhole(refusal(value))


def check_call(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> None:
    """Raises `NoPlan` for an argument such as `out` or `device`, by which a call has an effect."""
    takes_out = getattr(function, "__name__", "") in _TAKE_OUT
    if takes_out and any(type(each) is np.ndarray for each in arguments[1:]):
        raise NoPlan("it may write to one of its arguments")
    if others := keywords.keys() - _KEYWORDS:
        raise NoPlan(f"the keyword {others.pop()} is not compiled")


def method(owner: Any, name: str, arguments: list[Any]) -> Callable[..., Any]:
    """Returns a tensor's or an array's method. Raises `NoPlan` if it could have an effect."""
    if name in ("to", "type") and any(type(each) is not torch.dtype for each in arguments):
        raise NoPlan(f".{name}() is compiled for a dtype")
    if type(owner) is torch.Tensor:
        library_code(((torch.Tensor, name),))
    return getattr(type(owner), name)  # type: ignore[no-any-return]


def fill_rows(target: Any, key: Any, value: Any, count: int, *, by_column: bool) -> None:
    """Runs `target[i, key] = value`, or `by_column` `target[key, i] = value`, for each sample `i`.

    If `key` is None, it is `target[i] = value`.
    """
    is_torch = type(target) is torch.Tensor
    if not (target.is_contiguous() if is_torch else target.flags.c_contiguous):
        raise NoPlan("it writes to a tensor that is not contiguous")
    rows = ragged.array_of(target) if is_torch else target
    rows = rows.swapaxes(0, 1) if by_column else rows
    if len(rows) != count:
        raise NoPlan("it is compiled for a tensor with one row for each sample")
    if rows.ndim == 1 and key is None:
        numbers = ragged.as_ragged(Objects([atoms(value, count)]), 1).flat
        rows[:] = ragged.numbers_as(numbers, rows.dtype)
        return
    width = rows.shape[1]
    ends = sequences.ends_of(slice(None) if key is None else key)
    starts, sizes = ragged.clipped(*ends, np.full(count, width))
    form = Ragged(rows[0], sizes, type(target))
    mask = ragged.span_mask(starts if starts.any() else None, sizes, width)
    rows[mask] = fillings.stored(value, sizes, form)
