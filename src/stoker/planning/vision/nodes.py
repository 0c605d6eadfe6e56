"""A torchvision dataset with its compiled transform, and the wrappers around such."""

import bisect
import copy
from operator import is_
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from stoker.planning.caching.cache import Cache
from stoker.planning.patches import combined
from stoker.planning.recognisers import check_methods, methods_of
from stoker.planning.shared_memory import Keep
from stoker.planning.source import GiveWay, NoPlan
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.random_sources import OneAtATime
from stoker.planning.vision.runner import Finish, Runner
from stoker.planning.vision.sources import KINDS, ImageSource
from stoker.planning.wrappers import check_indices, select
from stoker.sampling.orders import Block

# With more nodes than this, it is quicker to check those that a sample reaches than all of them.
_MAX_NODES_CHECKED = 16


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
    def __init__(
        self, source: ImageSource, pipeline: Pipeline, cache: Cache | None, number: int
    ) -> None:
        self.source = source
        dataset = source.dataset
        super().__init__(
            dataset, "transform", "target_transform", "loader", "data", source.kind.labels
        )
        self.pipeline = pipeline
        self.target_transform = dataset.target_transform
        self.runner = Runner(pipeline, cache, files=source.kind.pixels is None, number=number)

    def locate_all(self, indices: Block) -> tuple["Leaf", Block]:
        return self, indices

    def snapshot(self, twins: dict[int, Any], keep: Keep) -> Any:
        return self.source.snapshot(keep)

    def sample(self, index: Any, rng: OneAtATime, finish: Finish, checked: bool) -> Any:
        """`dataset[index]`, where `finish` turns the last step's value into the sample's image.

        If `checked`, a dataset that has changed since it was planned is read by its own code.
        """
        if checked and not (self.is_unchanged() and self.pipeline.watch.is_unchanged()):
            return self.dataset[index]
        if self.runner.reader is None:
            pixels = self.source.pixels()[index]
            label = self.source.label(index)
            if pixels.ndim != 3:
                raise TypeError(f"index {index!r} does not pick one image of {self.source.name}")
            image = self.runner.from_pixels(pixels, rng, finish)
        else:
            path, label = self.dataset.samples[index]
            image = self.runner.from_file(path, rng, finish)
        return image, self.source.target(label)


class Chosen(_Node):
    """A `Subset`."""

    def __init__(self, dataset: Subset[Any], inner: "Node") -> None:
        check_indices(dataset)
        super().__init__(dataset, "dataset", "indices")
        self.inner = inner

    def sample(self, index: Any, rng: OneAtATime, finish: Finish, checked: bool) -> Any:
        if checked and not self.is_unchanged():
            return self.dataset[index]
        return self.inner.sample(self.dataset.indices[index], rng, finish, checked)

    def locate_all(self, indices: Block) -> tuple[Leaf, Block]:
        return self.inner.locate_all(select(self.dataset.indices, indices))

    def snapshot(self, twins: dict[int, Any], keep: Keep) -> Any:
        twin = copy.copy(self.dataset)
        twin.dataset = twins[id(self.inner)]
        twin.indices = keep(twin.indices)
        return twin


class Joined(_Node):
    """A `ConcatDataset`."""

    def __init__(self, dataset: ConcatDataset[Any], parts: list["Node"]) -> None:
        super().__init__(dataset, "datasets")
        self._parts = parts
        self._held = list(dataset.datasets)

    def is_unchanged(self) -> bool:
        held = self.dataset.datasets
        parts = self._held
        return super().is_unchanged() and len(held) == len(parts) and all(map(is_, held, parts))

    def sample(self, index: Any, rng: OneAtATime, finish: Finish, checked: bool) -> Any:
        ends = self.dataset.cumulative_sizes
        if not -ends[-1] <= index < ends[-1] or (checked and not _Node.is_unchanged(self)):
            return self.dataset[index]
        place = index + ends[-1] if index < 0 else index
        part = bisect.bisect_right(ends, place)
        if checked and (
            part >= len(self._held) or self.dataset.datasets[part] is not self._held[part]
        ):
            return self.dataset[index]
        place = place - ends[part - 1] if part else place
        return self._parts[part].sample(place, rng, finish, checked)

    def locate_all(self, indices: Block) -> tuple[Leaf, Block]:
        raise GiveWay

    def snapshot(self, twins: dict[int, Any], keep: Keep) -> Any:
        twin = copy.copy(self.dataset)
        twin.datasets = [twins[id(part)] for part in self._parts]
        twin.cumulative_sizes = list(twin.cumulative_sizes)
        return twin


Node = Leaf | Chosen | Joined


class Tree:
    """A dataset's nodes. One dataset or transform that is used in many places is compiled once."""

    def __init__(self, dataset: Any, cache: Cache | None, *, collated: bool) -> None:
        self._cache = cache
        self._collated = collated
        #: By their datasets, inner ones first.
        self._nodes: dict[int, Node] = {}
        self._pipelines: dict[tuple[int, int], Pipeline] = {}
        self.root = self._node(dataset)
        self.leaves = [node for node in self._nodes.values() if isinstance(node, Leaf)]
        kinds = dict.fromkeys(type(node.dataset) for node in self._nodes.values())
        codes = [methods_of(kind for kind in kinds if kind not in KINDS)]
        codes += [code for leaf in self.leaves for code in (leaf.source.code, leaf.runner.code)]
        #: The library code that it bypasses.
        self.code = combined(*dict.fromkeys(codes))
        is_large = ConcatDataset in kinds and len(self._nodes) > _MAX_NODES_CHECKED
        watches = [pipeline.watch for pipeline in self._pipelines.values()]
        self._watched: list[Any] = [] if is_large else [*self._nodes.values(), *watches]
        #: Whether each sample needs a check too. The user's code can change anything between two.
        self.checks_samples = is_large or any(
            leaf.pipeline.calls_user_code or leaf.target_transform is not None
            for leaf in self.leaves
        )

    def is_unchanged(self) -> bool:
        """The check before each batch."""
        return self.code.is_unchanged() and all([each.is_unchanged() for each in self._watched])

    def snapshot(self, keep: Keep) -> Any:
        twins: dict[int, Any] = {}
        for node in self._nodes.values():
            twins[id(node)] = node.snapshot(twins, keep)
        return twins[id(self.root)]

    def _node(self, dataset: Any) -> Node:
        if id(dataset) not in self._nodes:
            self._nodes[id(dataset)] = self._recognise(dataset)
        return self._nodes[id(dataset)]

    def _recognise(self, dataset: Any) -> Node:
        kind = type(dataset)
        if kind in KINDS:
            source = ImageSource(dataset)
            if (key := (id(dataset.transform), source.kind.channels)) not in self._pipelines:
                self._pipelines[key] = Pipeline(dataset.transform, key[1], collated=self._collated)
            number = list(self._pipelines).index(key)
            return Leaf(source, self._pipelines[key], self._cache, number)
        if kind not in (Subset, ConcatDataset):
            raise NoPlan(f"{kind.__name__} is not a known dataset of images")
        check_methods(dataset)
        if kind is Subset:
            return Chosen(dataset, self._node(dataset.dataset))
        return Joined(dataset, [self._node(part) for part in dataset.datasets])
