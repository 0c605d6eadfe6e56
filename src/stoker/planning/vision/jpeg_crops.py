"""Decoding a crop of a plain JPEG, by splicing the blocks around it into a smaller file."""

import functools
import struct
from time import perf_counter
from typing import NamedTuple

import numpy as np

from stoker.kernels import huffman, splice
from stoker.planning.vision import jpeg
from stoker.planning.vision.images import Box, Region

# Upsampling colour reads this many pixels to each side.
_MARGIN = 2
# Splicing pays if it leaves at most this share of the rows down to the crop's last.
_MAX_SHARE = 0.72
_MAX_SHARE_WITH_INDEX = 0.93
# An entry point has 8 bytes, so an index is 1% of the decoded size.
_PIXELS_AN_ENTRY = 256
_NO_WORDS = np.empty((0, 0), np.int64)
# A smaller file is decoded in about the time that splicing takes to begin.
_MIN_BYTES = 12_000


class _Layout(NamedTuple):
    """How a file's one scan is made up."""

    #: Where its data begins.
    scan: int
    #: The component, the DC table and the AC table of each block of an MCU.
    blocks: list[tuple[int, int, int]]


class Index:
    """A file's entry points, which let a crop be spliced without stepping over what lies before it.

    The first crop fills it, by stepping over the whole file.
    """

    def __init__(self, file: jpeg.File, stored: bytes | None = None) -> None:
        rows, columns = _mcu_size(file)
        #: How many MCUs lie between two entry points.
        self.step = _PIXELS_AN_ENTRY // (rows * columns)
        shape = -(-file.height // rows), -(-file.width // (columns * self.step))
        self.is_filled = stored is not None
        #: How long the latest splicing took.
        self.seconds = 0.0
        self.words = np.empty(shape, np.int64)
        if stored is not None:
            self.words.data.cast("B")[:] = stored


def can_splice(file: jpeg.File) -> bool:
    """Returns whether a small crop of this file is worth splicing."""
    return bool(file.height_at) and len(file.raw) >= _MIN_BYTES


def decode(file: jpeg.File, box: Box, index: Index | None = None) -> Region | None:
    """Returns None if splicing would not pay, or if anything about the file is unusual."""
    if not can_splice(file):
        return None
    mcus = _around(file, box)
    share = mcus.height * mcus.width / ((mcus.top + mcus.height) * file.width)
    if share > (_MAX_SHARE if index is None else _MAX_SHARE_WITH_INDEX if index.is_filled else 1):
        return None
    return _decode(file, box, mcus, index)


@functools.cache
def agrees_with_pillow() -> bool:
    """Returns whether the installed decoders read no further around a pixel than is expected."""
    boxes = [Box(18, 18, 12, 28), Box(17, 33, 14, 14), Box(50, 66, 3, 3), Box(0, 0, 30, 30)]
    for file, expected in jpeg.examples():
        for box in boxes:
            if file is None or (region := _decode(file, box, _around(file, box))) is None:
                return False
            shape, strides = (box.height, box.width, 4), (region.row_stride, 4, 1)
            pixels = np.ndarray(shape, np.uint8, region.pixels, region.offset, strides)
            if not np.array_equal(pixels, expected[box.top :, box.left :][: shape[0], : shape[1]]):
                return False
    return True


def _mcu_size(file: jpeg.File) -> tuple[int, int]:
    """Returns an MCU's height and width."""
    components, _, sampling = file.raw[file.height_at + 4 : file.height_at + 7]
    return (8, 8) if components == 1 else (8 * (sampling & 15), 8 * (sampling >> 4))


def _around(file: jpeg.File, box: Box) -> Box:
    """Returns the pixels of the MCUs that a box depends on."""
    rows, columns = _mcu_size(file)
    top = max(box.top - _MARGIN, 0) // rows * rows
    # libjpeg upsamples a very narrow image in another way.
    left = max(min(box.left - _MARGIN, file.width - columns), 0) // columns * columns
    bottom = min(-(-(box.top + box.height + _MARGIN) // rows) * rows, file.height)
    right = min(-(-(box.left + box.width + _MARGIN) // columns) * columns, file.width)
    return Box(top, left, bottom - top, right - left)


def _decode(file: jpeg.File, box: Box, mcus: Box, index: Index | None = None) -> Region | None:
    if (layout := _layout_of(file)) is None:
        return None
    rows, columns = _mcu_size(file)
    bottom = -(-(mcus.top + mcus.height) // rows)
    right = -(-(mcus.left + mcus.width) // columns)
    rectangle = -(-file.width // columns), mcus.left // columns, mcus.top // rows, right, bottom
    usage = splice.NO_INDEX, 1
    if index is not None:
        usage = splice.USES_INDEX if index.is_filled else splice.FILLS_INDEX, index.step
    raw = np.frombuffer(file.raw, np.uint8)
    size = len(raw) + splice.SLACK + splice.BYTES_A_ROW * bottom
    memory = np.empty(4 * size, np.uint8)
    out = memory[2 * size :]
    state = np.zeros(7, np.int64)
    arguments = (
        raw,
        layout.scan,
        np.array(layout.blocks, np.int64),
        np.array(rectangle + usage, np.int64),
    )
    words = _NO_WORDS if index is None else index.words
    lookups = np.empty(6 * huffman.LOOKUP_SIZE, np.uint32)
    start = perf_counter()
    splice.splice(*arguments, words, lookups, state, memory[:size], memory[size : 2 * size], out)
    if not (end := int(state[0])):
        return None
    if index is not None:
        index.is_filled = True
        index.seconds = perf_counter() - start
    header = _header(file, layout, mcus)
    spliced = b"".join([*header, out.data[:end]])
    smaller = file._replace(raw=spliced, height=mcus.height, width=mcus.width, height_at=0)
    if (pixels := jpeg.decode(smaller, mcus.height)) is None:
        return None
    offset = 4 * ((box.top - mcus.top) * mcus.width + box.left - mcus.left)
    return Region(pixels, offset, 4 * mcus.width)


def _header(file: jpeg.File, layout: _Layout, mcus: Box) -> list[bytes]:
    """Returns the parts of a header with the new size, and with a code for every DC symbol."""
    raw = file.raw
    tables = b""
    for at in {dc_table for _, dc_table, _ in layout.blocks}:
        name_and_counts = raw[at - 1 : at + 15] + bytes([raw[at + 15] + splice.DC_SYMBOLS & 255])
        symbols = raw[at + 16 : at + 16 + sum(raw[at : at + 16])]
        tables += name_and_counts + symbols + bytes(range(splice.DC_SYMBOLS))
    scan = file.segments[-1]
    return [
        raw[: file.height_at],
        struct.pack(">HH", mcus.height, mcus.width),
        raw[file.height_at + 4 : scan],
        struct.pack(">HH", 0xFFC4, 2 + len(tables)) + tables,
        raw[scan : layout.scan],
    ]


def _layout_of(file: jpeg.File) -> _Layout | None:
    """Returns None unless one scan has all components in order, and the file their tables."""
    raw = file.raw
    *segments, scan = file.segments
    tables = {}
    for at in segments:
        end = at + 2 + (raw[at + 2] << 8 | raw[at + 3])
        at += 4
        while at < end:
            tables[raw[at]] = at + 1
            at += 17 + sum(raw[at + 1 : at + 17])
        if at != end:
            return None
    if (count := raw[file.height_at + 4]) not in (1, 3):
        return None
    names = raw[file.height_at + 5 : file.height_at + 5 + 3 * count : 3]
    start = scan + 8 + 2 * count
    # Its length, its components, and the range of coefficients.
    fields = raw[scan + 2 : scan + 5], raw[scan + 5 : start - 3 : 2], raw[start - 3 : start]
    if fields != (bytes((0, 6 + 2 * count, count)), names, bytes((0, 63, 0))):
        return None
    try:
        luma, *chroma = [
            (component, tables[choice >> 4], tables[16 + (choice & 15)])
            for component, choice in enumerate(raw[scan + 6 : start - 3 : 2])
        ]
    except KeyError:
        return None
    rows, columns = _mcu_size(file)
    return _Layout(start, [luma] * (rows * columns // 64) + chroma)
