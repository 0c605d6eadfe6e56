"""Stages that change colours."""

from typing import Any

import numpy as np

from stoker.kernels import colour
from stoker.planning.source import NoPlan
from stoker.planning.vision import rounding
from stoker.planning.vision.dice import Dice
from stoker.planning.vision.images import Images
from stoker.planning.vision.stage import Stage, real_numbers


class Grayscale(Stage):
    computes = True

    def __init__(self, transform: Any) -> None:
        self._channels = transform.num_output_channels
        if self._channels not in (1, 3):
            raise NoPlan(f"num_output_channels={self._channels!r} is not fused")

    def apply(self, images: Images, dice: Dice) -> None:
        if images.channels == 3:
            pixels = images.packed()
            colour.to_grey(pixels.reshape(images.count, -1))
            images.channels = 1
            images.replace(pixels)
        if self._channels == 3:
            images.spread_grey()


class ColorJitter(Stage):
    random = True
    computes = True

    def __init__(self, transform: Any) -> None:
        self._ranges = {
            step: real_numbers(limits, name, 2)
            for step, name in enumerate(("brightness", "contrast", "saturation", "hue"))
            if (limits := getattr(transform, name)) is not None
        }
        self.repays_copies = len(self._ranges) > 1
        if not all(abs(turn) <= 0.5 for turn in self._ranges.get(colour.HUE, ())):
            raise NoPlan("its hue is out of range")
        if rounding.of_pillow() is None:
            raise NoPlan("the installed Pillow blends with an unknown rounding")
        self._is_fused = int(rounding.of_pillow() == "fused")
        # By the three draws of `torch.randperm(4)`: the steps in order, with -1 for one left out.
        self._orders = np.empty((4, 4, 3, 2), np.int64)
        for swaps in np.ndindex(4, 3, 2):
            order = [step if step in self._ranges else -1 for step in range(4)]
            for place, ahead in enumerate(swaps):
                order[place], order[place + ahead] = order[place + ahead], order[place]
            self._orders[(slice(None), *swaps)] = order

    def apply(self, images: Images, dice: Dice) -> None:
        orders = self._orders[:, dice.below(4), dice.below(3), dice.below(2)].reshape(4, -1)
        factors = np.zeros((4, images.count))
        for step, limits in self._ranges.items():
            factors[step] = dice.uniform(*limits)
        turns_hue = colour.HUE in self._ranges and images.channels == 3
        if not turns_hue and self._ranges.keys() <= {colour.HUE}:
            return
        pixels = images.packed()
        rows = pixels.reshape(images.count, -1)
        chosen = factors[orders, np.arange(images.count)]
        for steps, amounts in zip(orders.copy(), chosen.copy(), strict=True):
            colour.enhance(rows, steps, amounts, self._is_fused)
            if turns_hue:
                colour.turn_hue(rows, steps, amounts)
        images.replace(pixels)
        if turns_hue or self._ranges.keys() & {colour.BRIGHTNESS, colour.CONTRAST}:
            images.info = {}

    def probe_sizes(self) -> list[tuple[int, int]]:
        return [(48, 48), (40, 41), (33, 35), (1, 1)]
