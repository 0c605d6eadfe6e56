"""`Uncollated`: a batch's samples, for a `collate_fn` that is given images and runs as written."""

from typing import Any

from stoker.planning.programs import samples
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.values import Arrays, Ints, Local, Objects, Varying
from stoker.planning.refusals import NoPlan


class Uncollated:
    """Raises `NoPlan` unless it can give the very samples. A tensor may be the dataset's view."""

    def __init__(self, result: Any, count: int) -> None:
        self._count = count
        self._images = Objects([])
        self._containers: set[int] = set()
        self.pictures: tuple[Pictures, ...] = ()
        self._result = self._with_place_for_images(result)

    def samples(self, images: list[Any]) -> list[Any]:
        """Returns the samples, each with its image."""
        self._images.items = images
        return samples.copies(self._result, self._count)

    def _with_place_for_images(self, value: Any) -> Any:
        kind = type(value)
        if kind is Pictures:
            self.pictures += (value,)
            return self._images
        if kind is Local and value.first is None and id(value) not in self._containers:
            self._containers.add(id(value))
            members = value.members
            if type(members) is dict:
                return Local({k: self._with_place_for_images(v) for k, v in members.items()})
            return Local(type(members)(map(self._with_place_for_images, members)))
        is_numbers = kind is Arrays and value.stack.ndim == 1
        if isinstance(value, Varying) and kind not in (Ints, Objects) and not is_numbers:
            raise NoPlan("collate_fn takes the samples one by one")
        return value
