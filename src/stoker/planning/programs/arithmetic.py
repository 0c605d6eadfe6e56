"""Arithmetic whose result for a batch is, bit for bit, that for each sample."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.fetching.stacking import is_plain
from stoker.planning.programs import fusion
from stoker.planning.programs.values import (
    ATOMS,
    DEFAULT_DTYPE,
    Arrays,
    Ints,
    Objects,
    Tensors,
    Varying,
    atoms,
    refusal,
)
from stoker.planning.refusals import NoPlan

Operator = Callable[[Any, Any], Any]

OPERATORS: dict[type, Operator] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
# IEEE 754 rounds each of these correctly, so vector and scalar code agree. Half precision and
# complex numbers take several steps, whose order differs.
_ELEMENTWISE = (operator.add, operator.sub, operator.mul, operator.truediv)
_TORCH_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.uint8)
_NUMPY_CODES = "fdlqihB"
# Before version 2, a NumPy scalar's type depended on its value.
_NUMPY_IS_UNIFORM = int(np.__version__.partition(".")[0]) >= 2


def combine(apply: Operator, left: Any, right: Any, count: int) -> Any:
    kinds = {type(left), type(right)}
    if kinds <= ATOMS:
        return apply(left, right)
    if kinds <= {Ints, int} and apply is not operator.truediv:
        return _integers(apply, left, right)
    if Tensors in kinds or (Arrays in kinds and _NUMPY_IS_UNIFORM and type(left) is not str):
        return fusion.combine(apply, left, right) or _elementwise(apply, left, right)
    return Objects(list(map(apply, atoms(left, count), atoms(right, count))))


def clamp(choose: Callable[..., Any], arguments: list[Any], count: int) -> Any:
    """`min` or `max`."""
    if len(arguments) != 2 or not {Ints, int}.issuperset(map(type, arguments)):
        raise NoPlan(f"{choose.__name__} is compiled for two ints")
    if Ints not in map(type, arguments):
        return choose(*arguments)
    left, right = (as_ints(argument, count) for argument in arguments)
    if np.int64 in (left.kind, right.kind):
        raise NoPlan("its type would differ between samples")
    pairwise = np.minimum if choose is min else np.maximum
    return Ints(pairwise(left.array, right.array), max(left.bound, right.bound))


def as_ints(value: Any, count: int) -> Ints:
    if type(value) is Ints:
        return value
    if type(value) is int:
        return Ints(np.full(count, value, np.int64), abs(value))
    items = atoms(value, count)
    if not {int, np.int64, np.int32}.issuperset(map(type, items)):
        raise NoPlan("it needs integers")
    bound = max(abs(int(item)) for item in items)
    return Ints(np.array(items, np.int64), bound)


def shifted(count: int, value: Ints, shift: int) -> Ints:
    """`value + shift`."""
    return Ints(value.base, value.bound + abs(shift), value.kind, value.shift + shift)


def _integers(apply: Operator, left: Any, right: Any) -> Ints:
    (a, bound_a), (b, bound_b) = (
        (side.array, side.bound) if type(side) is Ints else (side, abs(side))
        for side in (left, right)
    )
    if apply in (operator.floordiv, operator.mod) and not (b if type(b) is int else b.all()):
        raise NoPlan("it divides by zero")
    bound = bound_a * bound_b if apply is operator.mul else bound_a + bound_b
    is_numpy = np.int64 in (getattr(left, "kind", int), getattr(right, "kind", int))
    return Ints(apply(a, b), bound, np.int64 if is_numpy else int)


def _elementwise(apply: Operator, left: Any, right: Any) -> Varying:
    rows = left if type(left) in (Tensors, Arrays) else right
    stack = rows.stack
    is_torch = type(rows) is Tensors
    is_exact = stack.dtype in _TORCH_DTYPES if is_torch else stack.dtype.char in _NUMPY_CODES
    if apply not in _ELEMENTWISE or not is_exact:
        raise NoPlan(f"this operator is not compiled for {stack.dtype}")
    operands = []
    dense = True
    for side in (left, right):
        if type(side) is type(rows) and (side.stack.dtype, side.stack.ndim) == (
            stack.dtype,
            stack.ndim,
        ):
            operands.append(side.stack)
            dense &= side.dense
        elif type(side) in (int, float):
            operands.append(side)
        elif _is_fixed_operand(side, stack):
            operands.append(side)
            dense &= side.ndim < 2
        else:
            raise refusal(left, right)
    if not dense and stack.ndim > 4:
        raise NoPlan("torch may keep the memory format of the result")
    if not is_torch and stack.ndim == 1 and stack.dtype.kind in "iu":
        _check_overflow(apply, operands)
    if is_torch and not stack.is_floating_point():
        operands = _promoted(apply, operands)
    with np.errstate(all="raise"):  # What NumPy would warn of is left to the dataset's own code.
        result: Varying = type(rows)(apply(*operands), dense)
    return result


def _promoted(apply: Operator, operands: list[Any]) -> list[Any]:
    """Integer tensors in the default dtype, if torch would compute in that."""
    if apply is not operator.truediv and float not in map(type, operands):
        return operands
    dtype = DEFAULT_DTYPE.get()
    if dtype not in _TORCH_DTYPES:
        raise NoPlan(f"this operator is not compiled for {dtype}")
    return [side.to(dtype) if type(side) is torch.Tensor else side for side in operands]


def _check_overflow(apply: Operator, operands: list[Any]) -> None:
    """NumPy reports an integer's overflow for a scalar, and not for an array."""
    with np.errstate(all="raise"):
        dtype = apply(*operands).dtype
    if dtype.kind in "iu":
        wide = apply(*(np.asarray(side, float) for side in operands))
        limits = np.iinfo(dtype)
        if wide.min() < limits.min * 0.999 or wide.max() > limits.max * 0.999:
            raise NoPlan("an integer may overflow")


def _is_fixed_operand(side: Any, stack: Any) -> bool:
    """Whether it broadcasts and promotes against the stack as it does against one sample."""
    if type(stack) is torch.Tensor:
        return is_plain(side) and side.dtype == stack.dtype and side.ndim < stack.ndim
    is_numpy = type(side) is np.ndarray or (type(side) in ATOMS and isinstance(side, np.number))
    return is_numpy and side.dtype.char in _NUMPY_CODES and side.ndim < stack.ndim
