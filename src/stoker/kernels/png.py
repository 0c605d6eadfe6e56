# mypy: allow-untyped-defs
"""Undoing the filters of a PNG file's rows (ISO/IEC 15948, section 9)."""

import numpy as np

from stoker.kernels.jit import INT, helper, kernel, reads, u, writes
from stoker.kernels.simd import clip, convert, load, shuffler, splat, store

NONE, SUB, UP, AVERAGE, PAETH = range(5)
#: The rows in one vector, which has four lanes for a pixel of each.
ROWS = 4
#: The unused bytes after the input, and after each row of the output.
SLACK = 16

_joined = shuffler(range(8))
_joined_halves = shuffler(range(16))
_spread = shuffler(lane & -4 for lane in range(16))
# The first pixel of one vector, and then each pixel of the other a row further down.
_next_row = shuffler([*range(4), *range(16, 28)])
_first, _second, _third, _fourth = (shuffler(range(lane, lane + 4)) for lane in range(0, 16, 4))


@helper
def _paeth(left, above, corner):
    """Picks the neighbour that is nearest to `left + above - corner`, without a branch."""
    low, high = clip(left, 0, above), clip(left, above, 255)
    pivot = corner * 3 - left - above
    # A difference's sign, spread over its lane, selects.
    picked = low + ((corner - low) & (pivot - high >> 15))
    return high + ((picked - high) & (low - pivot >> 15))


@helper
def _where(kinds, kind):
    """Returns all bits set in the lanes of the rows that have this filter."""
    return (kinds - kind) * (kinds - kind) - 1 >> 15


@helper
def _four_pixels(array, at, step):
    """Reads four bytes at each of four places."""
    first = _joined(load(array, at, 4), load(array, at + step, 4))
    second = _joined(load(array, at + 2 * step, 4), load(array, at + 3 * step, 4))
    return convert(_joined_halves(first, second), np.int16)


@kernel(reads("uint8"), INT, INT, INT, writes("uint8"))
def unfilter(filtered, height, length, pixel_bytes, out):
    """Writes rows of `length` bytes, after a first one of zeros that `out` must have.

    A pixel depends on the one before it and on those above. So `ROWS` rows are undone at once, each
    a pixel behind the last. `height` is a multiple of that.
    """
    in_stride, out_stride = length + 1, length + SLACK
    for y in range(0, height, ROWS):
        start, to = y * in_stride + 1, (y + 1) * out_stride
        are_independent = True
        for row in range(ROWS):
            are_independent &= filtered[u(start - 1 + row * in_stride)] in (NONE, UP)
        if are_independent:
            for _ in range(ROWS):
                is_up = filtered[u(start - 1)] == UP
                for x in range(length):
                    above_byte = out[u(to - out_stride + x)] if is_up else 0
                    out[u(to + x)] = filtered[u(start + x)] + above_byte
                start, to = start + in_stride, to + out_stride
            continue
        kinds = _four_pixels(filtered, start - 1, in_stride)
        kinds = _spread(kinds, kinds)
        subs, ups = _where(kinds, SUB), _where(kinds, UP)
        averages, paeths = _where(kinds, AVERAGE), _where(kinds, PAETH)
        # A row's lanes of `begun` are 255 from its first pixel on.
        left = corner = begun = splat(np.int16(0), 16)
        step = out_stride - pixel_bytes
        for x in range(0, length + (ROWS - 1) * pixel_bytes, pixel_bytes):
            above = _next_row(convert(load(out, to - out_stride + x, 16), np.int16), left)
            begun = _next_row(splat(np.int16(255), 16), begun)
            guess = (left & subs) | (above & ups) | (left + above >> 1 & averages)
            guess = guess + _four_pixels(filtered, start + x, in_stride - pixel_bytes)
            left = guess + (_paeth(left, above, corner) & paeths) & begun
            corner = above
            done = convert(left, np.uint8)
            store(out, to + x, _first(done, done))
            store(out, to + x + step, _second(done, done))
            store(out, to + x + 2 * step, _third(done, done))
            store(out, to + x + 3 * step, _fourth(done, done))
