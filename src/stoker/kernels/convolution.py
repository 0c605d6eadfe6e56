# mypy: allow-untyped-defs
"""torch's convolution of bytes with a separable kernel, on four bytes a pixel, with reflection.

torch adds up a window's products one after another in single precision, and rounds the sum to a
byte. Two short passes come close enough to that sum to know the byte, unless it lies near a half.
Only those few sums are worked out in torch's order.
"""

import numpy as np

from stoker.kernels.jit import FLOAT, INT, helper, kernel, reads, subroutine, u, writes
from stoker.kernels.simd import fused_multiply_add

f32 = np.float32


@helper
def _reflected(place, size):
    place = -place if place < 0 else place
    return place if place < size else 2 * size - 2 - place


@subroutine
def _sum_at(source, weights, y, at):
    """Returns torch's sum for byte `at` of row `y`."""
    height, width = len(source), source.shape[1] // 4
    rows, columns = weights.shape
    total = f32(0)
    for down in range(rows):
        row = u(_reflected(y + down - rows // 2, height))
        for across in range(columns):
            column = _reflected(at // 4 + across - columns // 2, width)
            value = f32(source[row, u(4 * column + at % 4)])
            total = fused_multiply_add(value, weights[u(down), u(across)], total)
    return total


@kernel(reads("uint8", 2), reads("float32", 2), INT, writes("float32"))
def sums_of_row(source, weights, y, out):
    """Works out all of one row's sums in torch's order, for a comparison with torch."""
    for at in range(len(out)):
        out[u(at)] = _sum_at(source, weights, y, at)


@kernel(
    *(reads("uint8", 2), reads("float32", 2), reads("float32"), reads("float32"), FLOAT),
    *(writes("float32"), writes("float32"), writes("uint8", 2)),
)
def convolve(source, weights, vertical, horizontal, tolerance, line, sums, out):
    """Convolves with `weights`, which `vertical` and `horizontal` come within `tolerance` of.

    `sums` has room for a row, and `line` also for half of `horizontal` on each side.
    """
    height, length = source.shape
    margin = len(horizontal) // 2 * 4
    limit = f32(0.5 - tolerance)
    for y in range(height):
        for at in range(length):
            line[u(margin + at)] = 0
            sums[u(at)] = 0
        for tap in range(len(vertical)):
            row, weight = u(_reflected(y + tap - len(vertical) // 2, height)), vertical[tap]
            for at in range(length):
                line[u(margin + at)] += weight * f32(source[row, u(at)])
        for at in range(margin):
            distance, channel = margin - at // 4 * 4, at % 4
            line[u(at)] = line[u(margin + distance + channel)]
            last = margin + length - 4 + channel
            line[u(last + distance)] = line[u(last - distance)]
        for tap in range(len(horizontal)):
            weight = horizontal[tap]
            for at in range(length):
                sums[u(at)] += weight * line[u(at + 4 * tap)]
        for at in range(length):
            nearest = np.int32(sums[u(at)] + f32(0.5))
            out[u(y), u(at)] = nearest
            sums[u(at)] = np.abs(sums[u(at)] - f32(nearest))
        for at in range(length):
            if sums[u(at)] > limit and at % 4 < 3:
                out[u(y), u(at)] = np.int32(np.rint(_sum_at(source, weights, y, at)))
