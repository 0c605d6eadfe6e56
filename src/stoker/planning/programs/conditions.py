"""Comparisons and conditions. A condition is one bool, or `Objects` with a bool for each sample."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.planning.programs import arithmetic, sequences, text
from stoker.planning.programs.indexing import CONTAINERS
from stoker.planning.programs.values import ATOMS, Objects, Operation, Varying, atoms, refusal
from stoker.planning.refusals import NoPlan

Truths = bool | Objects


def compare(count: int, apply: arithmetic.Operator, left: Any, right: Any) -> Any:
    """`left < right` and its like."""
    if sequences.is_compared(left, right):
        return sequences.compare(apply, left, right, count)
    return text.on_atoms(apply)(count, left, right)


def both(count: int, first: Any, second: Any) -> Any:
    """`first and second`, of two links in a chain of comparisons."""
    return text.for_each(lambda one, other: one and other, count, first, second)


def is_none(count: int, value: Objects) -> Objects:
    """`value is None`."""
    return Objects([item is None for item in value.items])


def negated(count: int, value: Any) -> Any:
    """`not value`, of bools."""
    return text.for_each(operator.not_, count, value)


def truths_of(count: int, value: Any) -> Truths:
    """`bool(value)`. It varies even where all agree, so that every batch reads the same names."""
    if isinstance(value, Varying):
        return Objects(list(map(bool, atoms(value, count))))
    kind = type(value)
    has_own_truth = hasattr(kind, "__bool__") or hasattr(kind, "__len__")
    if has_own_truth and kind not in ATOMS and kind not in CONTAINERS:
        raise refusal(value)
    return bool(value)


def joined(count: int, join: Callable[[Any], bool], *conditions: Truths) -> Objects:
    """`any` or `all` of each sample's conditions."""
    columns = [each.items if type(each) is Objects else [each] * count for each in conditions]
    return Objects(list(map(join, zip(*columns, strict=True))))


def check(count: int, truths: Truths, wanted: bool, why: str) -> None:
    """Raises `NoPlan(why)` unless every sample's condition is `wanted`."""
    if (not wanted) in (truths.items if type(truths) is Objects else [truths]):
        raise NoPlan(why)


def chosen(count: int, truths: Objects, first: Any, second: Any) -> Any:
    """Returns each sample's value from `first` where its condition holds, or else `second`."""
    if sequences.is_sequence(first) and sequences.is_sequence(second):
        return sequences.chosen(truths.items, first, second)
    rows = zip(truths.items, atoms(first, count), atoms(second, count), strict=True)
    return Objects([a if truth else b for truth, a, b in rows])


def strictly(count: int, operation: Operation, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs an operation that some samples would not reach, and for which NumPy must not warn."""
    with np.errstate(all="raise"):
        return operation(count, *arguments, **keywords)
