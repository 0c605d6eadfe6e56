"""What an expression in `__getitem__` is, for all the samples of a batch.

A value that is the same for every sample is the object itself. One that differs is an instance of
a class here, which also says what type each sample's own value would have had.
"""

import pathlib
import types
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.planning.source import NoPlan

#: Types whose operations run no user code and change nothing.
ATOMS = frozenset(
    {int, float, bool, str, bytes, types.NoneType, pathlib.PosixPath, pathlib.WindowsPath}
    | {np.dtype(code).type for code in "?bhilqBHIefd"}
)
#: torch's default dtype where the samples would be made, which may not be this process's.
DEFAULT_DTYPE: ContextVar[torch.dtype] = ContextVar("default_dtype")


class Varying:
    __slots__ = ()


@dataclass(slots=True, eq=False)
class Ints(Varying):
    """Integers of the type `kind`: `base + shift`. None is further from zero than `bound`."""

    base: NDArray[np.int64]
    bound: int
    kind: type = int
    #: Kept apart, so that `i : i + n` is seen to have one length.
    shift: int = 0

    def __post_init__(self) -> None:
        if self.bound >= 1 << 62:
            raise NoPlan("an integer may be too large")

    @property
    def array(self) -> NDArray[np.int64]:
        return self.base + self.shift if self.shift else self.base


@dataclass(slots=True, eq=False)
class Tensors(Varying):
    """Tensors of one shape and dtype, stacked in memory that the dataset does not hold."""

    stack: torch.Tensor
    #: Whether each sample's own tensor is known to be contiguous.
    dense: bool = True


@dataclass(slots=True, eq=False)
class Arrays(Varying):
    """NumPy arrays likewise, or NumPy scalars if the stack has one dimension."""

    stack: NDArray[Any]
    dense: bool = True


@dataclass(slots=True, eq=False)
class Objects(Varying):
    """The very objects that the samples would have, of any types."""

    items: list[Any]


@dataclass(slots=True, eq=False)
class Window(Varying):
    """`start:stop`."""

    start: Ints
    stop: Ints


@dataclass(slots=True, eq=False)
class Local(Varying):
    """A tuple, list or dict that the method built, and that may hold any of these."""

    members: Any


@dataclass(slots=True, eq=False)
class DictView(Varying):
    """A dict's items, keys or values, which can only be looped over."""

    members: list[Any]


def each(value: Any, count: int) -> list[Any]:
    """Every sample's own value."""
    kind = type(value)
    if kind is Objects:
        return list(value.items)
    if kind is Ints:
        return list(value.array.tolist() if value.kind is int else value.array)
    if kind is Arrays and value.stack.ndim == 1:
        return list(value.stack)
    if kind is Local and type(value.members) is not dict:
        columns = [each(member, count) for member in value.members]
        return [type(value.members)(column[n] for column in columns) for n in range(count)]
    if isinstance(value, Varying):
        raise refusal(value)
    return [value] * count


def atoms(value: Any, count: int) -> list[Any]:
    items = each(value, count)
    if strangers := set(map(type, items)) - ATOMS:
        raise NoPlan(f"it meets a {strangers.pop().__name__}")
    return items


def refusal(*values: Any) -> NoPlan:
    names = {Ints: "the index", Tensors: "a tensor", Arrays: "an array", Objects: "an item"}
    kinds = [names.get(type(value), f"a {type(value).__name__}") for value in values]
    return NoPlan(f"it is not compiled for {' and '.join(kinds)}")
