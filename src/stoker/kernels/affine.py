# mypy: allow-untyped-defs
"""Pillow's affine transform, on four bytes a pixel. A matrix maps new places to old."""

import numpy as np

from stoker.kernels.jit import INT, helper, kernel, reads, u, writes
from stoker.kernels.simd import clip, convert, load, store, view

_ARGUMENTS = reads("uint32", 3), reads("float64", 2), INT, writes("uint32", 3)


@helper
def _floor(value):
    whole = np.int64(value)
    return whole - (whole > value)


@helper
def _fixed(value):
    return _floor(value * 65536.0 + 0.5)


@kernel(*_ARGUMENTS)
def nearest(source, matrices, fill, out):
    """Walks in 16.16 fixed point where Pillow does, and otherwise adds up doubles."""
    count, height, width = source.shape
    for n in range(count):
        a, b, c = matrices[n, 0], matrices[n, 1], matrices[n, 2]
        d, e, f = matrices[n, 3], matrices[n, 4], matrices[n, 5]
        is_fixed = b != 0 or d != 0
        for corner in range(4):
            x, y = corner % 2 * out.shape[2], corner // 2 * out.shape[1]
            is_fixed &= -32768 < x * a + y * b + c < 32768 and -32768 < x * d + y * e + f < 32768
        if is_fixed:
            x0, y0 = _fixed(c + a * 0.5 + b * 0.5), _fixed(f + d * 0.5 + e * 0.5)
            xx, xy, yx, yy = _fixed(a), _fixed(b), _fixed(d), _fixed(e)
            for y in range(out.shape[1]):
                for x in range(out.shape[2]):
                    column, row = u((x0 + x * xx + y * xy) >> 16), u((y0 + x * yx + y * yy) >> 16)
                    inside = column < u(width) and row < u(height)
                    out[u(n), u(y), u(x)] = source[u(n), row, column] if inside else fill
            continue
        left, top = c + b * 0.5 + a * 0.5, f + e * 0.5 + d * 0.5
        for y in range(out.shape[1]):
            across, down = left, top
            for x in range(out.shape[2]):
                pixel = fill
                if 0.0 <= across < width and 0.0 <= down < height:
                    pixel = source[u(n), u(int(down)), u(int(across))]
                out[u(n), u(y), u(x)] = pixel
                across += a
                down += d
            left += b
            top += e


@helper
def _channels(source, at):
    return convert(convert(view(load(source, at, 1), np.uint8), np.int32), np.float64)


@helper
def _within(place, size):
    return 0 if place < 0 else place if place < size else size - 1


@helper
def _cubic(a, b, c, d, part):
    third = (a - b) * 2 + c - d + (b - a - c + d) * part
    return b + (c - a + third * part) * part


@helper
def _cubic_row(source, start, x0, x1, x2, x3, part):
    second = _channels(source, start + x1)
    if not part:
        return second
    first, third = _channels(source, start + x0), _channels(source, start + x2)
    return _cubic(first, second, third, _channels(source, start + x3), part)


@kernel(INT, *_ARGUMENTS)
def interpolate(is_cubic, source, matrices, fill, out):
    """Interpolates in double precision, from 2×2 pixels or from 4×4."""
    count, height, width = source.shape
    for n in range(count):
        a, b, c = matrices[n, 0], matrices[n, 1], matrices[n, 2]
        d, e, f = matrices[n, 3], matrices[n, 4], matrices[n, 5]
        top = n * height
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                across = a * (x + 0.5) + b * (y + 0.5) + c
                down = d * (x + 0.5) + e * (y + 0.5) + f
                if not (0.0 <= across < width and 0.0 <= down < height):
                    out[u(n), u(y), u(x)] = fill
                    continue
                column, row = _floor(across - 0.5), _floor(down - 0.5)
                dx, dy = across - 0.5 - column, down - 0.5 - row
                x1, x2 = _within(column, width), _within(column + 1, width)
                y1 = (top + _within(row, height)) * width
                y2 = (top + _within(row + 1, height)) * width
                if is_cubic:
                    x0, x3 = _within(column - 1, width), _within(column + 2, width)
                    pixel = _cubic_row(source, y1, x0, x1, x2, x3, dx)
                    if dy:  # A shear or a shift along one axis has none.
                        y0 = (top + _within(row - 1, height)) * width
                        y3 = (top + _within(row + 2, height)) * width
                        upper = _cubic_row(source, y0, x0, x1, x2, x3, dx)
                        lower = _cubic_row(source, y2, x0, x1, x2, x3, dx)
                        lowest = _cubic_row(source, y3, x0, x1, x2, x3, dx)
                        pixel = _cubic(upper, pixel, lower, lowest, dy)
                else:
                    upper, lower = _channels(source, y1 + x1), _channels(source, y2 + x1)
                    upper += (_channels(source, y1 + x2) - upper) * dx
                    lower += (_channels(source, y2 + x2) - lower) * dx
                    pixel = upper + (lower - upper) * dy
                levels = clip(convert(pixel, np.int32), 0, 255)
                store(out, (n * out.shape[1] + y) * out.shape[2] + x, convert(levels, np.uint8))
