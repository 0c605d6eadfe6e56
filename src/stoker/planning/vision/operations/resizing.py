"""Resizing as the installed Pillow does, or as torch resizes a tensor of bytes."""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image

from stoker.kernels import resample
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import Images, PerImage

#: From the height, width, new height and new width: whether the vertical pass comes first.
PassOrder = Callable[[PerImage, PerImage, int, int], PerImage]


def _horizontal_first(*sizes: PerImage) -> bool:
    return False


# Pillow rounds between its two passes, so their order shows, and its releases differ in it.
_PASS_ORDERS: list[PassOrder] = [
    lambda h, w, new_h, new_w: (h > new_h) & (h - new_h > 2 * (w - new_w)),
    lambda h, w, new_h, new_w: (h > new_h) & (h > 100 * w),
    _horizontal_first,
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
    """Returns the rule that the installed Pillow follows, if it is a known one."""
    noise = np.random.default_rng(0).integers(256, size=(410, 20, 3), dtype=np.uint8)

    def follows(rule: PassOrder, h: int, w: int, new_h: int, new_w: int) -> bool:
        image = Image.fromarray(noise[:h, :w])
        method = Image.Resampling.BICUBIC
        halfway = image.resize((w, new_h) if rule(h, w, new_h, new_w) else (new_w, h), method)
        return halfway.resize((new_w, new_h), method) == image.resize((new_w, new_h), method)

    return next((rule for rule in _PASS_ORDERS if all(follows(rule, *p) for p in _PROBES)), None)


class Resizer:
    """Resizes with one of `resample`'s methods. Raises `NoPlan` if it cannot match Pillow."""

    def __init__(self, method: int) -> None:
        self.method = method
        order = _horizontal_first if method == resample.TORCH_BILINEAR else pass_order()
        if order is None:
            raise NoPlan("the installed Pillow resizes in an unknown order")
        self._vertical_first = order

    def resize(self, images: Images, height: int, width: int, *crop: PerImage) -> None:
        """Resizes the images, or a crop of each: its top, left, height and width."""
        top, left, rows, columns = crop or (0, 0, images.height, images.width)
        if type(rows) is int:
            if crop:
                images.crop(top, left, rows, columns)
                top = left = 0
            if (rows, columns) == (height, width):
                return
        source, offset, stride = images.rows()
        if type(rows) is not int or rows < 8 or columns < 8:  # The kernel reads blocks of 8×8.
            source = np.concatenate([source, np.empty(8 * (stride + 4), np.uint8)])
        order = self._vertical_first(rows, columns, height, width)
        crops = images.table(offset + top * stride + left * 4, rows, columns, order)
        sides = max(images.height, images.width), max(height, width)
        table = np.empty(resample.table_length(*sides), np.int32)
        needed = resample.scratch_bytes(images.height, images.width, height, width)
        out = np.empty((images.count, max(height, 8), max(width, 8)), np.uint32)
        buffers = table, np.empty(needed, np.uint8), out.ravel().view(np.uint8)
        resample.resize(source, stride, crops, self.method, height, width, *buffers)
        images.replace(out)
        if height < 8 or width < 8:
            images.crop(0, 0, height, width)
