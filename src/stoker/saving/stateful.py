"""Datasets, samplers and iterators that have torchdata's `state_dict` and `load_state_dict`."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from stoker.saving.plain import from_plain, to_plain


def is_stateful(thing: object) -> bool:
    # On the class, so that no `__getattr__` of the user's runs.
    kind = type(thing)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def stateful_datasets(dataset: Any) -> Iterator[Any]:
    """`dataset`, or those inside torch's wrappers, that can be asked for their state."""
    if is_stateful(dataset):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from stateful_datasets(dataset.dataset)
    elif isinstance(dataset, ConcatDataset | StackDataset):
        parts = dataset.datasets
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from stateful_datasets(part)


def ask(thing: Any) -> Any:
    return to_plain(thing.state_dict())


def tell(thing: Any, state: Any) -> None:
    thing.load_state_dict(from_plain(state))


def tell_after_its_end(iterable: Any, state: Any) -> None:
    """Load a state that was taken when `iterable` had run out, so that its next pass is whole.

    Some rewind when they run out. Others would resume at their end, once, and that pass is spent
    here. One item tells the two apart.
    """
    tell(iterable, state)
    for _ in iterable:
        break
    else:
        return
    tell(iterable, state)
