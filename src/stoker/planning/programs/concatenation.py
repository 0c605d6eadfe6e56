"""`Concatenation`: splitting a batch among a `ConcatDataset`'s parts, and joining their results."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.planning.programs import indexing
from stoker.planning.programs.conversions import to_torch
from stoker.planning.programs.findings import Findings
from stoker.planning.programs.graph import outline
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.pixel_arrays import MAX_STACKED
from stoker.planning.programs.values import Arrays, Ints, Local, Objects, Tensors, Varying, each
from stoker.planning.refusals import GiveWay, NoPlan, within
from stoker.transport.pool import Pool, memory_of

# With fewer rows from each part than this, the dataset's own code is as quick.
_MIN_ROWS_A_PART = 4
_PARTS_DIFFER = "the samples of a ConcatDataset's parts differ in type or shape"

Places = NDArray[np.int64]


class Part(Protocol):
    """The program of one part."""

    found: Findings

    def run(self, index: Any, count: int, pool: Pool) -> tuple[Any, Pictures | None]: ...


class Concatenation:
    """The operation for one `ConcatDataset`. `program_of` gives each part's program."""

    def __init__(self, program_of: Callable[[Any], Part]) -> None:
        self._program_of = program_of
        self._found: Findings | None = None
        self._ends: list[int] = []
        self._starts = np.zeros(1, np.int64)

    def tried(self, parts: list[Any], index: Any) -> Findings:
        """Returns what the first sample of every part has shown. Raises `NoPlan` if they differ."""
        if self._found is None:
            found = Findings([])
            results = []
            for program in {id(part): self._program_of(part) for part in parts}.values():
                results.append(program.run(_like(index, np.zeros(1, np.int64)), 1, Pool()))
                found.add(program.found)
            places = list(np.arange(len(results))[:, None])
            _Join(places, len(results), Pool()).of(list(map(Local, results)))
            self._found = found
        return self._found

    def __call__(
        self, count: int, parts: list[Any], ends: list[int], key: Any, pool: Pool
    ) -> Local:
        """Returns the samples, and beside them the images that are still to be made, or None."""
        if ends != self._ends:
            self._starts = np.array([0, *ends], np.int64)
            self._ends = ends.copy()
        indices = within(indexing.row_numbers(key), ends[-1])
        owners = self._starts.searchsorted(indices, "right") - 1
        local = indices - self._starts[owners]
        used = sorted(set(owners.tolist()))
        if len(used) == 1:
            return Local(self._program_of(parts[used[0]]).run(_like(key, local), count, pool))
        has_images = self._found is not None and self._found.transformed
        if count < len(used) * _MIN_ROWS_A_PART and not has_images:
            raise GiveWay("it has too few samples from each part of the ConcatDataset")
        places = [(owners == part).nonzero()[0] for part in used]
        results = [
            Local(self._program_of(parts[part]).run(_like(key, local[own]), len(own), pool))
            for part, own in zip(used, places, strict=True)
        ]
        joined: Local = _Join(places, count, pool).of(results)
        return joined


def _like(key: Any, numbers: Places) -> Any:
    """Returns other indices of the type that `key` stands for."""
    if type(key) is Ints:
        return Ints(numbers, max(key.bound, 1 << 40), key.kind)
    if type(key) is Tensors:
        return Tensors(to_torch(numbers).to(key.stack.dtype))
    if type(key) is Arrays:
        return Arrays(numbers.astype(key.stack.dtype))
    raise NoPlan("its indices are not all of one type")


class _Join:
    """Joins one value of each part, given the places of that part's samples in the batch."""

    def __init__(self, places: list[Places], count: int, pool: Pool) -> None:
        self._places = places
        self._count = count
        self._pool = pool
        #: By the `id`s of the parts' values, so that one value stays one wherever it is used.
        self._joined: dict[tuple[int, ...], Any] = {}

    def of(self, values: list[Any]) -> Any:
        if (key := tuple(map(id, values))) not in self._joined:
            self._joined[key] = self._join(values)
        return self._joined[key]

    def _join(self, values: list[Any]) -> Any:
        first = values[0]
        if not isinstance(first, Varying) and all([value is first for value in values]):
            return first
        kinds = set(map(type, values))
        if kinds == {Local} and (form := outline(first)) is not None:
            if any([outline(value) != form for value in values]):
                raise NoPlan(_PARTS_DIFFER)
            if type(first.members) is dict:
                return Local({k: self.of([v.members[k] for v in values]) for k in first.members})
            columns = zip(*[value.members for value in values], strict=True)
            return Local(type(first.members)([self.of([*column]) for column in columns]))
        if kinds in ({Tensors}, {Arrays}):
            return self._stacked(values)
        if kinds == {Pictures}:
            return self._pictures(values)
        if not kinds.isdisjoint((Tensors, Pictures, Local)):
            raise NoPlan(_PARTS_DIFFER)
        return self._objects([*map(each, values, map(len, self._places))])

    def _objects(self, lists: list[list[Any]]) -> Objects:
        items: list[Any] = [None] * self._count
        for places, own in zip(self._places, lists, strict=True):
            for place, item in zip(places.tolist(), own, strict=True):
                items[place] = item
        return Objects(items)

    def _stacked(self, values: list[Any]) -> Any:
        stacks = [value.stack for value in values]
        if len({(stack.dtype, stack.shape[1:]) for stack in stacks}) > 1:
            raise NoPlan(_PARTS_DIFFER)
        shape = self._count, *stacks[0].shape[1:]
        is_torch = type(values[0]) is Tensors
        out: Any = (self._pool.tensor if is_torch else np.empty)(shape, stacks[0].dtype)
        if out.nbytes:
            target = _as_items(out) if is_torch else out
            for places, stack in zip(self._places, stacks, strict=True):
                target[places] = _as_items(stack.contiguous()) if is_torch else stack
        return type(values[0])(out, all([value.dense for value in values]))

    def _pictures(self, values: list[Pictures]) -> Pictures:
        if any(value.earlier_views for value in values):
            raise NoPlan("a ConcatDataset of samples with several views is not batched")
        if len({value.form for value in values}) > 1:
            raise NoPlan(_PARTS_DIFFER)
        first = values[0]
        transform = self.of([value.transform for value in values])
        sources = self._objects([value.each_source() for value in values]).items
        is_small = not first.are_files and sources[0].size <= MAX_STACKED
        joined = dataclasses.replace(first, sources=sources, transform=transform, places=None)
        if is_small and type(transform) is not Objects and len({s.shape for s in sources}) == 1:
            joined.sources = np.array(sources)
            joined.places = np.arange(self._count)
        return joined


def _as_items(column: torch.Tensor) -> Any:
    """A contiguous tensor with each row as one item, which NumPy moves whatever the dtype."""
    return memory_of(column).view(f"V{column.nbytes // len(column)}")
