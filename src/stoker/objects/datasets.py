"""The datasets inside torch's `Subset`, `ConcatDataset` and `StackDataset`."""

import bisect
from collections.abc import Iterable
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

WRAPPERS = (Subset, ConcatDataset, StackDataset)


def children(wrapper: Any) -> Iterable[Any]:
    parts: Any = [wrapper.dataset] if isinstance(wrapper, Subset) else wrapper.datasets
    return parts.values() if isinstance(parts, dict) else iter(parts)


def types_within(dataset: Any) -> set[type]:
    """The types of `dataset` and of all inside its wrappers, found with no call for each part."""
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


def forwards_index(dataset: Any) -> bool:
    """Whether a sample of `dataset` is exactly the one that `locate` leads to."""
    return type(dataset) in (Subset, ConcatDataset)


def locate(wrapper: Any, index: Any) -> tuple[Any, Any]:
    """The dataset and the index that a `Subset` or a `ConcatDataset` would go on to."""
    if isinstance(wrapper, Subset):
        return wrapper.dataset, wrapper.indices[index]
    ends = wrapper.cumulative_sizes
    index = index + ends[-1] if index < 0 else index
    part = bisect.bisect_right(ends, index)
    return wrapper.datasets[part], index - ends[part - 1] if part else index


def stacked_sample(stack: StackDataset[Any], fields: list[Any]) -> Any:
    """From one field for each part."""
    is_keyed = isinstance(stack.datasets, dict)
    return dict(zip(stack.datasets, fields, strict=True)) if is_keyed else tuple(fields)
