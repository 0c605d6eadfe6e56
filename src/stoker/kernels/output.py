# mypy: allow-untyped-defs
"""Writing the flat memory of a tensor. A row of `pixels` is an image, with four bytes a pixel."""

import numpy as np

from stoker.kernels.jit import FLOAT, INT, Kernel, kernel, reads, subroutine, u, writes
from stoker.kernels.simd import convert, load, shuffler, store, view

_COLOUR_BYTES = [place for place in range(32) if place % 4 < 3]
_first_bytes = shuffler(_COLOUR_BYTES[:16])
_last_bytes = shuffler(_COLOUR_BYTES[16:])


@kernel(reads("uint32"), INT, writes("uint8"))
def unpack(pixels, channels, out):
    """Keeps the first one or three bytes of each pixel."""
    whole = len(pixels) & -8
    for x in range(0, whole, 8):
        eight = load(pixels, x, 8)
        if channels == 1:
            store(out, x, convert(eight, np.uint8))
        else:
            data = view(eight, np.uint8)
            store(out, 3 * x, _first_bytes(data, data))
            store(out, 3 * x + 16, _last_bytes(data, data))
    for place in range(whole * channels, len(out)):
        out[u(place)] = pixels[u(place // channels)] >> 8 * (place % channels)


def _look_up(pixels, table, pixel_step, channel_step, out):
    """Writes each byte's entry in its channel's row of `table`."""
    count, size = pixels.shape
    for n in range(count):
        for channel in range(len(table)):
            to, shift = n * size * len(table) + channel * channel_step, 8 * channel
            for x in range(size):
                out[u(to + x * pixel_step)] = table[
                    u(channel), u(pixels[u(n), u(x)] >> shift & 255)
                ]


#: By the size of an output element, whose bits are all that matters.
look_up = {
    bits // 8: Kernel(
        _look_up, reads("uint32", 2), reads(f"uint{bits}", 2), INT, INT, writes(f"uint{bits}")
    )
    for bits in (8, 16, 32, 64)
}


@subroutine
def normalise_one(pixels, start, size, terms, out, to):
    """Writes planes of `(byte * high + byte * low - mean) / std`, for an image of 8 pixels or more.

    `terms` has those four for each channel. Two products can round as one division by 255 does.
    """
    for channel in range(len(terms)):
        high, low = terms[channel, 0], terms[channel, 1]
        mean, std = terms[channel, 2], terms[channel, 3]
        for x in range(0, size, 8):
            x = x if x < size - 8 else size - 8
            levels = view(load(pixels, start + x, 8) >> 8 * channel & 255, np.int32)
            values = convert(levels, np.float32)
            store(out, to + channel * size + x, (values * high + values * low - mean) / std)


@kernel(writes("uint32", 3), reads("float32", 2), writes("uint32"))
def normalise(pixels, terms, out):
    """Calls `normalise_one` for each image. `pixels` is only read, and has the type of `pack`'s."""
    size = pixels.shape[1] * pixels.shape[2]
    for n in range(len(pixels)):
        normalise_one(pixels, n * size, size, terms, out, n * size * len(terms))


@kernel(reads("float32", 2), FLOAT, writes("float32", 2))
def mix_up(rows, share, out):
    """Mixes a share of each row with the rest from the row before, as `MixUp` does."""
    own, other = np.float32(share), np.float32(1.0 - share)
    for n in range(len(rows)):
        before = u(n - 1 if n else len(rows) - 1)
        for x in range(rows.shape[1]):
            out[u(n), u(x)] = rows[before, u(x)] * other + rows[u(n), u(x)] * own
