"""Stages that only move the window: crops, flips and padding."""

import operator
from typing import Any

from stoker.kernels.gather import CONSTANT
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import Images, PerImage
from stoker.planning.vision.random_sources import RandomSource
from stoker.planning.vision.stages.base import Form, Input, Params, Refused, Stage
from stoker.planning.vision.stages.options import chance, fill_of, is_v2, whole_numbers

_BORDERS = ("constant", "edge", "reflect", "symmetric")


class RandomHorizontalFlip(Stage):
    random = True
    keeps_size = True
    accepts = Form.TENSOR
    probe_count = 4

    def __init__(self, transform: Any, given: Input) -> None:
        self._chance = chance(transform.p)

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        return (rng.uniform(0, 1) < self._chance,)

    def apply(self, images: Images, chosen: PerImage) -> None:
        images.flip_horizontally(chosen)


class RandomVerticalFlip(RandomHorizontalFlip):
    def apply(self, images: Images, chosen: PerImage) -> None:
        images.flip_vertically(chosen)


class _Padding:
    """A transform's `padding_mode` and `fill`."""

    def __init__(self, transform: Any, channels: int) -> None:
        if transform.padding_mode not in _BORDERS:
            raise NoPlan(f"padding_mode={transform.padding_mode!r} is not fused")
        self._border = _BORDERS.index(transform.padding_mode)
        self._fill = fill_of(transform, channels) if self._border == CONSTANT else 0
        # Tensors refuse wide reflections, and take their fill in their own range.
        self.accepts = Form.PILLOW if self._fill or self._border else Form.BYTE_TENSOR

    def add(self, images: Images, sides: tuple[int, ...]) -> None:
        images.pad(sides, self._border, self._fill)
        images.info = {}


def _sides(padding: Any) -> tuple[int, ...]:
    """Returns left, top, right and bottom."""
    values = whole_numbers(padding, "padding", 1, 2, 4, least=0)
    return values * (4 // len(values))


def _around(height: int, width: int) -> list[tuple[int, int]]:
    """Returns sizes that are larger, equal and smaller, in each direction."""
    steps = [(5, 8), (0, 0), (0, 3), (3, 0), (-3, 2), (4, -2)]
    return [(max(height + down, 1), max(width + across, 1)) for down, across in steps] + [(2, 1)]


class Pad(Stage):
    def __init__(self, transform: Any, given: Input) -> None:
        self._padding = _Padding(transform, given.channels)
        self._sides = _sides(transform.padding)
        self.accepts = self._padding.accepts

    def apply(self, images: Images) -> None:
        self._padding.add(images, self._sides)


class CenterCrop(Stage):
    crops = True
    accepts = Form.BYTE_TENSOR

    def __init__(self, transform: Any, given: Input) -> None:
        self._height, self._width = whole_numbers(transform.size, "size", 2)

    def apply(self, images: Images) -> None:
        rows = max(self._height - images.height, 0)
        columns = max(self._width - images.width, 0)
        if rows or columns:
            images.pad((columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2), CONSTANT)
            images.info = {}
        top = round((images.height - self._height) / 2)
        left = round((images.width - self._width) / 2)
        images.crop(top, left, self._height, self._width)

    def probe_sizes(self) -> list[tuple[int, int]]:
        return _around(self._height, self._width)


class RandomCrop(Stage):
    crops = True
    random = True

    def __init__(self, transform: Any, given: Input) -> None:
        self._height, self._width = whole_numbers(transform.size, "size", 2)
        self._v2 = is_v2(transform)
        self._grows = bool(transform.pad_if_needed)
        self._padding = _Padding(transform, given.channels)
        self._pads = transform.padding is not None
        self._sides = _sides(transform.padding) if self._pads else (0, 0, 0, 0)
        left, top, right, bottom = self._sides
        if self._v2:
            self._sides = left, top, right, bottom = left, right, top, bottom
        #: The height and width of an image that is padded to exactly the crop's.
        self._least = self._height - top - bottom, self._width - left - right
        self.accepts = self._padding.accepts if self._pads or self._grows else Form.TENSOR

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        rows = height - self._least[0]
        columns = width - self._least[1]
        if (rows < 0 or columns < 0) and not self._grows:
            raise Refused
        # What an image lacks is added on both sides. v1 draws for both directions or for neither.
        draws_both = not self._v2 and (rows or columns)
        top = rng.below(abs(rows) + 1) if rows or draws_both else 0
        return top, rng.below(abs(columns) + 1) if columns or draws_both else 0

    def apply(self, images: Images, top: PerImage, left: PerImage) -> None:
        rows = max(self._least[0] - images.height, 0)
        columns = max(self._least[1] - images.width, 0)
        # v2 pads once, and v1 up to three times, which a reflection shows.
        pads = [self._sides]
        if self._v2 and (rows or columns):
            pads = [tuple(map(operator.add, self._sides, (columns, rows) * 2))]
        elif rows or columns:
            pads += [(columns, 0, columns, 0), (0, rows, 0, rows)]
        for sides in pads:
            if any(sides):
                self._padding.add(images, sides)
        if self._pads and not self._v2:
            images.info = {}  # Even padding by nothing makes a new image.
        images.crop(top, left, self._height, self._width)

    def probe_sizes(self) -> list[tuple[int, int]]:
        return _around(*self._least)
