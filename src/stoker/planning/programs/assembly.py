"""From the method's result to the batch that `default_collate` would make of the samples."""

from collections.abc import Callable
from typing import Any

import torch

from stoker.planning.programs.conversions import stacked, to_torch
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.values import ATOMS, Arrays, Ints, Local, Tensors, each
from stoker.planning.source import NoPlan
from stoker.transport.pool import SMALL

_COLLATED = ATOMS | {tuple, list, dict, torch.Tensor}


class Assembly:
    """Images are left in `batch` as they are, and listed in `pictures`."""

    def __init__(self, result: Any, count: int, collate: Callable[[Any], Any]) -> None:
        self._count, self._collate = count, collate
        self._addresses: set[int] = set()
        self.pictures: list[Pictures] = []
        self.batch = self._field(result, list)

    def fill(self, images: Any) -> Any:
        """The batch, with `images` in their place."""

        def filled(field: Any) -> Any:
            if type(field) is dict:
                return {key: filled(member) for key, member in field.items()}
            if type(field) is list:
                return list(map(filled, field))
            return images if type(field) is Pictures else field

        return filled(self.batch)

    def _field(self, value: Any, holder: type) -> Any:
        """torch hands a field's samples on in a `holder`, and strings are left in it."""
        kind = type(value := stacked(value))
        if kind is Local and type(value.members) is dict:
            return {key: self._field(member, list) for key, member in value.members.items()}
        if kind is Local:
            return [self._field(member, tuple) for member in value.members]
        if kind is Pictures:
            self.pictures.append(value)
            return value
        if kind in (Ints, Arrays):
            made = to_torch(value.array if kind is Ints else value.stack)
            return made if made.nbytes < SMALL else self._own(made)
        if kind is Tensors:
            return self._own(value.stack)
        items = each(value, self._count)
        if strangers := set(map(type, items)) - _COLLATED:
            raise NoPlan(f"it returns a {strangers.pop().__name__}")
        return self._collate(holder(items))

    def _own(self, stack: torch.Tensor) -> torch.Tensor:
        """torch's fields never share memory, and each is the whole of its own."""
        is_whole = stack.is_contiguous() and stack.untyped_storage().nbytes() == stack.nbytes
        if not is_whole or stack.data_ptr() in self._addresses:
            return stack.clone(memory_format=torch.contiguous_format)
        self._addresses.add(stack.data_ptr())
        return stack
