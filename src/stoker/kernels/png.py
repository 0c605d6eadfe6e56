# mypy: allow-untyped-defs
"""Undoing the filters of a PNG file's rows (ISO/IEC 15948, section 9)."""

import numpy as np

from stoker.kernels.jit import INT, helper, kernel, reads, u, writes
from stoker.kernels.simd import clip, convert, load, splat, store

NONE, SUB, UP, AVERAGE, PAETH = range(5)
#: A pixel is handled as four bytes, so this many follow the last one in both arrays.
SLACK = 3


@helper
def _paeth(left, above, corner):
    """Picks the neighbour that is nearest to `left + above - corner`, without a branch."""
    low, high = clip(left, 0, above), clip(left, above, 255)
    pivot = corner * 3 - left - above
    # A difference's sign, spread over its lane, selects.
    picked = low + ((corner - low) & (pivot - high >> 15))
    return high + ((picked - high) & (low - pivot >> 15))


@kernel(reads("uint8"), INT, INT, INT, writes("uint8"))
def unfilter(filtered, height, length, pixel_bytes, out):
    """Writes rows of `length` bytes, after a first one of zeros that `out` must have."""
    for y in range(height):
        kind = filtered[u(y * (length + 1))]
        start, before, to = y * (length + 1) + 1, y * length, (y + 1) * length
        if kind in (NONE, UP):
            for x in range(length):
                out[u(to + x)] = filtered[u(start + x)] + (out[u(before + x)] if kind else 0)
            continue
        left = corner = splat(np.int16(0), 4)
        for x in range(0, length, pixel_bytes):
            above = convert(load(out, before + x, 4), np.int16)
            if kind == PAETH:
                left = _paeth(left, above, corner)
            elif kind == AVERAGE:
                left = left + above >> 1
            left = left + convert(load(filtered, start + x, 4), np.int16) & 255
            store(out, to + x, convert(left, np.uint8))
            corner = above
