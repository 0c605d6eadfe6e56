# mypy: allow-untyped-defs
"""Pillow's affine transform, on four bytes a pixel. A matrix maps new places to old."""

import numpy as np

from stoker.kernels.jit import INT, helper, kernel, reads, u, writes

_ARGUMENTS = reads("uint32", 3), reads("float64", 2), INT, writes("uint32", 3)

#: Beyond this Pillow leaves its 16.16 fixed point, which `nearest` follows.
LARGEST_SIDE = 8192


@helper
def _floor(value):
    whole = np.int64(value)
    return whole - (whole > value)


@helper
def _fixed(value):
    return _floor(value * 65536.0 + 0.5)


@kernel(*_ARGUMENTS)
def nearest(source, matrices, fill, out):
    count, height, width = source.shape
    for n in range(count):
        a, b, d, e = matrices[n, 0], matrices[n, 1], matrices[n, 3], matrices[n, 4]
        x0 = _fixed(matrices[n, 2] + a * 0.5 + b * 0.5)
        y0 = _fixed(matrices[n, 5] + d * 0.5 + e * 0.5)
        xx, xy, yx, yy = _fixed(a), _fixed(b), _fixed(d), _fixed(e)
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                column, row = u((x0 + x * xx + y * xy) >> 16), u((y0 + x * yx + y * yy) >> 16)
                inside = column < u(width) and row < u(height)
                out[u(n), u(y), u(x)] = source[u(n), row, column] if inside else fill


@helper
def _between(left, right, shift, part):
    low = np.int64(left >> shift & 255)
    return low + (np.int64(right >> shift & 255) - low) * part


@kernel(*_ARGUMENTS)
def bilinear(source, matrices, fill, out):
    count, height, width = source.shape
    for n in range(count):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                across = matrices[n, 0] * (x + 0.5) + matrices[n, 1] * (y + 0.5) + matrices[n, 2]
                down = matrices[n, 3] * (x + 0.5) + matrices[n, 4] * (y + 0.5) + matrices[n, 5]
                pixel = fill
                if 0.0 <= across < width and 0.0 <= down < height:
                    column, row = _floor(across - 0.5), _floor(down - 0.5)
                    dx, dy = across - 0.5 - column, down - 0.5 - row
                    left, right = u(column + (column < 0)), u(column + (column + 1 < width))
                    top, bottom = u(row + (row < 0)), u(row + (row + 1 < height))
                    pixel = 0
                    for shift in range(0, 24, 8):
                        upper = _between(source[n, top, left], source[n, top, right], shift, dx)
                        lower = _between(
                            source[n, bottom, left], source[n, bottom, right], shift, dx
                        )
                        pixel |= np.int64(upper + (lower - upper) * dy) << shift
                out[u(n), u(y), u(x)] = pixel
