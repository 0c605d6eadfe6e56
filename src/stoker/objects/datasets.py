"""Looking through torch's `Subset`, `ConcatDataset` and `StackDataset`.

`children` and `locate` accept subclasses, which is enough to find what has to be saved. To bypass a
wrapper's own code, first check its exact type with `forwards_index`.
"""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from stoker._types import Index, Sample, UserDataset

WRAPPERS = (Subset, ConcatDataset, StackDataset)


def children(wrapper: UserDataset) -> Iterable[UserDataset]:
    """Returns the datasets that one of torch's wrappers holds directly."""
    parts: Any = [wrapper.dataset] if isinstance(wrapper, Subset) else wrapper.datasets
    return parts.values() if isinstance(parts, dict) else iter(parts)


def types_within(dataset: UserDataset) -> set[type]:
    """Returns the types of `dataset` and of all inside its wrappers, with no call for each part."""
    kinds: set[type] = set()
    level = [dataset]
    while level:
        found = set(map(type, level))
        kinds |= found
        subsets = {kind for kind in found if issubclass(kind, Subset)}
        others = {kind for kind in found if issubclass(kind, WRAPPERS)} - subsets
        if not (subsets or others):
            break
        inner = [each.dataset for each in level if type(each) in subsets]
        level = inner + [part for each in level if type(each) in others for part in children(each)]
    return kinds


def forwards_index(dataset: UserDataset) -> bool:
    """Returns whether a sample of `dataset` is exactly the one that `locate` leads to."""
    return type(dataset) in (Subset, ConcatDataset)


def locate(wrapper: UserDataset, index: Index) -> tuple[UserDataset, Index]:
    """Returns the dataset and the index that a `Subset` or a `ConcatDataset` would go on to."""
    if isinstance(wrapper, Subset):
        return wrapper.dataset, wrapper.indices[index]
    ends = wrapper.cumulative_sizes
    index = index + ends[-1] if index < 0 else index
    part = bisect.bisect_right(ends, index)
    return wrapper.datasets[part], index - ends[part - 1] if part else index


def locate_innermost(dataset: UserDataset, index: Index) -> tuple[UserDataset, Index]:
    """Follows an index through any nesting of `Subset` and `ConcatDataset`."""
    while forwards_index(dataset):
        dataset, index = locate(dataset, index)
    return dataset, index


def innermost(dataset: UserDataset) -> Iterator[UserDataset]:
    """Yields the datasets inside any nesting of `Subset` and `ConcatDataset`."""
    if type(dataset) is Subset or (forwards_index(dataset) and type(dataset.datasets) is list):
        for child in children(dataset):
            yield from innermost(child)
    else:
        yield dataset


def stacked_sample(stack: StackDataset[Any], fields: list[Sample]) -> Sample:
    """Returns a `StackDataset`'s sample, given one field from each of its parts."""
    is_keyed = isinstance(stack.datasets, dict)
    return dict(zip(stack.datasets, fields, strict=True)) if is_keyed else tuple(fields)
