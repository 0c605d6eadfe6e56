"""Finding and replacing the tensors in a batch of any shape."""

import contextlib
import copy
from collections import UserString
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence

import torch

from stoker._types import UserObject
from stoker.objects import members

Move = Callable[[UserObject], UserObject]

_LEAVES = (str, bytes, bytearray, memoryview, range, UserString)
_UNFINISHED = object()


def moved_to(batch: UserObject, device: torch.device) -> UserObject:
    """Returns `batch` on `device`. Containers keep their types, and are not changed."""

    def by_its_method(value: UserObject) -> UserObject:
        result = (clone := _clone(value)).to(device)
        return clone if result is None else result

    return moved(batch, device, lambda tensor: tensor.to(device), by_its_method)


def moved(batch: UserObject, device: torch.device, move: Move, move_object: Move) -> UserObject:
    """Returns `batch` with `move` applied to tensors, and `move_object` to objects with a `to`."""
    return _Mover(device, move, move_object).visit(batch)


class _Mover:
    """One walk over a batch, which rebuilds each object once."""

    def __init__(self, device: torch.device, move: Move, move_object: Move) -> None:
        self._device = device
        self._move = move
        self._move_object = move_object
        #: The rebuilt objects by the `id` of their originals.
        self._done: dict[int, UserObject] = {}
        #: Kept alive, so that no `id` is used twice.
        self._originals: list[UserObject] = []

    def visit(self, value: UserObject) -> UserObject:
        if type(value) in members.ATOMS:
            return value
        if id(value) not in self._done:
            self._originals.append(value)
            self._done[id(value)] = _UNFINISHED
            self._done[id(value)] = self._rebuild(value)
        if (rebuilt := self._done[id(value)]) is _UNFINISHED:
            kind = type(value).__name__
            raise ValueError(f"a {kind} that contains itself cannot go to {self._device}")
        return rebuilt

    def _rebuild(self, value: UserObject) -> UserObject:
        if isinstance(value, torch.Tensor):
            return self._move(value)
        # A PackedSequence's method, for one, knows what has to stay on the CPU.
        if _has_own_method(value):
            return self._move_object(value)
        if not _holds_movables(value):
            return value
        if isinstance(value, MutableMapping | MutableSequence):
            clone = _clone(value)
            for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
                clone[key] = self.visit(member)
            return clone
        if isinstance(value, Mapping):
            return _like(value, {key: self.visit(member) for key, member in value.items()})
        if isinstance(value, Sequence):
            return _like(value, list(map(self.visit, value)))
        clone = copy.copy(value)
        for name, member in members.attributes(value):
            object.__setattr__(clone, name, self.visit(member))
        return clone


def _has_own_method(value: UserObject) -> bool:
    return callable(getattr(type(value), "to", None))


def _holds_movables(batch: UserObject) -> bool:
    """Returns whether `batch` holds a tensor, or an object whose `to` may move hidden ones."""
    seen = {}
    stack = [batch]
    while stack:
        if (
            type(value := stack.pop()) in members.ATOMS
            or isinstance(value, _LEAVES)
            or id(value) in seen
        ):
            continue
        seen[id(value)] = value
        if _has_own_method(value):
            return True
        stack += (member for _, member in members.attributes(value))
        if isinstance(value, Mapping | Sequence):
            stack += value.values() if isinstance(value, Mapping) else value
    return False


def _clone(value: UserObject) -> UserObject:
    """Returns a copy that shares no dict or list with `value`, which may be the dataset's own."""
    clone = copy.copy(value)
    for name, member in members.attributes(clone):
        if type(member) in (dict, list):
            object.__setattr__(clone, name, member.copy())
    return clone


def _like(original: UserObject, contents: UserObject) -> UserObject:
    """Returns `contents` in the original's type if possible, as torch's pinning does."""
    kind = type(original)
    with contextlib.suppress(TypeError):
        is_pythons = isinstance(original, tuple) and not hasattr(kind, "n_fields")
        return tuple.__new__(kind, contents) if is_pythons else kind(contents)
    return contents
