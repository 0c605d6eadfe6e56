"""A torchvision dataset with its compiled transform, and the wrappers around such."""

import bisect
import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from stoker.planning.cache import Cache
from stoker.planning.recognisers import check_methods
from stoker.planning.source import GiveWay, NoPlan
from stoker.planning.vision.dice import OneAtATime
from stoker.planning.vision.files import FileReader, Undecodable
from stoker.planning.vision.images import Images
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.sources import KINDS, ImageSource
from stoker.planning.wrappers import bound_indices, check_indices, select
from stoker.sampling.orders import Block


class _Node:
    """Remembers what the dataset's attributes were, to notice one that is replaced."""

    def __init__(self, dataset: Any, *watched: str) -> None:
        self.dataset = dataset
        self._kind = type(dataset)
        self._fields = vars(dataset)
        self._watched = [(name, self._fields.get(name)) for name in (*watched, "__getitems__")]

    def is_unchanged(self) -> bool:
        fields = self._fields
        same = all([fields.get(name) is value for name, value in self._watched])
        return same and type(self.dataset) is self._kind


class Leaf(_Node):
    def __init__(self, dataset: Any, cache: Cache | None, *, collated: bool) -> None:
        self.source = source = ImageSource(dataset)
        super().__init__(
            dataset, "transform", "target_transform", "loader", "data", source.kind.labels
        )
        self.pipeline = Pipeline(dataset.transform, source.kind.channels, collated=collated)
        self.target_transform = dataset.target_transform
        self.reader = None if source.kind.pixels else FileReader(self.pipeline, cache)
        self._steps = self.pipeline.steps if self.reader is None else self.reader.rest

    def is_unchanged(self) -> bool:
        return super().is_unchanged() and self.pipeline.watch.is_unchanged()

    def leaves(self) -> Iterator["Leaf"]:
        yield self

    def locate(self, index: Any) -> tuple["Leaf", Any]:
        return self, index

    def locate_all(self, indices: Block) -> tuple["Leaf", Block]:
        return self, indices

    def snapshot(self) -> Any:
        return self.source.snapshot()

    def sample(self, index: Any, dice: OneAtATime, finish: Any) -> tuple[Any, Any]:
        """`dataset[index]`, where `finish` turns the last step's value into the sample's image."""
        if self.reader is None:
            pixels, label = self.source.pixels()[index], self.source.label(index)
            if pixels.ndim != 3:
                raise TypeError(f"index {index!r} does not pick one image of {self.source.name}")
            image = finish(self._transform(Images.of_array(pixels), dice))
        else:
            path, label = self.dataset.samples[index]
            image = self._load(path, dice, finish)
        return image, label if self.target_transform is None else self.target_transform(label)

    def _transform(self, value: Any, dice: OneAtATime) -> Any:
        for step in self._steps:
            value = step(value, dice)
        return value

    def _load(self, path: Any, dice: OneAtATime, finish: Any) -> Any:
        assert self.reader is not None
        state = dice.generator.get_state()
        try:
            try:
                return finish(self._transform(self.reader.read(path, dice), dice))
            except Undecodable as failure:
                dice.generator.set_state(state)  # torch fails before it draws.
                raise failure.args[0] from None
        except Exception as error:
            error.add_note(f"The sample's file is {path}.")
            raise


class Chosen(_Node):
    """A `Subset`."""

    def __init__(self, dataset: Subset[Any], inner: "Node") -> None:
        check_indices(dataset)
        super().__init__(dataset, "dataset", "indices")
        self.inner = inner

    def is_unchanged(self) -> bool:
        return super().is_unchanged() and self.inner.is_unchanged()

    def leaves(self) -> Iterator[Leaf]:
        return self.inner.leaves()

    def locate(self, index: Any) -> tuple[Leaf, Any]:
        return self.inner.locate(self.dataset.indices[index])

    def locate_all(self, indices: Block) -> tuple[Leaf, Block]:
        return self.inner.locate_all(select(self.dataset.indices, indices))

    def snapshot(self) -> Any:
        twin = copy.copy(self.dataset)
        twin.dataset, twin.indices = self.inner.snapshot(), bound_indices(twin.indices)
        return twin


class Joined(_Node):
    """A `ConcatDataset`."""

    def __init__(self, dataset: ConcatDataset[Any], parts: list["Node"]) -> None:
        super().__init__(dataset, "datasets")
        self._parts = parts

    def is_unchanged(self) -> bool:
        held = self.dataset.datasets
        if not super().is_unchanged() or len(held) != len(self._parts):
            return False
        return all(
            p.dataset is d and p.is_unchanged() for p, d in zip(self._parts, held, strict=True)
        )

    def leaves(self) -> Iterator[Leaf]:
        for part in self._parts:
            yield from part.leaves()

    def locate(self, index: Any) -> tuple[Leaf, Any]:
        ends = self.dataset.cumulative_sizes
        if not -ends[-1] <= index < ends[-1]:
            self.dataset[index]  # Raises, without reaching a part.
        index = index + ends[-1] if index < 0 else index
        part = bisect.bisect_right(ends, index)
        return self._parts[part].locate(index - ends[part - 1] if part else index)

    def locate_all(self, indices: Block) -> tuple[Leaf, Block]:
        raise GiveWay

    def snapshot(self) -> Any:
        twin = copy.copy(self.dataset)
        twin.datasets = [part.snapshot() for part in self._parts]
        twin.cumulative_sizes = list(twin.cumulative_sizes)
        return twin


Node = Leaf | Chosen | Joined


def recognise(dataset: Any, cache: Cache | None, *, collated: bool) -> Node:
    kind = type(dataset)
    if kind in KINDS:
        return Leaf(dataset, cache, collated=collated)
    if kind not in (Subset, ConcatDataset):
        raise NoPlan(f"{kind.__name__} is not a known dataset of images")
    check_methods(dataset)
    if kind is Subset:
        return Chosen(dataset, recognise(dataset.dataset, cache, collated=collated))
    return Joined(dataset, [recognise(part, cache, collated=collated) for part in dataset.datasets])
