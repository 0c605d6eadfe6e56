"""Evaluating a whole dataset as torch's fetcher reads it, also through torch's wrappers."""

import types
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from stoker.planning.attributes import MISSING
from stoker.planning.programs import extensions, indexing
from stoker.planning.programs.concatenation import Concatenation
from stoker.planning.programs.evaluator import Evaluator
from stoker.planning.programs.pictures import Pictures, last_picture
from stoker.planning.programs.reads import batch_method, special_method
from stoker.planning.programs.values import Arrays, Ints, Local, Tensors, Varying
from stoker.planning.refusals import NoPlan


class DatasetEvaluator(Evaluator):
    """Evaluates one batch. `concatenation` gives the operation for each `ConcatDataset`."""

    def __init__(self, concatenation: Callable[[Any], Concatenation], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._concatenation = concatenation

    @property
    def has_graph(self) -> bool:
        """Whether all that it did is in the graph that it was given."""
        return self._graph is not None

    def fetch(self, dataset: Any, index: Any) -> Any:
        """Returns the samples that torch's fetcher would, which prefers `__getitems__`."""
        if extensions.is_table(dataset):
            self._use_extension()
            return extensions.rows_of(dataset, indexing.positions(index), together=True)
        getitems = self._reader.read(batch_method, dataset, "__getitems__")
        if getitems is MISSING:
            return self.sample(dataset, index)
        if _is_torchs(getitems, Subset):
            return self.fetch(*self._inside_subset(dataset, index))
        if not _is_torchs(getitems, StackDataset):
            raise NoPlan(f"{type(dataset).__name__} has __getitems__, which is not compiled")
        members = self._run(_members_of, self._attribute(dataset, "datasets")).members
        if type(members) is dict:
            return Local({key: self._fetch_member(each, index) for key, each in members.items()})
        return Local(tuple(self._fetch_member(each, index) for each in members))

    def sample(self, dataset: Any, index: Any) -> Any:
        """Returns `dataset[index]`."""
        return self._subscript(dataset, index)

    def last_picture(self) -> Pictures | None:
        """Returns the images that are still to be made, if there are any."""
        return self._run(last_picture, Local(self.pictures)) if self.pictures else None

    def _inline(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if function.__name__ != "__getitem__" or keywords or len(arguments) != 2:
            return super()._inline(function, arguments, keywords)
        dataset, index = arguments
        if not isinstance(index, Varying) or type(index) is Local:
            return super()._inline(function, arguments, keywords)
        if type(index) is not Ints:
            index = self._run(indexing.as_index, index)
        if _is_torchs(function, Subset) and type(index) in (Ints, Arrays, Tensors):
            return self.sample(*self._inside_subset(dataset, index))
        if _is_torchs(function, ConcatDataset):
            return self._of_parts(dataset, index)
        return super()._inline(function, [dataset, index], keywords)

    def _fetch_member(self, member: Any, index: Any) -> Any:
        """torch reads a `StackDataset`'s batch member by member, which orders the draws."""
        earlier = len(self.pictures)
        samples = self.fetch(member, index)
        if earlier and len(self.pictures) > earlier:
            raise NoPlan("a StackDataset is batched if only one of its members has images")
        return samples

    def _inside_subset(self, subset: Any, index: Any) -> tuple[Any, Any]:
        chosen = self._subscript(self._attribute(subset, "indices"), index)
        return self._attribute(subset, "dataset"), self._run(indexing.as_index, chosen)

    def _of_parts(self, dataset: Any, index: Any) -> Any:
        self._check_unconditional()
        if not _is_torchs(self._reader.read(special_method, dataset, "__len__"), ConcatDataset):
            raise NoPlan("a ConcatDataset with another __len__ is not compiled")
        parts = self._attribute(dataset, "datasets")
        ends = self._attribute(dataset, "cumulative_sizes")
        if type(parts) is not list or type(ends) is not list:
            raise NoPlan("ConcatDataset.datasets or its sizes are not a list")
        concatenation = self._concatenation(dataset)
        self.found.add(concatenation.tried(parts, index))
        result, images = self._run(concatenation, parts, ends, index, self._pool).members
        if type(images) is Pictures:
            self.pictures.append(images)
        return result


def _is_torchs(function: Any, kind: type) -> bool:
    """Returns whether a function is the one that torch wrote as a method of this class."""
    if (
        type(function) is not types.FunctionType
        or function.__globals__.get("__name__") != kind.__module__
    ):
        return False
    return function.__qualname__.startswith(f"{kind.__name__}.")


def _members_of(count: int, members: Any) -> Local:
    if type(members) not in (tuple, dict):
        raise NoPlan("StackDataset.datasets is not a tuple or a dict")
    return Local(type(members)(members))
