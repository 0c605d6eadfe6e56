# mypy: allow-untyped-defs
"""Pillow's resize on four bytes a pixel: two passes with 22-bit weights, each rounded to bytes.

Both passes run down the columns, where rows are vectors. For the horizontal one, `BLOCK` rows at a
time are transposed into a strip and back. So every buffer must reach as far as a square that large.
"""

import math

import numpy as np

from stoker.kernels.jit import INT, helper, kernel, reads, subroutine, u, writes
from stoker.kernels.simd import clip, load, prefetch, shuffler, splat, store, view, widened

#: The last is torch's, for tensors of bytes. It keeps 15 bits of each weight.
NEAREST, BILINEAR, BICUBIC, LANCZOS, TORCH_BILINEAR = range(5)

#: How many pixels a vector holds.
BLOCK = 16

_BLOCK_BYTES = 4 * BLOCK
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


@helper
def _to_byte(sums):
    return clip(sums >> _BITS, 0, 255)


@subroutine
def _convolve(source, start, stride, width, table, out, to, out_stride, height):
    """Makes `height` rows of `width` pixels, each a weighted sum of the source's rows."""
    entry, last = 0, 4 * (width - BLOCK) if width > BLOCK else 0
    for row in range(height):
        first, count = start + table[u(entry)] * stride, table[u(entry + 1)]
        for x in range(0, 4 * width, _BLOCK_BYTES):
            x = x if x < last else last
            red = green = blue = splat(np.int32(1 << _BITS - 1), BLOCK)
            for tap in range(count):
                pixels = view(load(source, first + tap * stride + x, _BLOCK_BYTES), np.int32)
                weight = table[u(entry + 2 + tap)]
                red += (pixels & 255) * weight
                green += (pixels >> 8 & 255) * weight
                blue += (pixels >> 16 & 255) * weight
            pixels = _to_byte(red) | _to_byte(green) << 8 | _to_byte(blue) << 16
            store(out, to + row * out_stride + x, pixels)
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


@subroutine
def _widen(source, start, stride, height, width, out, to, out_stride):
    """Copies rows with three bytes a pixel to rows with four."""
    for y in range(height):
        row, new_row = start + y * stride, to + y * out_stride
        for x in range(0, width if width >= 8 else 0, 8):
            x = x if x < width - 8 else width - 8
            prefetch(source, row + 3 * x + 6 * stride)
            halves = load(source, row + 3 * x, 16), load(source, row + 3 * x + 8, 16)
            store(out, new_row + 4 * x, widened(halves[0], halves[1]))
        for byte in range(3 * width if width < 8 else 0):
            out[u(new_row + byte + byte // 3)] = source[u(row + byte)]


def scratch_bytes(
    height: int, width: int, new_height: int, new_width: int, pixel_bytes: int
) -> int:
    """Returns the most that `resize` needs: two strips, the first pass and a widened crop."""
    height, width, new_height, new_width = (
        side + BLOCK for side in (height, width, new_height, new_width)
    )
    strips = BLOCK * (width + new_width)
    between = max(height * new_width, new_height * width)
    return 4 * (strips + between + (height * width if pixel_bytes == 3 else 0))


@kernel(
    *(writes("uint8"), INT, reads("int64", 2), INT, INT, INT),
    *(writes("int32"), writes("uint8"), writes("uint8")),
)
def resize(source, pixel_bytes, crops, method, new_height, new_width, table, scratch, out):
    """Resizes crops of a source with three or four bytes a pixel.

    A row of `crops` has an offset, a height, a width, whether the vertical pass is first, and the
    stride between rows.
    `source` is only read. It has the type of `scratch` so that each pass is compiled once.
    """
    for n in range(len(crops)):
        start, height, width = crops[n, 0], crops[n, 1], crops[n, 2]
        pixels, stride = source, crops[n, 4]
        if pixel_bytes == 3:
            wide_stride = 4 * (width + BLOCK)
            wide_start = len(scratch) - wide_stride * (height + BLOCK)
            _widen(source, start, stride, height, width, scratch, wide_start, wide_stride)
            pixels, start, stride = scratch, wide_start, wide_stride
        strip_bytes = _BLOCK_BYTES * (width + BLOCK)
        between = strip_bytes + _BLOCK_BYTES * (new_width + BLOCK)
        for step in range(2):
            is_vertical = crops[n, 3] != step
            target, to = (out, n * (len(out) // len(crops))) if step else (scratch, between)
            columns = width if is_vertical else new_width
            out_stride = 4 * columns if columns > BLOCK else _BLOCK_BYTES
            if is_vertical:
                _weigh(height, new_height, method, table)
                _convolve(pixels, start, stride, width, table, target, to, out_stride, new_height)
                height = new_height
            else:
                _weigh(width, new_width, method, table)
                # Numba would compile the subroutines again for each literal argument.
                zero, rows, row = np.int64(0), np.int64(BLOCK), np.int64(_BLOCK_BYTES)
                for y in range(0, height, BLOCK):
                    y = y if y < height - BLOCK else height - BLOCK if height > BLOCK else 0
                    _transpose(pixels, start + y * stride, stride, rows, width, scratch, zero, row)
                    _convolve(scratch, zero, row, rows, table, scratch, strip_bytes, row, columns)
                    at = to + y * out_stride
                    _transpose(scratch, strip_bytes, row, columns, rows, target, at, out_stride)
                width = new_width
            pixels, start, stride = target, to, out_stride
