"""Resizing as the installed Pillow does, or as torch resizes a tensor of bytes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from stoker.kernels import resample
from stoker.kernels.resample import BLOCK
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import Images, Packed, PerImage, StoredImages
from stoker.transport.segments import Bytes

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
        if type(rows) is not int or min(rows, columns) < BLOCK:  # The kernel reads whole blocks.
            source = np.concatenate([source, np.empty(BLOCK * (stride + 4), np.uint8)])
        order = self._vertical_first(rows, columns, height, width)
        crops = images.table(offset + top * stride + left * 4, rows, columns, order, stride)
        images.replace(self._run(source, 4, crops, images.height, images.width, height, width))
        if min(height, width) < BLOCK:
            images.crop(0, 0, height, width)

    def resize_stored(
        self, stored: StoredImages, height: int, width: int, *crop: PerImage
    ) -> Images:
        """Returns a crop of each of several RGB images, resized."""
        assert stored.channels == 3
        top, left, rows, columns = crop
        strides = 3 * stored.widths
        order = np.broadcast_to(self._vertical_first(rows, columns, height, width), rows.shape)
        starts = stored.offsets + top * strides + 3 * left
        crops = np.column_stack([starts, rows, columns, order, strides])
        largest = int(rows.max()), int(columns.max())
        images = Images.of_packed(self._run(stored.memory, 3, crops, *largest, height, width))
        if min(height, width) < BLOCK:
            images.crop(0, 0, height, width)
        return images

    def _run(
        self,
        source: Bytes,
        pixel_bytes: int,
        crops: Any,
        height: int,
        width: int,
        new_height: int,
        new_width: int,
    ) -> Packed:
        """Calls the kernel, for crops of at most `height` and `width`."""
        length = resample.table_length(max(height, width), max(new_height, new_width))
        needed = resample.scratch_bytes(height, width, new_height, new_width, pixel_bytes)
        out = np.empty((len(crops), max(new_height, BLOCK), max(new_width, BLOCK)), np.uint32)
        buffers = np.empty(length, np.int32), np.empty(needed, np.uint8), out.ravel().view(np.uint8)
        resample.resize(source, pixel_bytes, crops, self.method, new_height, new_width, *buffers)
        return out
