"""Finding and replacing the tensors in a batch of any shape."""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch

from stoker.saving import members

_LEAVES = members.ATOMS | {bytearray, memoryview}


def moved(batch: Any, device: torch.device, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`batch` with its tensors moved. Containers keep their types, and are not changed."""
    done: dict[int, Any] = {}
    # The originals, so that no `id` is used twice.
    held = []

    def visit(value: Any) -> Any:
        if type(value) in _LEAVES:
            return value
        if id(value) not in done:
            held.append(value)
            done[id(value)] = _UNFINISHED
            done[id(value)] = rebuild(value)
        if done[id(value)] is _UNFINISHED:
            raise ValueError(f"a {type(value).__name__} that contains itself cannot go to {device}")
        return done[id(value)]

    def rebuild(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return move(value)
        # A PackedSequence's method, for one, knows what has to stay on the CPU.
        if callable(getattr(type(value), "to", None)):
            return copy.copy(value).to(device)
        return _rebuilt(value, visit)

    try:
        return visit(batch)
    finally:
        # These two functions are a cycle, which must not keep the batch's memory in use.
        done.clear()
        held.clear()


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    seen, stack = set(), [batch]
    while stack:
        if type(value := stack.pop()) in _LEAVES or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield value
            continue
        stack += (member for _, member in members.attributes(value))
        if members.is_container(value):
            stack += (member for _, member in members.items(value))


_UNFINISHED = object()


def _rebuilt(value: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(value, MutableMapping | MutableSequence):
        clone = copy.copy(value)
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            clone[key] = visit(member)
        return clone
    if isinstance(value, Mapping):
        return type(value)({key: visit(member) for key, member in value.items()})  # type: ignore[call-arg]
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        parts = list(map(visit, value))
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)  # type: ignore[call-arg]
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    if isinstance(value, type) or not (is_record or any(True for _ in tensors_in(value))):
        return value
    clone = copy.copy(value)
    for name, member in members.attributes(value):
        object.__setattr__(clone, name, visit(member))
    return clone
