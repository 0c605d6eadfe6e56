"""Stages that resize."""

import math
from typing import Any

from stoker.kernels import resample
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import Images, PerImage, StoredImages
from stoker.planning.vision.operations.resizing import Resizer
from stoker.planning.vision.random_sources import OneAtATime, RandomSource
from stoker.planning.vision.stages.base import Batching, Form, Input, Params, Refused, Stage
from stoker.planning.vision.stages.options import (
    interpolation_of,
    is_v2,
    log_ratio_of,
    real_numbers,
    whole_numbers,
)


class _Resizing(Stage):
    """What the two resizing stages share."""

    computes = True

    def __init__(self, transform: Any, given: Input) -> None:
        method = interpolation_of(transform)
        # Bicubic weights can fall halfway, where torch's rounding depends on its compiler.
        is_native = is_v2(transform) and transform.antialias is True and method == resample.BILINEAR
        if is_native and given.form is Form.BYTE_TENSOR:
            method = resample.TORCH_BILINEAR
            self.accepts = Form.BYTE_TENSOR
        self._resizer = Resizer(method)
        self.repays_copies = method != resample.NEAREST


class Resize(_Resizing):
    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        size = transform.size
        longest = transform.max_size
        self._size = () if size is None else whole_numbers(size, "size", 1, 2)
        self._longest = 0 if longest is None else whole_numbers(longest, "max_size", 1)[0]

    def apply(self, images: Images) -> None:
        if not all(size := self._size_for(images.height, images.width)):
            raise Refused
        self._resizer.resize(images, *size)

    def loads(self, height: int, width: int) -> bool:
        size = self._size_for(height, width)
        return all(size) and size != (height, width)

    def _size_for(self, height: int, width: int) -> tuple[int, ...]:
        size = self._size
        if len(size) < 2:
            short, long = sorted((height, width))
            if size:
                short, long = size[0], int(size[0] * long / short)
            if self._longest and (long > self._longest or not size):
                short = int(self._longest * short / long)
                long = self._longest
            size = (long, short) if width <= height else (short, long)
        return size

    def probe_sizes(self) -> list[tuple[int, int]]:
        side = (*self._size, self._longest)[0]
        return [(side + 31, side + 3), (side + 5, side + 40), (side, side), (7, 5), (3, 8)]


class RandomResizedCrop(_Resizing):
    random = True
    crops = True
    batching = Batching.DRAWS_IN_TURN

    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        self.size = whole_numbers(transform.size, "size", 2)
        self._scale = real_numbers(transform.scale, "scale", 2)
        self._ratio = real_numbers(transform.ratio, "ratio", 2)
        if not 0 < self._ratio[0] < 2 or self._ratio[1] <= 0.5:
            raise NoPlan(f"ratio={transform.ratio!r} can give an empty crop")
        self._logs = log_ratio_of(transform)

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        assert isinstance(rng, OneAtATime)
        for _ in range(10):
            area = height * width * rng.uniform(*self._scale)
            aspect = rng.log_uniform(*self._logs)
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                return rng.below(height - rows + 1), rng.below(width - columns + 1), rows, columns
        rows, columns = height, width
        if width / height < min(self._ratio):
            rows = round(width / min(self._ratio))
        elif width / height > max(self._ratio):
            columns = round(height * max(self._ratio))
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    def apply(self, images: Images, *crop: PerImage) -> None:
        images.load()
        self._resizer.resize(images, *self.size, *crop)

    def apply_to_stored(self, stored: StoredImages, *crop: PerImage) -> Images:
        """Does what `apply` does, to RGB images whose sizes may differ."""
        return self._resizer.resize_stored(stored, *self.size, *crop)

    def loads(self, height: int, width: int) -> bool:
        return True

    def probe_sizes(self) -> list[tuple[int, int]]:
        side = self.size[0]
        return [(side + 90, side + 70), (31, 40), (side + 40, 3), (2, side + 40)]
