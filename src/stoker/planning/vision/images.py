"""Images on their way through fused stages.

Crops, flips and padding only move a window. Pixels are touched when a stage needs them, and once
more to write the batch. A field that differs between the images of a batch is an array; for one
image it is a plain number, so the same arithmetic serves both.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.kernels import gather
from stoker.planning.vision import pillow_memory
from stoker.transport.segments import Bytes, View

#: An int, or an array with one for each image.
Ints = Any
Packed = NDArray[np.uint32]

_SAME_BYTES = np.tile(np.arange(256, dtype=np.uint8), 3)
_OPAQUE = np.uint32(0xFF00_0000)


class Images:
    """`count` images of one size, with one or three channels of bytes."""

    # The frame is a rectangle of `_pixels`. The window starts at (`_y`, `_x`) in it, and runs in
    # the directions `_dy` and `_dx`. With a border, it may reach outside the frame.
    _offset: Ints
    _strides: tuple[int, int, int]
    _y: Ints
    _x: Ints
    _dy: Ints
    _dx: Ints
    _border: int | None
    _fill: tuple[int, ...]

    def __init__(
        self,
        pixels: Bytes | Callable[[int], Bytes] | Image.Image,
        offset: Ints,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> None:
        """`pixels` is flat, Pillow's, or a function that decodes as many rows as it is given."""
        self.count = len(offset) if isinstance(offset, np.ndarray) else 1
        self.channels = shape[2]
        #: What Pillow would have in the image's `info`.
        self.info: dict[Any, Any] = {}
        self._show(pixels, offset, shape, strides)

    @classmethod
    def of_array(cls, array: Bytes, indices: Ints = None) -> "Images":
        """One H×W×C array, or the chosen ones of many. No stride may be negative."""
        span = 1 + sum([(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)])
        flat = View(array.__array_interface__["data"][0], span, array).bytes()
        offset = 0 if indices is None else indices.astype(np.int64) * array.strides[0]
        return cls(flat, offset, array.shape[-3:], array.strides[-3:])

    @classmethod
    def of_pillow(cls, image: Image.Image) -> "Images":
        """The image is read in place, so it must not change while the result is in use."""
        shape = (image.height, image.width, 3 if image.mode == "RGB" else 1)
        pixel_bytes = pillow_memory.PIXEL_BYTES[image.mode]
        images = cls(image, 0, shape, (image.width * pixel_bytes, pixel_bytes, 1))
        images.info = image.info.copy()
        return images

    @property
    def is_unread(self) -> bool:
        """Whether it is still only a window on the image that `of_pillow` was given."""
        return isinstance(self._pixels, Image.Image)

    def load(self) -> None:
        """Has Pillow decode its file now, if it has yet to."""
        if isinstance(self._pixels, Image.Image):
            self._pixels.load()

    def crop(self, top: Ints, left: Ints, height: int, width: int) -> None:
        self._y = self._y + self._dy * top
        self._x = self._x + self._dx * left
        self.height, self.width = height, width

    def mirror(self, chosen: Any) -> None:
        self._x = self._x + self._dx * chosen * (self.width - 1)
        self._dx = self._dx * (1 - 2 * chosen)

    def upend(self, chosen: Any) -> None:
        self._y = self._y + self._dy * chosen * (self.height - 1)
        self._dy = self._dy * (1 - 2 * chosen)

    def pad(self, sides: tuple[int, ...], border: int, fill: tuple[int, ...]) -> None:
        """`sides` are left, top, right and bottom."""
        self._drop_border()
        # The window becomes the frame. Every border is its own mirror image, so flips can stay.
        y, x = (self._dy < 0) * (self.height - 1), (self._dx < 0) * (self.width - 1)
        rows, pixels, _ = self._strides
        self._offset = self._offset + (self._y - y) * rows + (self._x - x) * pixels
        self._y = y
        self._x = x
        self._frame = (self.height, self.width)
        self._border = border
        self._fill = fill
        left, top, right, bottom = sides
        self.crop(-top, -left, self.height + top + bottom, self.width + left + right)
        self.info = {}

    def spread_grey(self) -> None:
        """Make three channels of one, by reading it three times."""
        self.channels = 3
        self._fill = self._fill * 3
        self.info = {}

    def packed(self, *, transposed: bool = False, out: Packed | None = None) -> Packed:
        """A copy with four bytes a pixel, in which grey fills all three channels."""
        self._drop_border()
        source = self._decoded()
        rows, pixels, channels = self._strides
        first = self._offset + self._y * rows + self._x * pixels
        steps = (self._dy * rows, self._dx * pixels)
        size = (self.height, self.width)
        if transposed:
            steps = steps[::-1]
            size = size[::-1]
        out = np.empty((self.count, *size), np.uint32) if out is None else out
        gather.pack(source, self._table(first, *steps), channels, out)
        return out

    def replace(self, packed: Packed, *, transposed: bool = False) -> None:
        count, height, width = packed.shape
        offset = np.arange(count, dtype=np.int64) * (height * width * 4) if count > 1 else 0
        flat = packed.reshape(-1).view(np.uint8)
        if transposed:
            self._show(flat, offset, (width, height), (4, width * 4, 1))
        else:
            self._show(flat, offset, (height, width), (width * 4, 4, 1))

    def writer(self, table: NDArray[Any], out: NDArray[Any], *, planar: bool) -> Callable[[], None]:
        """What writes every byte's entry in `table`, 256 a channel, to the flat array `out`."""
        if len(out) != self.count * self.height * self.width * self.channels:
            raise ValueError("the output does not fit the images")
        source = self._decoded()
        windows = self._table(self._offset, self._y, self._x, self._dy, self._dx)
        border = gather.EDGE if self._border is None else self._border
        shape = self.height, self.width, self.channels
        form = np.array((*self._strides, *self._frame, border, *shape, *self._fill), np.int64)
        steps = (1, self.height * self.width) if planar else (self.channels, 1)
        scratch = np.empty(self.height, np.int64), np.empty(self.width, np.int64)
        arguments = source, windows, form, table.reshape(-1, 256), *scratch, out, *steps
        return functools.partial(gather.emit[out.itemsize], *arguments)

    def to_array(self) -> Bytes:
        """count×H×W×C."""
        out = np.empty((self.count, self.height, self.width, self.channels), np.uint8)
        self.writer(_SAME_BYTES, out.reshape(-1), planar=False)()
        return out

    def flatten(self) -> Bytes:
        """Copy what the window shows, go on from the copy, and return it."""
        flat = self.to_array().reshape(-1)
        (height, width) = (self.height, self.width)
        row = width * self.channels
        offset = np.arange(self.count, dtype=np.int64) * (height * row) if self.count > 1 else 0
        self._show(flat, offset, (height, width), (row, self.channels, 1))
        return flat

    def to_pillow(self) -> Image.Image:
        """The one image, as a new one of Pillow's."""
        image = Image.new("RGB" if self.channels == 3 else "L", (self.width, self.height), None)
        if (pixels := pillow_memory.pixels_of(image)) is None:
            image.frombytes(self.to_array().data)
        elif self.channels == 3:
            packed = self.packed(out=pixels.view(np.uint32).reshape(1, self.height, self.width))
            packed |= _OPAQUE  # `getcolors` reads the fourth byte too.
        else:
            self.writer(_SAME_BYTES, pixels, planar=True)()
        image.info = self.info
        return image

    def _show(
        self, pixels: Any, offset: Ints, size: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        self._pixels = pixels
        self._offset = offset
        self._strides = strides[0], strides[1], strides[2] if self.channels == 3 else 0
        self._frame = size[0], size[1]
        self.height, self.width = self._frame
        self._y, self._x, self._dy, self._dx = 0, 0, 1, 1
        self._border = None
        self._fill = ()

    def _drop_border(self) -> None:
        if self._border is not None:
            self.flatten()

    def _decoded(self) -> Bytes:
        if isinstance(image := self._pixels, Image.Image):
            pixels = pillow_memory.pixels_of(image)
            self._pixels = self._copy_window(image) if pixels is None else pixels
        elif not isinstance(self._pixels, np.ndarray):
            last = self._frame[0] - 1
            if self._border is None:
                last = max(self._y, self._y + self._dy * (self.height - 1))
            self._pixels = self._pixels(self._offset // self._strides[0] + last + 1)
        return cast(Bytes, self._pixels)

    def _copy_window(self, image: Image.Image) -> Bytes:
        """Copies no more of Pillow's image than the window can show, and makes that the frame."""
        _, pixel_bytes, channel_stride = self._strides
        mode = "L" if pixel_bytes == 1 else "RGBX"
        top, left = divmod(self._offset // pixel_bytes, image.width)
        if self._border is None:
            y = min(self._y, self._y + self._dy * (self.height - 1))
            x = min(self._x, self._x + self._dx * (self.width - 1))
            self._y -= y
            self._x -= x
            self._frame = self.height, self.width
            top += y
            left += x
        height, width = self._frame
        pixels = np.empty(height * width * pixel_bytes, np.uint8)
        target = Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)
        # This copies whole rows, in a fifth of the time of `tobytes`. `Image.paste` would not
        # write to a buffer.
        target.im.paste(image.im, (-left, -top, image.width - left, image.height - top))
        self._offset = 0
        self._strides = width * pixel_bytes, pixel_bytes, channel_stride
        return pixels

    def _table(self, *columns: Ints) -> NDArray[np.int64]:
        if self.count == 1 and type(columns[0]) is int:
            return np.array((columns,), np.int64)
        table = np.empty((self.count, len(columns)), np.int64)
        for place, column in enumerate(columns):
            table[:, place] = column
        return table
