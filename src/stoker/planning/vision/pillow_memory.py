"""Reaching the pixels of Pillow's images in place, since copying them costs as much as a resize.

`Image.getim` gives the image's C structure, which has a table of its rows' addresses. Where that
table lies differs between releases, so a trial on an image over known memory finds it.
"""

import ctypes
import functools
import struct
from typing import Any

import numpy as np
from PIL import Image

from stoker.transport.segments import Bytes, View

#: The modes that kernels work on, with the bytes that Pillow keeps for each pixel.
PIXEL_BYTES = {"L": 1, "RGB": 4}

# The structure's size fields are within this many bytes of its start.
_HEAD_BYTES = 40
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_capsule_name: Any = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer: Any = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def pixels_of(image: Image.Image) -> Bytes | None:
    """Returns an L or RGB image's own memory as flat bytes, or None unless its rows are end to end.

    Pillow keeps an image of over 16 MiB in several blocks.
    """
    address = _structure_of(image)
    core = image.im
    if (offset := table_offset()) is None or (core.mode, core.size) != (image.mode, image.size):
        return None
    width, height = core.size
    row_bytes = width * PIXEL_BYTES[core.mode]
    table = _pointer_at(address + offset)
    first = _pointer_at(table)
    end_to_end = np.arange(first, first + height * row_bytes, row_bytes, dtype=np.uintp).tobytes()
    if ctypes.string_at(table, len(end_to_end)) != end_to_end:
        return None
    return View(first, height * row_bytes, core).bytes()


def moved(image: Image.Image) -> Image.Image:
    """Returns what `image.copy()` would, with the very pixels. `image` must not be used again."""
    image.load()
    return image._new(image.im.copy() if image.readonly else image.im)


@functools.cache
def table_offset() -> int | None:
    """Returns where the structure has the address of its table of rows, or None if unsure."""
    width, height = 83, 71
    pixels = np.zeros((height, width), np.uint8)
    image = Image.frombuffer("L", (width, height), pixels, "raw", "L", 0, 1)
    address = _structure_of(image)
    size_at = ctypes.string_at(address, _HEAD_BYTES).find(struct.pack("ii", width, height))
    if size_at < 0:
        return None
    # The size is followed by the palette, and by the table as 8-bit, 32-bit and any pixels.
    start = -(-(size_at + 8) // _POINTER_BYTES) * _POINTER_BYTES
    offsets = range(start, start + 4 * _POINTER_BYTES, _POINTER_BYTES)
    palette, narrow, wide, table = (_pointer_at(address + offset) for offset in offsets)
    is_as_expected = not palette and not wide and table == narrow != 0
    return offsets[-1] if is_as_expected and _pointer_at(table) == pixels.ctypes.data else None


def _structure_of(image: Image.Image) -> int:
    capsule = image.getim()
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def _pointer_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value
