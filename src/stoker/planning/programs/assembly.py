"""From the method's result to the batch that `default_collate` would make of the samples."""

import copy
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

from stoker.fetching.stacking import copy_to_tensor
from stoker.planning.programs.conversions import stacked, to_torch
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.values import (
    ATOMS,
    Arrays,
    Ints,
    Local,
    Objects,
    Ragged,
    Tensors,
    each,
)
from stoker.planning.refusals import NoPlan
from stoker.transport.pool import MIN_POOLED_BYTES

_CONTAINERS = {tuple, list, dict}
_LEAVES = ATOMS | {torch.Tensor, np.ndarray, np.memmap}
_MAX_DEPTH = 6


def _check_plain(items: list[Any]) -> None:
    """Collating any other type, at any depth, could run the user's code."""
    for _ in range(_MAX_DEPTH):
        kinds = set(map(type, items))
        if strangers := kinds - _LEAVES - _CONTAINERS:
            raise NoPlan(f"it returns a {strangers.pop().__name__}")
        if kinds.isdisjoint(_CONTAINERS):
            return
        holders = (item for item in items if type(item) in _CONTAINERS)
        items = [*chain.from_iterable([*h, *h.values()] if type(h) is dict else h for h in holders)]
    raise NoPlan("what it returns is nested too deeply")


def mapping_like(model: Any, fields: dict[Any, Any]) -> Any:
    """Returns a copy of a mutable mapping, with only these items."""
    made = copy.copy(model)
    made.clear()
    made.update(fields)
    return made


class Assembly:
    """The collated `batch`. Images are left in it as they are, and listed in `pictures`."""

    #: How much of it went straight from the dataset's memory into the batch.
    gathered_bytes = 0
    pictures: tuple[Pictures, ...] = ()
    #: The container in which torch would hand the images to `default_collate`.
    image_holder: type = list

    def __init__(self, result: Any, count: int, collate: Callable[[Any], Any]) -> None:
        self._count = count
        self._collate = collate
        self._addresses: list[int] = []
        self.batch = self._field(result, list)

    def _field(self, value: Any, holder: type) -> Any:
        """torch hands a field's samples on in a `holder`, and strings are left in it."""
        kind = type(value)
        if kind is Tensors and value.is_whole:
            if (address := value.stack.data_ptr()) in self._addresses:
                return value.stack.clone()
            self._addresses.append(address)
            return value.stack
        if kind is Tensors or kind is Arrays:
            if (waiting := value.ungathered or value.rowwise) is not None:
                self.gathered_bytes += waiting.nbytes
                return waiting.as_tensor()
            return self._of_array(value.stack) if kind is Arrays else self._own(value.stack)
        if kind is Local and type(value.members) is dict:
            fields = {key: self._field(member, list) for key, member in value.members.items()}
            return fields if value.first is None else mapping_like(value.first, fields)
        if kind is Local:
            return [*map(self._field, value.members, repeat(tuple))]
        if kind is Ints:
            return copy_to_tensor(value.array, torch.int64)
        if kind is Ragged and value.kind is not list:
            return self._field(stacked(value), holder)
        if kind is Pictures:
            self.pictures += (value,)
            self.image_holder = holder
            return value
        return self._of_objects(
            value.items if kind is Objects else each(value, self._count), holder
        )

    def _of_array(self, stack: Any) -> torch.Tensor:
        made = to_torch(stack)
        return made if stack.nbytes < MIN_POOLED_BYTES else self._own(made)

    def _of_objects(self, items: list[Any], holder: type) -> Any:
        kinds = set(map(type, items))
        if kinds == {dict} and {str}.issuperset(map(type, items[0])):
            return {key: self._of_objects([each[key] for each in items], list) for key in items[0]}
        if not kinds <= _LEAVES:
            _check_plain(items)
        return self._collate(holder(items))

    def _own(self, stack: torch.Tensor) -> torch.Tensor:
        """torch's fields never share memory, and each is the whole of its own."""
        address = stack.data_ptr()
        is_whole = stack.is_contiguous() and stack.untyped_storage().nbytes() == stack.nbytes
        if not is_whole or address in self._addresses:
            return stack.clone(memory_format=torch.contiguous_format)
        self._addresses.append(address)
        # A side of 1 may have any stride, and a convolution chooses its layout by that.
        return stack.view(-1).view(stack.shape) if 1 in stack.shape else stack
