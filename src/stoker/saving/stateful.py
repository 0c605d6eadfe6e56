"""Datasets, samplers and iterators that have torchdata's `state_dict` and `load_state_dict`."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from stoker.diagnostics.errors import DataWarning
from stoker.saving.plain import checksum, from_plain, to_plain
from stoker.saving.wrappers import WRAPPERS, parts_of


def is_stateful(thing: object) -> bool:
    # On the class, so that no `__getattr__` of the user's runs.
    kind = type(thing)
    if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return False
    return kind.state_dict is not Module.state_dict and not _loses_its_buffer(thing)


def _is_hugging_faces(stream: object) -> bool:
    return any(str(kind.__module__).startswith("datasets.") for kind in type(stream).__mro__)


def spend_loaded_state(stream: object) -> None:
    """A Hugging Face stream would begin every later pass at the state that it was given."""
    if _is_hugging_faces(stream) and "_starting_state_dict" in vars(stream):
        vars(stream)["_starting_state_dict"] = None


def _loses_its_buffer(stream: object) -> bool:
    """Whether this is a shuffled Hugging Face stream, whose state leaves samples out."""
    if not _is_hugging_faces(stream):
        return False
    stages = [vars(stream).get("_ex_iterable")]
    while stages:
        if "BufferShuffled" in type(stage := stages.pop()).__name__:
            return True
        fields = getattr(stage, "__dict__", {})
        stages += filter(None, [fields.get("ex_iterable"), *fields.get("ex_iterables", ())])
    return False


def stateful_datasets(dataset: Any) -> Iterator[Any]:
    """`dataset`, or those inside torch's wrappers, that can be asked for their state."""
    if is_stateful(dataset):
        yield dataset
    elif isinstance(dataset, WRAPPERS):
        for part in parts_of(dataset):
            yield from stateful_datasets(part)


def has_stateful_dataset(dataset: Any) -> bool:
    return any(True for _ in stateful_datasets(dataset))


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
        spend_loaded_state(iterable)
        if checksum(ask(iterable)) != checksum(state):
            warnings.warn(
                f"{type(iterable).__name__} was saved at its end, and the empty pass that resumed "
                "it has changed its state, so later epochs may differ from an unbroken run's. "
                "Have it go back to its start when it runs out.",
                DataWarning,
                stacklevel=2,
            )
        return
    tell(iterable, state)
