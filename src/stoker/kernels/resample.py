# mypy: allow-untyped-defs
"""One pass of Pillow's resize: 22-bit weights, and a result rounded to bytes.

Both passes run down the columns, where whole rows are vectors. The caller transposes between.
"""

import numpy as np

from stoker.kernels.jit import INT, helper, kernel, reads, u, writes

NEAREST, BILINEAR, BICUBIC = range(3)

_BITS = 22


def most_taps(size: int, new_size: int, method: int) -> int:
    return 2 * method * -(-size // new_size) + 1


@helper
def _weight(x, method):
    x = -x if x < 0 else x
    if method == BILINEAR:
        return 1.0 - x if x < 1.0 else 0.0
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2.0 else 0.0


@kernel(INT, INT, writes("int32", 2))
def weigh(size, method, taps):
    """For each new row: its first source row, how many it reads, and their weights."""
    scale = size / len(taps)
    spread = scale if scale > 1.0 else 1.0
    support, inverse = method * spread, 1.0 / spread
    nearest = scale * 0.5
    for row in range(len(taps)):
        if method == NEAREST:
            # Pillow accumulates this, and the rounding shows.
            first = int(nearest)
            taps[row, 0] = first if first < size else 0
            taps[row, 1] = 1
            taps[row, 2] = 1 << _BITS if first < size else 0
            nearest += scale
            continue
        centre = (row + 0.5) * scale
        first, stop = int(centre - support + 0.5), int(centre + support + 0.5)
        first, stop = first if first > 0 else 0, stop if stop < size else size
        total = 0.0
        for x in range(first, stop):
            total += _weight((x - centre + 0.5) * inverse, method)
        taps[row, 0] = first
        taps[row, 1] = stop - first
        for x in range(first, stop):
            weight = _weight((x - centre + 0.5) * inverse, method) / total * (1 << _BITS)
            taps[row, 2 + x - first] = np.int32(weight - 0.5 if weight < 0 else weight + 0.5)


@kernel(reads("uint8", 3), reads("int32", 2), writes("int32"), writes("uint8", 3))
def convolve(source, taps, sums, out):
    count, height, width = out.shape
    for n in range(count):
        for row in range(height):
            first, used = taps[row, 0], taps[row, 1]
            # Two rows a sweep; an odd last one is paired with itself, at no weight.
            for tap in range(0, used, 2):
                paired = tap + 1 < used
                upper, lower = u(first + tap), u(first + tap + paired)
                a, b = taps[row, 2 + tap], taps[row, 2 + tap + paired] * paired
                is_last = tap + 2 >= used
                for x in range(width):
                    total = a * source[u(n), upper, u(x)] + b * source[u(n), lower, u(x)]
                    total = np.int32(total + (sums[u(x)] if tap else 1 << (_BITS - 1)))
                    if is_last:
                        value = np.int32(total >> _BITS)
                        value = value if value > 0 else np.int32(0)
                        out[u(n), u(row), u(x)] = value if value < 255 else np.int32(255)
                    else:
                        sums[u(x)] = total
