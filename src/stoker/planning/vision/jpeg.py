"""Decoding plain JPEGs with simplejpeg, and only as far down as a crop reaches.

Anything unusual, and any file that libjpeg has a remark on, is left to Pillow.
"""

import functools
import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from stoker.kernels import splice
from stoker.transport.segments import Bytes

SIGNATURE = b"\xff\xd8"
_BASELINE = 0xC0
_SCAN = 0xDA
_RESTARTS = 0xDD
_HUFFMAN_TABLES = 0xC4
_QUANTISATION_TABLES = 0xDB
_METADATA = {0xFE, *range(0xE0, 0xF0)}
# Pillow refuses a JFIF, ICC or Adobe segment that is shorter, and libjpeg does not.
_SHORTEST = {0xE0: 16, 0xE2: 16, 0xEE: 14}
# Each component's sampling factors: grey, 4:4:4, 4:2:2 and 4:2:0.
_SAMPLINGS = {b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}
# libjpeg refuses a longer side.
_MAX_SIDE = 65_500
# Upsampling colour reads a little below the row that it makes.
_ROWS_OF_CONTEXT = 4
# libjpeg's remark when it has made every row, and finds only more data before the file's end.
_STOPPED_EARLY = "extraneous bytes before marker 0xd9"
# Its remark on a scan without data, which it reaches once it has accepted every table.
_NO_DATA = "premature end of data segment"
_END = b"\xff\xd9"
# What Pillow makes of these segments is the same in every file, and it never warns of them.
_PLAIN_METADATA = (b"\xff\xe0", b"\xff\xee", b"\xff\xfe")


class File(NamedTuple):
    """The bytes of a baseline JPEG of a usual kind, and what its header says."""

    raw: bytes
    height: int
    width: int
    channels: int
    #: Where the height is written; 0 if decoding cannot stop early.
    height_at: int
    #: Its comments and application data end to end, or None unless all are of plain kinds.
    metadata: bytes | None
    #: Where each segment of Huffman tables begins, and last the scan's.
    segments: list[int]


def parse(raw: bytes) -> File | None:
    """Returns None for anything but a baseline JPEG of a usual kind."""
    height = width = channels = height_at = 0
    has_restarts = False
    metadata: list[bytes] = []
    segments = []
    at = 2
    last = len(raw) - 10
    while at <= last and raw[at] == 0xFF:
        marker = raw[at + 1]
        length = raw[at + 2] << 8 | raw[at + 3]
        if marker == _HUFFMAN_TABLES:
            segments.append(at)
        elif marker == _QUANTISATION_TABLES:
            pass
        elif marker in _METADATA and length >= _SHORTEST.get(marker, 0):
            metadata.append(raw[at : at + 2 + length])
        elif marker == _BASELINE and not height_at:
            bits, height, width, channels = struct.unpack_from(">BHHB", raw, at + 4)
            if bits != 8 or raw[at + 11 : at + 2 + length : 3] not in _SAMPLINGS:
                return None
            height_at = at + 5
        elif marker == _RESTARTS:
            has_restarts = True
        elif marker == _SCAN and height and width:
            is_plain = all([segment.startswith(_PLAIN_METADATA) for segment in metadata])
            joined = b"".join(metadata) if is_plain else None
            height_at = 0 if has_restarts else height_at
            return File(raw, height, width, channels, height_at, joined, [*segments, at])
        else:
            return None
        at += 2 + length
    return None


def decode(file: File, rows: int, pixels: Bytes | None = None) -> Bytes | None:
    """Returns at least the first `rows` rows, with four bytes a pixel, in `pixels` if given."""
    data, height, width, _, at, _, _ = file
    if at and rows + _ROWS_OF_CONTEXT < height:
        height = rows + _ROWS_OF_CONTEXT
        view = memoryview(data)
        data = b"".join((view[:at], height.to_bytes(2, "big"), view[at + 2 :]))
    pixels = np.empty(height * width * 4, np.uint8) if pixels is None else pixels
    try:
        simplejpeg.decode_jpeg(data, "RGBA", False, False, buffer=pixels, strict=True)
    except ValueError as remark:
        if data is file.raw or not str(remark).endswith(_STOPPED_EARLY):
            return None
    return pixels


def cannot_fail(file: File) -> bool:
    """Returns whether Pillow is sure to decode a file without an error, at a fiftieth of the cost.

    libjpeg only warns of damaged codes. It fails for a bad header, a marker inside the scan, or a
    missing end.
    """
    raw, at = file.raw, file.height_at
    scan = file.segments[-1]
    start = scan + 2 + (raw[scan + 2] << 8 | raw[scan + 3])
    if not at or (end := raw.rfind(_END, start)) < 0 or max(file.height, file.width) > _MAX_SIDE:
        return False
    markers = np.empty(1, np.int64)
    splice.count_markers(np.frombuffer(raw, np.uint8, end + 1 - start, start), markers)
    if markers[0]:
        return False
    try:
        simplejpeg.decode_jpeg(b"".join((raw[:at], b"\0\1\0\1", raw[at + 4 : start], _END)))
    except ValueError as remark:
        return str(remark).endswith(_NO_DATA)
    return False


def examples() -> Iterator[tuple[File | None, Bytes]]:
    """Yields a small file of each sampling, with Pillow's pixels at four bytes each."""
    noise = np.random.default_rng(0).integers(256, size=(53, 69, 3), dtype=np.uint8)
    for mode, subsampling in (("L", 0), ("L", 2), ("RGB", 0), ("RGB", 1), ("RGB", 2)):
        stream = io.BytesIO()
        Image.fromarray(noise).convert(mode).save(stream, "JPEG", subsampling=subsampling)
        yield parse(stream.getvalue()), np.asarray(Image.open(stream).convert("RGBA"))


@functools.cache
def agrees_with_pillow() -> bool:
    """The two bring their own builds of libjpeg, which need not round alike."""
    for file, expected in examples():
        if file is None:
            return False
        for rows in (12, 16, 17, 53):
            pixels = decode(file, rows)
            wanted = expected[:rows].ravel()
            if pixels is None or not np.array_equal(pixels[: len(wanted)], wanted):
                return False
    return True
