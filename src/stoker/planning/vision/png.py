"""Decoding plain PNGs with zlib and one kernel, which undoes the filters sooner than libraries do.

Anything unusual or damaged is left to the library that the dataset calls.
"""

import struct
from typing import NamedTuple

import numpy as np

from stoker.kernels import png
from stoker.transport.segments import Bytes

try:
    from isal import isal_zlib as zlib  # It inflates in half the time, and lacks some platforms.
except ImportError:
    import zlib  # type: ignore[no-redef]

SIGNATURE = b"\x89PNG\r\n\x1a\n"

# By colour type: grey, RGB and RGBA.
_CHANNELS = {0: 1, 2: 3, 6: 4}
# Chunks before the pixels that no library applies to them.
_METADATA = {
    *(b"bKGD", b"cHRM", b"gAMA", b"iCCP", b"pHYs", b"sBIT", b"sRGB"),
    *(b"iTXt", b"tEXt", b"tIME", b"zTXt"),
}
_MAX_SIDE = 1 << 15
_MAX_WINDOW = 1 << 15


class File(NamedTuple):
    """A PNG with eight bits a channel that is not interlaced, and has no palette."""

    raw: bytes
    height: int
    width: int
    channels: int
    #: Its chunks that describe the pixels, end to end.
    metadata: bytes
    compressed: list[memoryview]


def parse(raw: bytes) -> File | None:
    """Returns None for any other kind of file, and for one with a wrong checksum."""
    view = memoryview(raw)
    chunks = []
    at = len(SIGNATURE)
    while at + 12 <= len(raw):
        length, kind = struct.unpack_from(">I4s", raw, at)
        end = at + 8 + length
        if raw[end : end + 4] != zlib.crc32(view[at + 4 : end]).to_bytes(4, "big"):
            return None
        chunks.append((kind, view[at + 8 : end]))
        at = end + 4
    kinds = [kind for kind, _ in chunks]
    first = kinds.index(b"IDAT") if b"IDAT" in kinds else 0
    if not first or kinds[0] != b"IHDR" or not _METADATA.issuperset(kinds[1:first]):
        return None
    if set(kinds[first:-1]) != {b"IDAT"} or kinds[-1] != b"IEND" or len(chunks[0][1]) != 13:
        return None
    width, height, bits, colour, *methods = struct.unpack(">IIBBBBB", chunks[0][1])
    if bits != 8 or colour not in _CHANNELS or any(methods):
        return None
    if not (0 < width < _MAX_SIDE and 0 < height < _MAX_SIDE):
        return None
    # OpenCV refuses a background colour of another size.
    if any(kind == b"bKGD" and len(data) != (6 if colour else 2) for kind, data in chunks):
        return None
    metadata = b"".join(kind + b"%d:" % len(data) + data for kind, data in chunks[1:first])
    compressed = [data for _, data in chunks[first:-1]]
    return File(raw, height, width, _CHANNELS[colour], metadata, compressed)


def decode(file: File) -> Bytes | None:
    """Returns H×W×C pixels with gaps between the rows, or None if the data is damaged."""
    length = file.width * file.channels
    size = file.height * (length + 1)
    compressed = b"".join(file.compressed)
    # Inflaters differ on a stream that declares an invalid window, or reaches beyond its window.
    window = 256 << (compressed[0] >> 4) if compressed else 0
    if not min(size, _MAX_WINDOW) <= window <= _MAX_WINDOW:
        return None
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(compressed, size + 1)
    except zlib.error:  # type: ignore[misc]
        return None
    if len(data) != size or not inflater.eof or inflater.unused_data:
        return None
    if max(data[:: length + 1]) > png.PAETH:
        return None
    height = file.height + -file.height % png.ROWS
    filtered = np.frombuffer(data.ljust(height * (length + 1) + png.SLACK, b"\0"), np.uint8)
    out = np.empty((height + 1, length + png.SLACK), np.uint8)
    out[0] = 0
    png.unfilter(filtered, height, length, file.channels, out.ravel())
    return out[1 : file.height + 1, :length].reshape(file.height, file.width, file.channels)
