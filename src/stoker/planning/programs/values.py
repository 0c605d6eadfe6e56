"""What an expression in `__getitem__` is, for all the samples of a batch.

A value that is the same for every sample is the object itself. One that differs is an instance of
a class here, which also says what type each sample's own value would have had.
"""

import functools
import pathlib
import types
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.planning.programs.gathering import Ungathered
from stoker.planning.programs.rowwise import RowWise
from stoker.planning.refusals import NoPlan

#: Types whose operations run no user code and change nothing.
ATOMS = frozenset(
    {int, float, bool, str, bytes, types.NoneType, pathlib.PosixPath, pathlib.WindowsPath}
    | {np.dtype(code).type for code in "?bhilqBHIefdU"}
)
#: torch's default dtype where the samples would be made, which may not be this process's.
DEFAULT_DTYPE: ContextVar[torch.dtype] = ContextVar("default_dtype")
#: The stop of a slice that has none.
OPEN_END = 1 << 61
#: A function or a method on these values. It takes the batch's size first.
Operation = Callable[..., Any]
#: A number for each sample.
Lengths = NDArray[np.int64]
#: How `refusal` speaks of the classes that stand for the samples' values.
_NAMES = {
    "Ints": "an index",
    "Tensors": "a tensor",
    "Arrays": "an array",
    "Objects": "an item of a list",
    "Ragged": "a sequence",
    "Samples": "a list over the samples",
    "Window": "a slice",
    "Local": "a container that the function built",
    "DictView": "a view of a dict",
    "Pictures": "an image",
    "OpenFiles": "a file",
    "Rows": "a row of a DataFrame",
}


class Varying:
    __slots__ = ()


class Ints(Varying):
    """Integers of the type `kind`: `base + shift`. None is further from zero than `bound`."""

    __slots__ = ("_tensor", "base", "bound", "kind", "shift")

    def __init__(
        self, base: NDArray[np.int64], bound: int, kind: type = int, shift: int = 0
    ) -> None:
        if bound >= 1 << 62:
            raise NoPlan("an integer may be too large")
        self.base = base
        self.bound = bound
        self.kind = kind
        #: Kept apart, so that `i : i + n` is seen to have one length.
        self.shift = shift
        self._tensor: torch.Tensor | None = None

    @property
    def array(self) -> NDArray[np.int64]:
        return self.base + self.shift if self.shift else self.base

    @property
    def tensor(self) -> torch.Tensor:
        """The same numbers, only to be read."""
        if self._tensor is None:
            self._tensor = torch.from_numpy(self.array)
        return self._tensor


class Stacked(Varying):
    """Values of one shape and dtype, stacked in memory that the dataset does not hold."""

    ungathered: Ungathered | None = None
    rowwise: RowWise | None = None

    def __init__(self, stack: Any, dense: bool = True, is_whole: bool = False) -> None:
        """`stack` may be `Ungathered` or `RowWise`, and is then made when it is first read."""
        #: Whether each sample's own value is known to be contiguous.
        self.dense = dense
        #: Whether the stack is known to be contiguous, and all of its memory.
        self.is_whole = is_whole
        if is_whole:
            self.stack = stack
        elif type(stack) is Ungathered:
            self.ungathered = stack
        elif type(stack) is RowWise:
            self.rowwise = stack
        else:
            self.stack = stack

    @functools.cached_property
    def stack(self) -> Any:
        if (rows := self.rowwise) is not None:
            self.rowwise = None
            return rows.as_tensor() if type(self) is Tensors else rows.as_array()
        assert self.ungathered is not None
        stack = self.ungathered.gathered()
        self.ungathered = None
        return stack

    @property
    def ndim(self) -> int:
        """The stack's number of dimensions, for which it need not be made."""
        if self.rowwise is not None:
            return len(self.rowwise.shape) + 1
        return int((self.stack if self.ungathered is None else self.ungathered.rows).ndim)

    def viewed(self, view: Callable[[Any], Any]) -> Any:
        """Returns a view of every sample's value, without gathering rows that are still waiting."""
        waiting = self.ungathered
        return view(self.stack) if waiting is None else waiting._replace(rows=view(waiting.rows))


class Tensors(Stacked):
    """A tensor for each sample."""

    stack: torch.Tensor


class Arrays(Stacked):
    """A NumPy array for each sample, or a NumPy scalar if the stack has one dimension."""

    stack: NDArray[Any]


@dataclass(slots=True, eq=False)
class Objects(Varying):
    """The very objects that the samples would have, of any types."""

    items: list[Any]
    #: `len` of each, once that has been needed.
    lengths: Lengths | None = None


@dataclass(slots=True, eq=False)
class Ragged(Varying):
    """A new list, tensor or array of numbers for each sample, whose length may differ.

    They lie end to end in `flat`, which the dataset does not hold. A list's numbers are kept as
    `int64`, `float64` or `bool`.
    """

    flat: NDArray[Any]
    lengths: Lengths
    #: `list`, `torch.Tensor` or `np.ndarray`.
    kind: type
    #: Whether each has a dimension of size 1 before its length, as a tokenizer's tensors have.
    is_row: bool = False
    #: Each sample's list, once they have been needed. Every name for them must see the same ones.
    lists: list[Any] | None = None

    @property
    def starts(self) -> Lengths:
        ends: Lengths = self.lengths.cumsum()
        return ends - self.lengths

    def rows(self) -> list[NDArray[Any]]:
        """Returns a view of each sample's numbers."""
        ends = self.lengths.cumsum().tolist()
        return [self.flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]


@dataclass(slots=True, eq=False)
class Samples(Varying):
    """In a `collate_fn`: one list or tuple, which has each sample's `value`."""

    value: Any
    kind: type = list


@dataclass(slots=True, eq=False)
class Window(Varying):
    """`start:stop`."""

    start: Ints
    stop: Ints


@dataclass(slots=True, eq=False)
class Local(Varying):
    """A tuple, list or dict that the method built, and that may hold any of these."""

    members: Any
    #: If a dict stands for another class of mapping: the first sample's own.
    first: Any = None


@dataclass(slots=True, eq=False)
class DictView(Varying):
    """A dict's items, keys or values, which can only be looped over."""

    mapping: dict[Any, Any]
    #: `"items"`, `"keys"` or `"values"`.
    method: str
    #: Whether the method built the dict.
    is_local: bool

    def listed(self) -> list[Any]:
        """Returns what it shows now."""
        members = getattr(self.mapping, self.method)()
        return list(map(Local, members) if self.method == "items" else members)


def each(value: Any, count: int) -> list[Any]:
    """Every sample's own value."""
    kind = type(value)
    if kind is Objects:
        return list(value.items)
    if kind is Ints:
        return list(value.array.tolist() if value.kind is int else value.array)
    if kind is Arrays and value.stack.ndim == 1:
        return list(value.stack)
    if kind is Ragged and value.kind is list:
        value.lists = value.lists or [row.tolist() for row in value.rows()]
        return list(value.lists)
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
    names = [type(value).__name__ for value in values]
    kinds = [
        _NAMES.get(name, f"{'an' if name[0] in 'aeiouAEIO' else 'a'} {name}") for name in names
    ]
    return NoPlan(f"it is not compiled for {' and '.join(kinds)}")
