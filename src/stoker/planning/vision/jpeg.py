"""Decoding plain JPEGs with simplejpeg, and only as far down as a crop reaches.

Anything unusual, and any file that libjpeg has a remark on, is left to Pillow.
"""

import functools
import io
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from stoker.transport.segments import Bytes

SIGNATURE = b"\xff\xd8"

_BASELINE = 0xC0
_SCAN = 0xDA
_RESTARTS = 0xDD
# Tables, comments and application data.
_HARMLESS = {0xC4, 0xDB, 0xFE, *range(0xE0, 0xF0)}
# Pillow refuses a JFIF, ICC or Adobe segment that is shorter, and libjpeg does not.
_SHORTEST = {0xE0: 16, 0xE2: 16, 0xEE: 14}
# Each component's sampling factors: grey, 4:4:4, 4:2:2 and 4:2:0.
_SAMPLINGS = {b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"}
# Upsampling colour reads a little below the row that it makes.
_ROWS_OF_CONTEXT = 4
# libjpeg's remark when it has made every row, and finds only more data before the file's end.
_STOPPED_EARLY = "extraneous bytes before marker 0xd9"


class Header(NamedTuple):
    height: int
    width: int
    #: Where the height is written; 0 if decoding cannot stop early.
    height_at: int


def read_header(raw: bytes) -> Header | None:
    """None for anything but a baseline JPEG of a usual kind."""
    header = None
    restarts = False
    at = 2
    if not raw.startswith(SIGNATURE):
        return None
    while at + 10 <= len(raw) and raw[at] == 0xFF:
        marker, length = struct.unpack_from(">BH", raw, at + 1)
        if marker == _SCAN:
            return header._replace(height_at=0) if header and restarts else header
        if marker == _BASELINE and header is None:
            bits, height, width = struct.unpack_from(">BHH", raw, at + 4)
            if bits != 8 or raw[at + 11 : at + 2 + length : 3] not in _SAMPLINGS:
                return None
            header = Header(height, width, at + 5) if height and width else None
        elif marker == _RESTARTS:
            restarts = True
        elif marker not in _HARMLESS or length < _SHORTEST.get(marker, 0):
            return None
        at += 2 + length
    return None


def decode(raw: bytes, header: Header, rows: int) -> Bytes | None:
    """At least the first `rows` rows, as flat RGB."""
    height = header.height
    data = raw
    if header.height_at and rows + _ROWS_OF_CONTEXT < height:
        height = rows + _ROWS_OF_CONTEXT
        at = header.height_at
        data = b"".join((raw[:at], height.to_bytes(2, "big"), memoryview(raw)[at + 2 :]))
    pixels = np.empty(height * header.width * 3, np.uint8)
    try:
        simplejpeg.decode_jpeg(data, "RGB", False, False, buffer=pixels, strict=True)
    except ValueError as remark:
        if data is raw or not str(remark).endswith(_STOPPED_EARLY):
            return None
    return pixels


@functools.cache
def agrees_with_pillow() -> bool:
    """The two bring their own builds of libjpeg, which need not round alike."""
    noise = np.random.default_rng(0).integers(256, size=(53, 37, 3), dtype=np.uint8)
    for mode, subsampling in (("L", 0), ("L", 2), ("RGB", 0), ("RGB", 1), ("RGB", 2)):
        file = io.BytesIO()
        Image.fromarray(noise).convert(mode).save(file, "JPEG", subsampling=subsampling)
        expected = np.asarray(Image.open(file).convert("RGB"))
        if (header := read_header(raw := file.getvalue())) is None:
            return False
        for rows in (12, 16, 17, 53):
            pixels = decode(raw, header, rows)
            wanted = expected[:rows].ravel()
            if pixels is None or not np.array_equal(pixels[: len(wanted)], wanted):
                return False
    return True
