"""Stages that change colours."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from stoker.kernels.colour import HUE
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import Images, PerImage
from stoker.planning.vision.operations import colour
from stoker.planning.vision.random_sources import RandomSource
from stoker.planning.vision.stages.base import Input, Params, Stage
from stoker.planning.vision.stages.options import chance, is_v2, real_numbers


class Grayscale(Stage):
    computes = True

    def __init__(self, transform: Any, given: Input) -> None:
        self._channels = transform.num_output_channels
        if self._channels not in (1, 3):
            raise NoPlan(f"num_output_channels={self._channels!r} is not fused")
        self.keeps_size = self._channels == given.channels

    def apply(self, images: Images) -> None:
        _to_grey(images, self._channels)


def _to_grey(images: Images, channels: int | None = None) -> None:
    colour.to_grey(images)
    images.channels = channels or images.channels
    if images.channels == 3:
        images.info = {}


class ColorJitter(Stage):
    random = True
    computes = True
    keeps_size = True

    def __init__(self, transform: Any, given: Input) -> None:
        colour.check_blending()
        self._ranges = {
            step: real_numbers(limits, name, 2)
            for step, name in enumerate(("brightness", "contrast", "saturation", "hue"))
            if (limits := getattr(transform, name)) is not None
        }
        self.repays_copies = len(self._ranges) > 1
        if not all(abs(turn) <= 0.5 for turn in self._ranges.get(HUE, ())):
            raise NoPlan("its hue is out of range")
        steps = self._ranges.keys() - ({HUE} if given.channels == 1 else set())
        # By the three draws of `torch.randperm(4)`: the steps in order.
        self._orders = []
        for swaps in np.ndindex(4, 3, 2):
            order = [*range(4)]
            for place, ahead in enumerate(swaps):
                order[place], order[place + ahead] = order[place + ahead], order[place]
            self._orders.append([step for step in order if step in steps])

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        order = rng.below(4) * 6 + rng.below(3) * 2 + rng.below(2)
        ranges = self._ranges
        return order, *[rng.uniform(*ranges[step]) if step in ranges else 0.0 for step in range(4)]

    def apply(self, images: Images, order: PerImage, *factors: PerImage) -> None:
        if type(order) is int:
            for step in self._orders[order]:
                colour.enhance(images, step, factors[step])
            return
        table = images.table(*factors, dtype=np.float64)
        for steps in np.array(self._orders, np.int64)[order].T:
            colour.enhance(images, steps, table[np.arange(images.count), steps])

    def probe_sizes(self) -> list[tuple[int, int]]:
        return [(48, 48), (40, 41), (33, 35), (1, 1)]


class _ByChance(Stage):
    """An operation that is applied with the probability `p`."""

    random = True
    computes = True
    keeps_size = True
    repays_copies = True
    operation: ClassVar[Callable[..., None]]
    #: The name of the option that the operation takes, if it takes one.
    option: ClassVar[str | None] = None
    probe_count = 4

    def __init__(self, transform: Any, given: Input) -> None:
        self._chance = chance(transform.p)
        if not is_v2(transform) and type(self) is not RandomGrayscale:
            self._chance = float(transform.p)  # These compare in double precision.
        name = self.option
        self._amounts = real_numbers(getattr(transform, name), name, 1) if name else ()

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        return (rng.uniform(0, 1) < self._chance,)

    def apply(self, images: Images, chosen: PerImage) -> None:
        images.apply_where(chosen, lambda part: type(self).operation(part, *self._amounts))


class RandomGrayscale(_ByChance):
    operation = _to_grey


class RandomInvert(_ByChance):
    operation = colour.invert


class RandomAutocontrast(_ByChance):
    operation = colour.autocontrast


class RandomEqualize(_ByChance):
    operation = colour.equalize


class RandomSolarize(_ByChance):
    operation = colour.solarize
    option = "threshold"


class RandomPosterize(_ByChance):
    operation = colour.posterize
    option = "bits"

    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        if type(transform.bits) is not int or not 1 <= transform.bits <= 8:
            raise NoPlan(f"bits={transform.bits!r} is not fused")


class RandomAdjustSharpness(_ByChance):
    operation = colour.sharpen
    option = "sharpness_factor"

    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        colour.check_blending()
