"""Stages that resample: resizing and rotation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.kernels import resample, rotate
from stoker.planning.source import NoPlan
from stoker.planning.vision import rounding
from stoker.planning.vision.dice import Dice, OneAtATime
from stoker.planning.vision.images import Images
from stoker.planning.vision.stage import (
    Refused,
    Stage,
    fill_for,
    fill_of,
    interpolation_of,
    is_v2,
    real_numbers,
    whole_numbers,
)

#: From the height, width, new height and new width: whether the vertical pass comes first.
PassOrder = Callable[[int, int, int, int], bool]

_METHODS = ("nearest", "bilinear", "bicubic")

# Pillow rounds between its two passes, so their order shows, and its releases differ in it.
_PASS_ORDERS: list[PassOrder] = [
    lambda h, w, new_h, new_w: h > new_h and h - new_h > 2 * (w - new_w),
    lambda h, w, new_h, new_w: h > new_h and h > 100 * w,
    lambda h, w, new_h, new_w: False,
]
# Both sides of each edge of each rule.
_PROBES = [
    *[
        (h, w, 12, 12)
        for h, w in ((20, 16), (21, 16), (19, 16), (13, 9), (11, 5), (5, 11), (9, 20))
    ],
    *[(401, 4, 30, 3), (400, 4, 30, 3), (401, 4, 410, 3), (401, 4, 400, 2), (400, 4, 399, 2)],
]


@functools.cache
def pass_order() -> PassOrder | None:
    """The rule that the installed Pillow follows, if it is a known one."""
    noise = np.random.default_rng(0).integers(256, size=(410, 20, 3), dtype=np.uint8)

    def follows(rule: PassOrder, h: int, w: int, new_h: int, new_w: int) -> bool:
        image = Image.fromarray(noise[:h, :w])
        method = Image.Resampling.BICUBIC
        halfway = image.resize((w, new_h) if rule(h, w, new_h, new_w) else (new_w, h), method)
        return halfway.resize((new_w, new_h), method) == image.resize((new_w, new_h), method)

    return next((rule for rule in _PASS_ORDERS if all(follows(rule, *p) for p in _PROBES)), None)


class Resizer:
    """Resizes as the installed Pillow does, with one of `resample`'s methods."""

    def __init__(self, method: int) -> None:
        self.method = method
        if (vertical_first := pass_order()) is None:
            raise NoPlan("the installed Pillow resizes in an unknown order")
        self._vertical_first = vertical_first

    def resize(self, images: Images, height: int, width: int) -> None:
        if (height, width) == (images.height, images.width):
            return
        passes = [(False, height), (True, width)]
        if not self._vertical_first(images.height, images.width, height, width):
            passes.reverse()
        for across, size in passes:
            if size != (images.width if across else images.height):
                source = images.packed(transposed=across).view(np.uint8)
                count, old_size, length = source.shape
                out = np.empty((count, size, length), np.uint8)
                taps = _taps(old_size, size, self.method)
                resample.convolve(source, taps, np.empty(length, np.int32), out)
                images.replace(out.view(np.uint32), transposed=across)


@functools.lru_cache(maxsize=1024)
def _taps(size: int, new_size: int, method: int) -> np.typing.NDArray[np.int32]:
    taps = np.empty((new_size, 2 + resample.most_taps(size, new_size, method)), np.int32)
    resample.weigh(size, method, taps)
    return taps


class Resize(Stage):
    computes = True

    def __init__(self, transform: Any) -> None:
        self._resizer = Resizer(interpolation_of(transform, *_METHODS))
        self.repays_copies = self._resizer.method != resample.NEAREST
        size = transform.size
        longest = transform.max_size
        self._size = () if size is None else whole_numbers(size, "size", 1, 2)
        self._longest = 0 if longest is None else whole_numbers(longest, "max_size", 1)[0]

    def apply(self, images: Images, dice: Dice) -> None:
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


class RandomResizedCrop(Stage):
    random = True
    computes = True
    regular = False

    def __init__(self, transform: Any) -> None:
        self._resizer = Resizer(interpolation_of(transform, *_METHODS))
        self.repays_copies = self._resizer.method != resample.NEAREST
        self._height, self._width = whole_numbers(transform.size, "size", 2)
        self._scale = real_numbers(transform.scale, "scale", 2)
        self._ratio = real_numbers(transform.ratio, "ratio", 2)
        if not 0 < self._ratio[0] < 2 or self._ratio[1] <= 0.5:
            raise NoPlan(f"ratio={transform.ratio!r} can give an empty crop")
        logs = (
            vars(transform)["_log_ratio"] if is_v2(transform) else torch.tensor(self._ratio).log()
        )
        self._logs = logs.tolist()

    def apply(self, images: Images, dice: Dice) -> None:
        assert isinstance(dice, OneAtATime)
        images.crop(*self._choose(images.height, images.width, dice))
        images.load()
        self._resizer.resize(images, self._height, self._width)

    def loads(self, height: int, width: int) -> bool:
        return True

    def probe_sizes(self) -> list[tuple[int, int]]:
        side = self._height
        return [(side + 90, side + 70), (31, 40), (side + 40, 3), (2, side + 40)]

    def _choose(self, height: int, width: int, dice: OneAtATime) -> tuple[int, int, int, int]:
        for _ in range(10):
            area = height * width * dice.uniform(*self._scale)
            aspect = dice.log_uniform(*self._logs)
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                return dice.below(height - rows + 1), dice.below(width - columns + 1), rows, columns
        rows, columns = height, width
        if width / height < min(self._ratio):
            rows = round(width / min(self._ratio))
        elif width / height > max(self._ratio):
            columns = round(height * max(self._ratio))
        return (height - rows) // 2, (width - columns) // 2, rows, columns


class RandomRotation(Stage):
    random = True
    computes = True

    def __init__(self, transform: Any) -> None:
        self._bilinear = interpolation_of(transform, "nearest", "bilinear")
        if self._bilinear and rounding.of_pillow() != "separate":
            raise NoPlan("the installed Pillow fuses multiplication and addition, which shows here")
        self._degrees = real_numbers(transform.degrees, "degrees", 2)
        self._fill = fill_of(transform)
        self._expand = bool(transform.expand)
        centre = transform.center
        self._centre: Any = None if centre is None else real_numbers(centre, "center", 2)
        if self._centre and not all(n == int(n) and abs(n) < 4096 for n in self._centre):
            raise NoPlan(f"center={centre!r} is not fused")
        self.regular = not self._expand

    def apply(self, images: Images, dice: Dice) -> None:
        angles = np.ravel(dice.uniform(*self._degrees)).tolist()
        fill = fill_for(images, self._fill)
        if max(images.height, images.width) > rotate.LARGEST_SIDE:
            images.replace(self._with_pillow(images, angles, fill))
            return
        placed = [self._place(angle, images.height, images.width) for angle in angles]
        out = np.empty((images.count, *placed[0][1]), np.uint32)
        pixel = int.from_bytes(bytes((fill * 3)[:3]), "little")
        matrices = np.array([matrix for matrix, _ in placed], np.float64)
        (rotate.bilinear if self._bilinear else rotate.nearest)(
            images.packed(), matrices, pixel, out
        )
        images.replace(out)

    def _place(self, degrees: float, height: int, width: int) -> tuple[Any, tuple[int, int]]:
        """The matrix and the new size, rounded at the steps at which Pillow rounds them."""
        degrees %= 360.0
        cos = round(math.cos(math.radians(degrees)), 15)
        sin = round(math.sin(math.radians(degrees)), 15)
        x, y = self._centre or (width / 2, height / 2)
        c = cos * -x + -sin * -y + x
        f = sin * -x + cos * -y + y
        if self._expand:
            corners = [(x, y) for x in (0, width) for y in (0, height)]
            xs = [cos * x + -sin * y + c for x, y in corners]
            ys = [sin * x + cos * y + f for x, y in corners]
            new_height, new_width = (math.ceil(max(v)) - math.floor(min(v)) for v in (ys, xs))
            if degrees in (90, 270) and not self._centre:
                new_height = width
                new_width = height
            x, y = (width - new_width) / 2, (height - new_height) / 2
            c = cos * x + -sin * y + c
            f = sin * x + cos * y + f
            height, width = new_height, new_width
        return (cos, -sin, c, sin, cos, f), (height, width)

    def _with_pillow(self, images: Images, angles: list[float], fill: tuple[int, ...]) -> Any:
        method = Image.Resampling.BILINEAR if self._bilinear else Image.Resampling.NEAREST
        turned = [
            Image.frombytes("RGBX", (images.width, images.height), pixels.tobytes()).rotate(
                angle, method, self._expand, self._centre, fillcolor=(fill * 3)[:3]
            )
            for pixels, angle in zip(images.packed(), angles, strict=True)
        ]
        return np.stack([np.asarray(image) for image in turned]).view(np.uint32)[..., 0]
