# mypy: allow-untyped-defs
"""Pillow's smoothing and blurring, on four bytes a pixel."""

import numpy as np

from stoker.kernels.jit import INT, kernel, reads, subroutine, u, writes
from stoker.kernels.simd import convert, load, splat, store, view

#: How many pixels `box_blur` may write beyond an image's end.
SLACK = 8


@kernel(reads("uint8", 3), writes("uint8", 3))
def smooth(source, out):
    """Applies `ImageFilter.SMOOTH` inside the outermost pixels, which `out` must have already.

    The sum is a whole number of thirteenths, so Pillow's floats round as these integers do.
    """
    count, height, length = source.shape
    for n in range(count):
        for y in range(1, height - 1):
            for x in range(4, length - 4):
                total = 4 * source[u(n), u(y), u(x)] + 6
                for place in range(9):
                    total += source[u(n), u(y + place // 3 - 1), u(x + place % 3 * 4 - 4)]
                out[u(n), u(y), u(x)] = np.uint32(np.uint16(total) * np.uint32(5042)) >> 16


@subroutine
def _box(source, start, step, before, after, width, weights, out, to):
    """Blurs a row. Neighbours are `step` apart, and repeat beyond `before` and `after` steps."""
    radius, inner, outer = weights[0], weights[1], weights[2]
    first = start - (radius + 1 if radius < before else before) * step
    last = start + (radius + 1 if radius < after else after) * step
    for x in range(0, width, 8):
        sums = splat(np.uint16(0), 32)
        for tap in range(-radius, radius + 1):
            at = start + (-before if tap < -before else tap if tap < after else after) * step
            sums += convert(view(load(source, at + x, 8), np.uint8), np.uint16)
        ends = convert(view(load(source, first + x, 8), np.uint8), np.uint16)
        ends += convert(view(load(source, last + x, 8), np.uint8), np.uint16)
        total = convert(sums, np.uint32) * inner + convert(ends, np.uint32) * outer
        store(out, to + x, convert(total + (1 << 23) >> 24, np.uint8))


@kernel(writes("uint32"), INT, INT, INT, reads("int64"), writes("uint32"), writes("uint32"))
def box_blur(pixels, height, width, passes, weights, line, spare):
    """Blurs one image in place, an odd number of times along the rows, and then down the columns.

    `weights` are the whole radius, under 128, and the 24-bit weights of a pixel within it and of
    the two beyond. `pixels` and `spare` have `SLACK`, and `line` room for a row and two margins.
    """
    margin = weights[0] + 1
    one = np.int64(1)
    for y in range(height):
        for step in range(passes):
            for x in range(width):
                line[u(margin + x)] = spare[u(y * width + x)] if step else pixels[u(y * width + x)]
            for x in range(margin):
                line[u(x)] = line[u(margin)]
                line[u(margin + width + x)] = line[u(margin + width - 1)]
            _box(line, margin, one, margin, margin, width, weights, spare, y * width)
    for _ in range(passes):
        for y in range(height):
            _box(spare, y * width, width, y, height - 1 - y, width, weights, pixels, y * width)
        pixels, spare = spare, pixels
