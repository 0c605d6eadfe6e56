# mypy: allow-untyped-defs
"""Reading windows of images, cropped, flipped and padded on the way, as four bytes a pixel."""

import numpy as np

from stoker.kernels.jit import helper, kernel, reads, u, writes
from stoker.kernels.output import normalise_one
from stoker.kernels.simd import convert, load, prefetch, shuffler, splat, store, view, widened

CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)

# Pillow's fourth byte. `getcolors` reads it too.
_OPAQUE = 0xFF00_0000

_reversed = shuffler(range(7, -1, -1))


@helper
def _fold(place, size, border):
    """Returns where in the frame a place's pixel comes from, or -1 for the fill."""
    if 0 <= place < size:
        return place
    if border == CONSTANT:
        return -1
    if border == EDGE or size == 1:
        return 0 if place < 0 else size - 1
    repeats_edge = border - REFLECT
    period = 2 * (size - 1 + repeats_edge)
    place %= period
    return place if place < size else period - repeats_edge - place


@kernel(
    *(reads("uint8"), reads("int64", 2), reads("int64"), writes("int64"), writes("uint32", 3)),
    *(reads("float32", 2), writes("uint32")),
)
def pack(source, windows, layout, columns, out, terms, floats):
    """Copies each window from the flat bytes of `source`. Grey fills all three channels.

    A row of `windows` has the offset of a frame, and the window's first row, first column, row step
    and column step in that frame. `layout` has the source's three strides, the frame's size, the
    kind of border that lies outside it, and the fill. `columns` is scratch.

    With any `terms`, each image goes on to `floats` while it is in the cache, and `out` holds one.
    """
    row_stride, pixel_stride, gap = layout[0], layout[1], layout[2]
    frame_height, frame_width, border = layout[3], layout[4], layout[5]
    fill = np.uint32(layout[6] | _OPAQUE)
    count, height, width = len(windows), out.shape[1], out.shape[2]
    has_vectors = pixel_stride == 1 or (pixel_stride == 3 and gap == 1)
    has_vectors |= pixel_stride == 4 and gap <= 1
    for n in range(count):
        place = 0 if len(terms) else n
        left, across = windows[n, 2], windows[n, 4]
        # The columns from `first` to `stop` lie in the frame, and are read eight at a time.
        first = -left if across > 0 else left - frame_width + 1
        stop = first + frame_width if first + frame_width < width else width
        first = first if first > 0 else 0
        for x in range(width):
            columns[u(x)] = _fold(left + x * across, frame_width, border)
        for y in range(height):
            row = _fold(windows[n, 1] + y * windows[n, 3], frame_height, border)
            if n + 1 < count:  # The images of a batch lie far apart.
                for channel in range(3 if gap > 1 else 1):
                    ahead = windows[n + 1, 0] + y * row_stride + channel * gap
                    prefetch(source, ahead)
                    prefetch(source, ahead + row_stride // 2)
            start, to = windows[n, 0] + row * row_stride, (place * height + y) * width
            end = start + (left + (stop - 1 if across > 0 else first) * across + 1) * pixel_stride
            is_quick = has_vectors and stop - first >= 8 and row >= 0 and end <= len(source)
            if is_quick and border == CONSTANT and first <= 8 and width - stop <= 8:
                store(out, to, splat(fill, 8))
                store(out, to + width - 8, splat(fill, 8))
            else:
                x = stop if is_quick and not first else 0
                while x < width:
                    pixel = fill
                    if row >= 0 and columns[u(x)] >= 0:
                        at = start + columns[u(x)] * pixel_stride
                        green, blue = source[u(at + gap)], source[u(at + 2 * gap)]
                        pixel = np.uint32(source[u(at)] | green << 8 | blue << 16 | _OPAQUE)
                    out[u(place), u(y), u(x)] = pixel
                    x = stop if is_quick and x + 1 == first else x + 1
            x = first if is_quick else stop
            while x < stop:
                x = x if x < stop - 8 else stop - 8
                at = start + (left + x if across > 0 else left - x - 7) * pixel_stride
                if pixel_stride == 4:
                    pixels = view(load(source, at, 32), np.uint32)
                    pixels = pixels if gap else (pixels & 255) * 0x010101
                elif pixel_stride == 3:
                    prefetch(source, at + 6 * row_stride)  # A cached photo's rows lie apart too.
                    both = widened(load(source, at, 16), load(source, at + 8, 16))
                    pixels = view(both, np.uint32)
                else:
                    pixels = convert(load(source, at, 8), np.uint32)
                    pixels = pixels | convert(load(source, at + gap, 8), np.uint32) << 8
                    pixels = pixels | convert(load(source, at + 2 * gap, 8), np.uint32) << 16
                store(out, to + x, (pixels if across > 0 else _reversed(pixels, pixels)) | _OPAQUE)
                x += 8
        size = height * width
        normalise_one(out, place * size, size, terms, floats, n * size * len(terms))
