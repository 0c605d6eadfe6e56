"""`Images`, one image or a batch of them on its way through fused stages.

Crops, flips and padding only move a window. Pixels are touched when a stage needs them, and once
more to write the batch. A field that differs between the images of a batch is an array; for one
image it is a plain number, so the same arithmetic serves both.
"""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.kernels import gather, output
from stoker.planning.vision import deferred, pillow_memory
from stoker.transport.segments import Bytes, View

#: A number, or an array with one for each image.
PerImage = Any
#: count×H×W pixels of four bytes. Grey fills all three channels, and the last byte means nothing.
Packed = NDArray[np.uint32]

_NO_TERMS = np.empty((0, 4), np.float32)
_NO_FLOATS = np.empty(0, np.uint32)


def packed_pixel(values: Sequence[float]) -> int:
    """Returns one or three whole numbers up to 255 as the four bytes of a pixel."""
    return int.from_bytes(bytes(map(int, ([*values] * 3)[:3])), "little")


class Box(NamedTuple):
    """A rectangle of an image."""

    top: int
    left: int
    height: int
    width: int


class Region(NamedTuple):
    """Flat pixels, and where a box lies in them."""

    pixels: Bytes
    offset: int
    row_stride: int


#: Decodes at least a box of a file, at four bytes a pixel. A whole one may go to the given memory.
Decode = Callable[[Box, Bytes | None], Region]


class Erasure(NamedTuple):
    """A rectangle of one image that is overwritten once the image is a tensor."""

    image: int
    rows: slice
    columns: slice
    values: NDArray[np.float32]


class StoredImages(NamedTuple):
    """Several images in one piece of memory, with a byte a channel. Their sizes may differ."""

    memory: Bytes
    channels: int
    offsets: NDArray[np.int64]
    heights: NDArray[np.int64]
    widths: NDArray[np.int64]

    def part(self, places: slice) -> "StoredImages":
        """Returns some of them."""
        return self._replace(
            offsets=self.offsets[places], heights=self.heights[places], widths=self.widths[places]
        )


class Images:
    """`count` images of one size, with one or three channels of bytes."""

    # The frame is a rectangle of `_pixels`. The window starts at (`_y`, `_x`) in it, and runs in
    # the directions `_dy` and `_dx`. With a border, it may reach outside the frame.
    _pixels: Any
    _offset: PerImage
    _strides: tuple[int, ...]
    _frame: tuple[int, ...]
    _y: PerImage
    _x: PerImage
    _dy: PerImage
    _dx: PerImage
    _border: int | None
    _fill: int
    #: The pixels, while the window shows exactly a copy that belongs to these images.
    _own: Packed | None
    #: What `of_pillow` began with.
    _original: Any = None
    #: Whether the pixels can wait to be read: they cannot change, and reading them cannot fail.
    can_wait = False

    def __init__(
        self,
        pixels: Bytes | Decode | Image.Image,
        offset: PerImage,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> None:
        """`pixels` are flat, Pillow's, or yet to be decoded."""
        self.count = 1 if type(offset) is int else len(offset)
        self.channels = shape[2]
        #: What Pillow would have in the image's `info`.
        self.info: dict[Any, Any] = {}
        self.erasures: list[Erasure] = []
        self._show(pixels, offset, shape, strides if shape[2] == 3 else (*strides[:2], 0))

    @classmethod
    def of_array(cls, array: Bytes, indices: PerImage = None) -> "Images":
        """Takes one H×W×C array, or the chosen ones of many. No stride may be negative."""
        span = 1 + sum(map(operator.mul, array.shape, array.strides)) - sum(array.strides)
        flat = array.ravel("K") if span == array.size else None
        if flat is None or flat.base is None or not flat.flags.writeable:
            flat = View(array.__array_interface__["data"][0], span, array).bytes()
        offset = 0 if indices is None else indices.astype(np.int64) * array.strides[0]
        return cls(flat, offset, array.shape[-3:], array.strides[-3:])

    @classmethod
    def of_packed(cls, packed: Packed) -> "Images":
        """Takes over RGB pixels that nothing else uses."""
        count, height, width = packed.shape
        offsets = np.arange(count) * packed.strides[0]
        images = cls(packed.ravel().view(np.uint8), offsets, (height, width, 3), (width * 4, 4, 1))
        images._own = packed
        return images

    @classmethod
    def of_pillow(cls, image: Image.Image) -> "Images":
        """Reads an L or RGB image in place, so it must not change while the result is in use."""
        images: Images
        if (source := deferred.source_of(image)) is not None:
            images = source.view()
        else:
            width, height = image.size
            pixel_bytes, channels = (4, 3) if image.mode == "RGB" else (1, 1)
            images = cls(image, 0, (height, width, channels), (width * pixel_bytes, pixel_bytes, 1))
        images._original = images._pixels
        images.info = getattr(image, "_copy_info", image.info.copy)()  # Pillow 13 copies lists too.
        return images

    def view(self) -> "Images":
        """Returns another window on the same pixels, which it copies before it changes them."""
        images = object.__new__(Images)
        images.__dict__ = self.__dict__ | {"_own": None, "erasures": []}
        return images

    @property
    def is_unread(self) -> bool:
        """Whether it is still only a window on the image that `of_pillow` was given."""
        return self._pixels is self._original

    def load(self) -> None:
        """Has Pillow decode its file now, if it has yet to."""
        if isinstance(self._pixels, Image.Image):
            self._pixels.load()

    def crop(self, top: PerImage, left: PerImage, height: int, width: int) -> None:
        self._y = self._y + self._dy * top
        self._x = self._x + self._dx * left
        self.height = height
        self.width = width
        self._own = None

    def flip_horizontally(self, chosen: PerImage) -> None:
        if chosen is not False:
            self._x = self._x + self._dx * chosen * (self.width - 1)
            self._dx = self._dx * (1 - 2 * chosen)
            self._own = None

    def flip_vertically(self, chosen: PerImage) -> None:
        if chosen is not False:
            self._y = self._y + self._dy * chosen * (self.height - 1)
            self._dy = self._dy * (1 - 2 * chosen)
            self._own = None

    def pad(self, sides: tuple[int, ...], border: int, fill: int = 0) -> None:
        """`sides` are left, top, right and bottom, and `fill` is a packed pixel."""
        if self._border is not None:
            self.writable()
        # The window becomes the frame. Every border is its own mirror image, so flips can stay.
        y = (self._dy < 0) * (self.height - 1)
        x = (self._dx < 0) * (self.width - 1)
        row_stride, pixel_stride, _ = self._strides
        self._offset = self._offset + (self._y - y) * row_stride + (self._x - x) * pixel_stride
        self._y = y
        self._x = x
        self._frame = (self.height, self.width)
        self._border = border
        self._fill = fill
        left, top, right, bottom = sides
        self.crop(-top, -left, self.height + top + bottom, self.width + left + right)

    def packed(self) -> Packed:
        """Returns what the window shows, only to be read."""
        if self._own is not None:
            return self._own
        if self._is_whole_and_packed():
            return self._decoded().view(np.uint32).reshape(1, self.height, self.width)
        return self.pack_into(np.empty((self.count, self.height, self.width), np.uint32))

    def writable(self) -> Packed:
        """Returns what the window shows, to be changed in place."""
        if (own := self._own) is None:
            own = self.pack_into(np.empty((self.count, self.height, self.width), np.uint32))
            self.replace(own)
        return own

    def rows(self) -> tuple[Bytes, PerImage, int]:
        """Returns flat, packed pixels to be read, the offset of each window, and the row stride."""
        if self._own is None and not self._is_packed(self._decoded()):
            self.writable()
        row_stride = self._strides[0]
        return self._decoded(), self._offset + self._y * row_stride + self._x * 4, row_stride

    def pack_into(self, out: Packed) -> Packed:
        """Copies what the window shows to `out`, and returns that."""
        gather.pack(*self._windows(), out, _NO_TERMS, _NO_FLOATS)
        return out

    def normaliser(self, terms: NDArray[np.float32], out: NDArray[np.uint32]) -> Callable[[], None]:
        """Returns one call of a kernel that writes planes of floats. See `output.normalise_one`."""
        if self._own is not None or self._is_whole_and_packed():
            return functools.partial(output.normalise, self.packed(), terms, out)
        scratch = np.empty((1, self.height, self.width), np.uint32)
        return functools.partial(gather.pack, *self._windows(), scratch, terms, out)

    def replace(self, packed: Packed) -> None:
        """Goes on with these pixels, which nothing else may use."""
        count, height, width = packed.shape
        offset = np.arange(count, dtype=np.int64) * (height * width * 4) if count > 1 else 0
        self._show(packed.ravel().view(np.uint8), offset, (height, width), (width * 4, 4, 1))
        self._own = packed
        self.can_wait = True

    def apply_where(self, chosen: PerImage, change: Callable[..., None], *values: PerImage) -> None:
        """Calls `change(images, *values)` for the chosen images. In a batch it keeps their size."""
        if type(chosen) is bool:
            if chosen:
                change(self, *values)
        elif chosen.any():
            pixels = self.writable()
            part = copy.copy(self)
            part.count = int(chosen.sum())
            part.replace(pixels[chosen])
            change(part, *(value[chosen] for value in values))
            pixels[chosen] = part.packed()

    def table(self, *columns: PerImage, dtype: type = np.int64) -> NDArray[Any]:
        """Returns a kernel's arguments with a row for each image."""
        if self.count == 1 and np.ndarray not in map(type, columns):
            return np.array((columns,), dtype)
        table: NDArray[Any] = np.empty((self.count, len(columns)), dtype)
        for place, column in enumerate(columns):
            table[:, place] = column
        return table

    def erase(self, tensors: NDArray[np.float32]) -> None:
        """Applies the erasures to the count×C×H×W values that these images have become."""
        for image, rows, columns, values in self.erasures:
            tensors[image, :, rows, columns] = values

    def to_array(self) -> Bytes:
        """Returns count×H×W×C."""
        shape = self.count, self.height, self.width, self.channels
        return self.unpack_into(np.empty(shape, np.uint8))

    def unpack_into(self, out: Bytes) -> Bytes:
        """Copies what the window shows to contiguous memory, a byte a channel, and returns that."""
        if out.size != self.count * self.height * self.width * self.channels:
            raise ValueError("the output does not fit the images")
        output.unpack(self.packed().ravel(), self.channels, out.ravel())
        return out

    def to_deferred(self) -> Image.Image:
        """Like `to_pillow`, but makes the pixels only if they are read. Do not use `self` again."""
        if not (self.can_wait and deferred.is_supported()):
            return self.to_pillow()
        self._original = None
        image = deferred.new("RGB" if self.channels == 3 else "L", (self.width, self.height), self)
        image.info = self.info
        return image

    def to_pillow(self) -> Image.Image:
        """Returns the one image as a new one of Pillow's."""
        image = Image.new("RGB" if self.channels == 3 else "L", (self.width, self.height), None)
        if (pixels := pillow_memory.pixels_of(image)) is None:
            image.frombytes(self.to_array().data)
        elif self.channels == 3:
            is_whole = self._border is None and (self.height, self.width) == self._frame
            if is_whole and callable(self._pixels) and self._dy == self._dx == 1:
                self._pixels = self._pixels(Box(0, 0, *self._frame), pixels).pixels
            if self._pixels is not pixels:
                self.pack_into(pixels.view(np.uint32).reshape(1, self.height, self.width))
        else:
            self.unpack_into(pixels)
        image.info = self.info
        return image

    def _show(
        self, pixels: Any, offset: PerImage, size: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        self._pixels = pixels
        self._offset = offset
        self._strides = strides
        self.height, self.width = self._frame = size[:2]
        self._y = self._x = 0
        self._dy = self._dx = 1
        self._border = None
        self._fill = 0
        self._own = None

    def _windows(self) -> tuple[Any, ...]:
        """Returns the arguments with which `gather.pack` reads the windows."""
        source = self._decoded()
        windows = self.table(self._offset, self._y, self._x, self._dy, self._dx)
        layout = np.array((*self._strides, *self._frame, self._border or 0, self._fill), np.int64)
        return source, windows, layout, np.empty(self.width, np.int64)

    def _is_whole_and_packed(self) -> bool:
        source = self._decoded()
        return len(source) == self.height * self.width * 4 and self._is_packed(source)

    def _is_packed(self, source: Bytes) -> bool:
        """Returns whether one image's window is a plain rectangle with four bytes a pixel."""
        if self._border is not None or self._strides[1:] != (4, 1) or self.count > 1:
            return False
        start = self._offset + (self._y + self.height - 1) * self._strides[0]
        is_inside = start + (self._x + self.width) * 4 <= len(source)
        return bool(self._dy == self._dx == 1 and is_inside)

    def _decoded(self) -> Bytes:
        source = self._pixels
        if type(source) is np.ndarray:
            return source
        if (
            isinstance(source, Image.Image)
            and (whole := pillow_memory.pixels_of(source)) is not None
        ):
            self._pixels = whole
            return whole
        box = self._shrink_frame()
        is_pillows = isinstance(source, Image.Image)
        region: Region = _copied(source, box) if is_pillows else source(box, None)
        self._pixels, self._offset, row_stride = region
        self._strides = row_stride, *self._strides[1:]
        return region.pixels

    def _shrink_frame(self) -> Box:
        """Makes the frame no larger than the window, and returns its place in the image."""
        row_stride, pixel_stride, _ = self._strides
        top, left = divmod(self._offset // pixel_stride, row_stride // pixel_stride)
        if self._border is None:
            y = min(self._y, self._y + self._dy * (self.height - 1))
            x = min(self._x, self._x + self._dx * (self.width - 1))
            self._y -= y
            self._x -= x
            self._frame = self.height, self.width
            top += y
            left += x
        return Box(top, left, *self._frame)


def _copied(image: Image.Image, box: Box) -> Region:
    """Copies a box of an image whose memory cannot be read in place."""
    top, left, height, width = box
    pixel_bytes = pillow_memory.PIXEL_BYTES[image.mode]
    mode = "L" if pixel_bytes == 1 else "RGBX"
    pixels = np.empty(height * width * pixel_bytes, np.uint8)
    target = Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)
    # This copies whole rows, in a fifth of the time of `tobytes`. `Image.paste` would not write to
    # a buffer.
    target.im.paste(image.im, (-left, -top, image.width - left, image.height - top))
    return Region(pixels, 0, width * pixel_bytes)
