"""The shape of a sample: its nesting, and the dtype and shape of each leaf."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch


class Leaf(NamedTuple):
    #: The type of the sample's value, which decides how torch collates it.
    kind: type
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)}" if self.shape else dtype


class Group(NamedTuple):
    """A tuple, or with `keys` a dict."""

    keys: tuple[Hashable, ...] | None
    members: "tuple[Layout, ...]"

    def __str__(self) -> str:
        if self.keys is None:
            return f"({', '.join(map(str, self.members))})"
        pairs = zip(self.keys, self.members, strict=True)
        return "{" + ", ".join(f"{key}: {member}" for key, member in pairs) + "}"


Layout = Leaf | Group


def leaves(layout: Layout) -> list[Leaf]:
    if isinstance(layout, Leaf):
        return [layout]
    return [leaf for member in layout.members for leaf in leaves(member)]


def sample_bytes(layout: Layout) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves(layout))


def kinds(layout: Layout) -> set[type]:
    """Every type that collation would meet."""
    if isinstance(layout, Leaf):
        return {layout.kind, torch.Tensor}
    return {tuple if layout.keys is None else dict}.union(*map(kinds, layout.members))


def assemble(layout: Layout, columns: Iterator[torch.Tensor]) -> Any:
    """Nest one tensor a leaf as `default_collate` would."""
    if isinstance(layout, Leaf):
        return next(columns)
    members = []
    for member in layout.members:
        members.append(next(columns) if type(member) is Leaf else assemble(member, columns))
    return members if layout.keys is None else dict(zip(layout.keys, members, strict=True))
