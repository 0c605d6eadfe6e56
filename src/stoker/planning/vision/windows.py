"""Stages that only move the window: crops, flips and padding."""

from typing import Any

import numpy as np

from stoker.kernels.gather import CONSTANT
from stoker.planning.source import NoPlan
from stoker.planning.vision.dice import Dice
from stoker.planning.vision.images import Images
from stoker.planning.vision.stage import (
    Form,
    Refused,
    Stage,
    fill_for,
    fill_of,
    is_v2,
    real_numbers,
    whole_numbers,
)

_BORDERS = ("constant", "edge", "reflect", "symmetric")


class RandomHorizontalFlip(Stage):
    random = True
    accepts = Form.TENSOR

    def __init__(self, transform: Any) -> None:
        # torch compares in single precision.
        self._chance = float(np.float32(real_numbers(transform.p, "p", 1)[0]))

    def apply(self, images: Images, dice: Dice) -> None:
        images.mirror(dice.uniform(0, 1) < self._chance)


class RandomVerticalFlip(RandomHorizontalFlip):
    def apply(self, images: Images, dice: Dice) -> None:
        images.upend(dice.uniform(0, 1) < self._chance)


class _Padding:
    def __init__(self, transform: Any) -> None:
        if transform.padding_mode not in _BORDERS:
            raise NoPlan(f"padding_mode={transform.padding_mode!r} is not fused")
        self._border = _BORDERS.index(transform.padding_mode)
        self._fill = fill_of(transform) if self._border == CONSTANT else (0,)
        # Tensors refuse wide reflections, and take their fill in their own range.
        self.accepts = Form.BYTE_TENSOR if self._fill == (0,) and not self._border else Form.PILLOW

    def add(self, images: Images, *sides: int) -> None:
        images.pad(sides, self._border, fill_for(images, self._fill))


def _sides(padding: Any) -> tuple[int, ...]:
    """Left, top, right and bottom."""
    values = whole_numbers(padding, "padding", 1, 2, 4, least=0)
    return values * (4 // len(values))


def _around(height: int, width: int) -> list[tuple[int, int]]:
    """Sizes that are larger, equal and smaller, in each direction."""
    steps = [(5, 8), (0, 0), (0, 3), (3, 0), (-3, 2), (4, -2)]
    return [(max(height + down, 1), max(width + across, 1)) for down, across in steps] + [(2, 1)]


class Pad(Stage):
    def __init__(self, transform: Any) -> None:
        self._padding = _Padding(transform)
        self._sides = _sides(transform.padding)
        self.accepts = self._padding.accepts

    def apply(self, images: Images, dice: Dice) -> None:
        self._padding.add(images, *self._sides)


class CenterCrop(Stage):
    accepts = Form.BYTE_TENSOR

    def __init__(self, transform: Any) -> None:
        self._height, self._width = whole_numbers(transform.size, "size", 2)

    def apply(self, images: Images, dice: Dice) -> None:
        rows, columns = max(self._height - images.height, 0), max(self._width - images.width, 0)
        if rows or columns:
            sides = columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2
            images.pad(sides, CONSTANT, (0,) * images.channels)
        top, left = (
            round((images.height - self._height) / 2),
            round((images.width - self._width) / 2),
        )
        images.crop(top, left, self._height, self._width)

    def probe_sizes(self) -> list[tuple[int, int]]:
        return _around(self._height, self._width)


class RandomCrop(Stage):
    random = True

    def __init__(self, transform: Any) -> None:
        self._height, self._width = whole_numbers(transform.size, "size", 2)
        self._v2 = is_v2(transform)
        self._grows = bool(transform.pad_if_needed)
        self._padding = _Padding(transform)
        self._sides = None if transform.padding is None else _sides(transform.padding)
        if self._v2 and self._sides:
            left, right, top, bottom = self._sides
            self._sides = left, top, right, bottom
        self.accepts = self._padding.accepts if self._sides or self._grows else Form.TENSOR

    def apply(self, images: Images, dice: Dice) -> None:
        left, top, right, bottom = self._sides or (0, 0, 0, 0)
        rows = max(self._height - images.height - top - bottom, 0)
        columns = max(self._width - images.width - left - right, 0)
        if (rows or columns) and not self._grows:
            raise Refused
        # v2 pads once, and v1 up to three times, which a reflection shows.
        pads = [(left + columns, top + rows, right + columns, bottom + rows)]
        if not self._v2:
            pads = [(left, top, right, bottom), (columns, 0, columns, 0), (0, rows, 0, rows)]
        for sides in pads:
            if any(sides):
                self._padding.add(images, *sides)
        if self._sides and not self._v2:
            images.info = {}  # Even padding by nothing makes a new image.
        spare = images.height - self._height, images.width - self._width
        draws = any(spare) and not self._v2
        top, left = (dice.below(room + 1) if room or draws else 0 for room in spare)
        images.crop(top, left, self._height, self._width)

    def probe_sizes(self) -> list[tuple[int, int]]:
        left, top, right, bottom = self._sides or (0, 0, 0, 0)
        return _around(self._height - top - bottom, self._width - left - right)
