"""Saving and loading datasets, samplers and iterators that have their own `state_dict`."""

import functools
import inspect

from torch.nn import Module

from stoker._types import PlainData, UserDataset, UserObject
from stoker.diagnostics.data_warnings import warn
from stoker.objects import members
from stoker.objects.datasets import WRAPPERS, children, types_within
from stoker.objects.serialization import checksum, from_plain, to_plain

# How many wrappers deep a Hugging Face stream is looked for.
_MAX_DEPTH = 3


def is_stateful(obj: object) -> bool:
    """Returns whether `obj` has `state_dict` and `load_state_dict`, and they save its progress."""
    kind = type(obj)
    if not _has_methods(kind) or _is_tensordict(kind):
        return False
    return not needs_arguments(kind) and not _loses_its_buffer(obj)


def needs_arguments(kind: type) -> bool:
    """Returns whether the class has a `state_dict` that cannot be called without arguments."""
    return _has_methods(kind) and _has_required_parameters(
        inspect.getattr_static(kind, "state_dict")
    )


def _has_methods(kind: type) -> bool:
    # On the class, so that no `__getattr__` of the user's runs.
    if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return False
    return kind.state_dict is not Module.state_dict


def _is_tensordict(kind: type) -> bool:
    """Returns whether a class has TensorDict's `state_dict`, which is data and not progress."""
    home = getattr(getattr(kind, "state_dict", None), "__module__", "")
    return str(home).partition(".")[0] == "tensordict"


@functools.lru_cache(maxsize=256)
def _has_required_parameters(method: object) -> bool:
    if not inspect.isfunction(method):
        return False
    try:
        inspect.signature(method).bind("self")
    except TypeError:
        return True
    return False


def _is_hugging_faces(stream: object) -> bool:
    return any(str(kind.__module__).startswith("datasets.") for kind in type(stream).__mro__)


def clear_loaded_state(stream: object, depth: int = _MAX_DEPTH) -> None:
    """Stops a Hugging Face stream, also in a wrapper, from beginning each pass at a state."""
    if _is_hugging_faces(stream):
        if "_starting_state_dict" in vars(stream):
            vars(stream)["_starting_state_dict"] = None
    elif depth:
        for _, member in members.attributes(stream):
            if _has_methods(type(member)):
                clear_loaded_state(member, depth - 1)


def _loses_its_buffer(stream: object) -> bool:
    """Returns whether this is a shuffled Hugging Face stream, whose state leaves samples out."""
    if not _is_hugging_faces(stream):
        return False
    stages = [vars(stream).get("_ex_iterable")]
    while stages:
        if "BufferShuffled" in type(stage := stages.pop()).__name__:
            return True
        fields = getattr(stage, "__dict__", {})
        stages += filter(None, [fields.get("ex_iterable"), *fields.get("ex_iterables", ())])
    return False


def stateful_datasets(dataset: UserDataset, *, with_tensordicts: bool = False) -> list[UserDataset]:
    """Returns `dataset` if it is stateful, or else the stateful ones inside torch's wrappers."""
    if is_stateful(dataset) or (with_tensordicts and _is_tensordict(type(dataset))):
        return [dataset]
    if not isinstance(dataset, WRAPPERS) or not any(map(_has_methods, types_within(dataset))):
        return []
    found = []
    for part in children(dataset):
        found += stateful_datasets(part, with_tensordicts=with_tensordicts)
    return found


def has_stateful_dataset(dataset: UserDataset) -> bool:
    """Returns whether `dataset`, or one inside torch's wrappers, has a state of its own."""
    return bool(stateful_datasets(dataset))


def get_state(obj: UserObject) -> PlainData:
    """Returns `obj.state_dict()` as plain data."""
    return to_plain(obj.state_dict())


def set_state(obj: UserObject, state: PlainData) -> None:
    """Calls `obj.load_state_dict()` with a copy of what `get_state` returned."""
    obj.load_state_dict(from_plain(state))


def set_exhausted_state(iterable: UserObject, state: PlainData, *, warns: bool = True) -> None:
    """Loads a state that was taken when `iterable` had run out, so that its next pass is whole.

    Some rewind when they run out. Others would resume at their end, once, and that pass is spent
    here. One item tells the two apart.
    """
    set_state(iterable, state)
    for _ in iterable:
        break
    else:
        clear_loaded_state(iterable)
        if warns and checksum(get_state(iterable)) != checksum(state):
            warn(
                "exhausted-state",
                f"{type(iterable).__name__} was saved at its end, and the empty pass that resumed "
                "it has changed its state, so later epochs may differ from an unbroken run's. "
                "Have it go back to its start when it runs out.",
            )
        return
    set_state(iterable, state)
