"""The datasets inside torch's `Subset`, `ConcatDataset` and `StackDataset`."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

WRAPPERS = (Subset, ConcatDataset, StackDataset)


def parts_of(wrapper: Any) -> Iterable[Any]:
    parts: Any = [wrapper.dataset] if isinstance(wrapper, Subset) else wrapper.datasets
    return parts.values() if isinstance(parts, dict) else iter(parts)


def stacked_sample(stack: StackDataset[Any], fields: list[Any]) -> Any:
    """From one field for each part."""
    is_keyed = isinstance(stack.datasets, dict)
    return dict(zip(stack.datasets, fields, strict=True)) if is_keyed else tuple(fields)
