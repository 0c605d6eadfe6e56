# mypy: allow-untyped-defs
"""Pillow's resize on four bytes a pixel: two passes with 22-bit weights, each rounded to bytes.

Both passes run down the columns, where rows are vectors. For the horizontal one, eight rows at a
time are transposed into a strip and back. So every buffer must reach as far as an image of 8×8.
"""

import math

import numpy as np

from stoker.kernels.jit import INT, helper, kernel, reads, subroutine, u, writes
from stoker.kernels.simd import clip, convert, load, shuffler, splat, store, view

#: The last is torch's, for tensors of bytes. It keeps 15 bits of each weight.
NEAREST, BILINEAR, BICUBIC, LANCZOS, TORCH_BILINEAR = range(5)

_BITS = 22

# The three rounds that transpose eight vectors interleave single lanes, pairs and halves.
_low_lanes = shuffler([0, 8, 1, 9, 4, 12, 5, 13])
_high_lanes = shuffler([2, 10, 3, 11, 6, 14, 7, 15])
_low_pairs = shuffler([0, 1, 8, 9, 4, 5, 12, 13])
_high_pairs = shuffler([2, 3, 10, 11, 6, 7, 14, 15])
_low_halves = shuffler([0, 1, 2, 3, 8, 9, 10, 11])
_high_halves = shuffler([4, 5, 6, 7, 12, 13, 14, 15])


def table_length(size: int, new_size: int) -> int:
    """Returns how many numbers `resize` may need for the weights of one pass."""
    return 6 * size + 9 * new_size


@helper
def _sinc(x):
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@helper
def _weight(x, method):
    if method == LANCZOS:
        return _sinc(x) * _sinc(x / 3) if -3.0 <= x < 3.0 else 0.0
    x = -x if x < 0 else x
    if method != BICUBIC:
        return 1.0 - x if x < 1.0 else 0.0
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2.0 else 0.0


@subroutine
def _weigh(size, new_size, method, table):
    """Lists for each new row its first source row, how many it reads, and their weights."""
    scale = size / new_size
    spread = scale if scale > 1.0 else 1.0
    support, inverse = (
        (3 if method == LANCZOS else 2 if method == BICUBIC else 1) * spread,
        1.0 / spread,
    )
    nearest = scale * 0.5
    bits = _BITS
    # torch's precision depends on the largest weight, so it takes a second round.
    for _ in range(2 if method == TORCH_BILINEAR else 1):
        largest, at = 0.0, 0
        for row in range(new_size):
            centre = (row + 0.5) * scale
            first, stop = int(centre - support + 0.5), int(centre + support + 0.5)
            first, stop = first if first > 0 else 0, stop if stop < size else size
            if method == NEAREST:
                # Pillow accumulates this, and the rounding shows.
                first, stop = (int(nearest), int(nearest) + 1) if nearest < size else (0, 0)
                nearest += scale
            total = 0.0
            for x in range(first, stop):
                total += _weight((x - centre + 0.5) * inverse, method)
            table[u(at)] = first
            table[u(at + 1)] = stop - first
            at += 2
            for x in range(first, stop):
                weight = _weight((x - centre + 0.5) * inverse, method) / total if method else 1.0
                largest = weight if weight > largest else largest
                whole = np.int32(weight * (1 << bits) + (-0.5 if weight < 0 else 0.5))
                table[u(at)] = whole << _BITS - bits
                at += 1
        while int(0.5 + largest * (1 << bits)) >= 1 << 15:
            bits -= 1


@subroutine
def _convolve(source, start, stride, width, table, out, to, out_stride, height):
    """Makes `height` rows of `width` pixels, each a weighted sum of the source's rows."""
    entry, last = 0, 4 * width - 32 if width > 8 else 0
    for row in range(height):
        first, count = start + table[u(entry)] * stride, table[u(entry + 1)]
        for x in range(0, 4 * width, 32):
            x = x if x < last else last
            sums = splat(np.int32(1 << _BITS - 1), 32)
            for tap in range(count):
                values = convert(load(source, first + tap * stride + x, 32), np.int32)
                sums += values * table[u(entry + 2 + tap)]
            store(out, to + row * out_stride + x, convert(clip(sums >> _BITS, 0, 255), np.uint8))
        entry += 2 + count


@helper
def _four_rows(source, at, stride):
    """Reads 4×8 pixels, and transposes the left and the right half each in its place."""
    a = view(load(source, at, 32), np.float32)
    b = view(load(source, at + stride, 32), np.float32)
    c = view(load(source, at + 2 * stride, 32), np.float32)
    d = view(load(source, at + 3 * stride, 32), np.float32)
    a, b, c, d = _low_lanes(a, b), _high_lanes(a, b), _low_lanes(c, d), _high_lanes(c, d)
    return _low_pairs(a, c), _high_pairs(a, c), _low_pairs(b, d), _high_pairs(b, d)


@subroutine
def _transpose(source, start, stride, height, width, out, to, out_stride):
    for y in range(0, height, 8):
        y = y if y < height - 8 else height - 8 if height > 8 else 0
        for x in range(0, width, 8):
            x = x if x < width - 8 else width - 8 if width > 8 else 0
            upper = _four_rows(source, start + y * stride + 4 * x, stride)
            lower = _four_rows(source, start + (y + 4) * stride + 4 * x, stride)
            for column in range(4):
                at = to + (x + column) * out_stride + 4 * y
                store(out, at, _low_halves(upper[column], lower[column]))
                store(out, at + 4 * out_stride, _high_halves(upper[column], lower[column]))


def scratch_bytes(height: int, width: int, new_height: int, new_width: int) -> int:
    """Returns how many bytes `resize` may need for its two strips and the first pass's result."""
    between = max((height + 8) * (new_width + 8), (new_height + 8) * (width + 8))
    return 32 * (width + new_width + 16) + 4 * between


@kernel(
    *(writes("uint8"), INT, reads("int64", 2), INT, INT, INT),
    *(writes("int32"), writes("uint8"), writes("uint8")),
)
def resize(source, row_stride, crops, method, new_height, new_width, table, scratch, out):
    """Resizes each crop: an offset, a height, a width, and whether the vertical pass is first.

    `source` is only read. It has the type of `scratch` so that each pass is compiled once.
    """
    for n in range(len(crops)):
        start, height, width = crops[n, 0], crops[n, 1], crops[n, 2]
        pixels, stride = source, row_stride
        strip_bytes = 32 * (width + 8)
        between = strip_bytes + 32 * (new_width + 8)
        for step in range(2):
            is_vertical = crops[n, 3] != step
            target, to = (out, n * (len(out) // len(crops))) if step else (scratch, between)
            columns = width if is_vertical else new_width
            out_stride = 4 * columns if columns > 8 else 32
            if is_vertical:
                _weigh(height, new_height, method, table)
                _convolve(pixels, start, stride, width, table, target, to, out_stride, new_height)
                height = new_height
            else:
                _weigh(width, new_width, method, table)
                zero, eight, row = np.int64(0), np.int64(8), np.int64(32)
                for y in range(0, height, 8):
                    y = y if y < height - 8 else height - 8 if height > 8 else 0
                    _transpose(pixels, start + y * stride, stride, eight, width, scratch, zero, row)
                    _convolve(scratch, zero, row, eight, table, scratch, strip_bytes, row, columns)
                    at = to + y * out_stride
                    _transpose(scratch, strip_bytes, row, columns, eight, target, at, out_stride)
                width = new_width
            pixels, start, stride = target, to, out_stride
