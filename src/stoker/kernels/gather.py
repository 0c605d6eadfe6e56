# mypy: allow-untyped-defs
"""Reading windows of images: cropped, flipped and padded on the way.

`source` is flat bytes. A window is a row of `windows`: the offset of its frame, and then its first
row, first column, row step and column step within that frame. Outside the frame lies the border.
"""

from stoker.kernels.jit import INT, Kernel, helper, kernel, reads, u, writes

CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


@helper
def _fold(place, size, border):
    """Where in the frame a place's pixel comes from; -1 for the fill."""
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


def _emit(source, windows, form, table, rows, columns, out, out_pixel, out_channel):
    """Look each byte up in its channel's 256 entries of `table`, and write it to `out`.

    `form` has the source's strides, the frame's size, the border, the window's shape and the fill.
    """
    row_stride, pixel_stride, channel_stride = form[0], form[1], form[2]
    frame_height, frame_width, border = form[3], form[4], form[5]
    height, width, channels = form[6], form[7], form[8]
    for n in range(len(windows)):
        top, left, down, across = windows[n, 1], windows[n, 2], windows[n, 3], windows[n, 4]
        # The columns from `first` to `stop` are read, and the others filled.
        first, stop = width, 0
        for x in range(width):
            column = _fold(left + x * across, frame_width, border)
            columns[u(x)] = column * pixel_stride if column >= 0 else 0
            if column >= 0:
                first, stop = x if x < first else first, x + 1
        for y in range(height):
            row = _fold(top + y * down, frame_height, border)
            rows[u(y)] = windows[n, 0] + row * row_stride if row >= 0 else -1
        is_inside = 0 <= left < frame_width and 0 <= left + (width - 1) * across < frame_width
        leftmost, step = left * pixel_stride, across * pixel_stride
        # A plane at a time: one stream of stores is quicker than three.
        for channel in range(channels):
            entries = table[channel]
            fill = entries[form[9 + channel]] if border == CONSTANT else entries[0]
            plane = n * height * width * channels + channel * out_channel
            for y in range(height):
                to, start = plane + y * width * out_pixel, rows[u(y)] + channel * channel_stride
                if rows[u(y)] < 0:
                    for x in range(width):
                        out[u(to + x * out_pixel)] = fill
                elif out_pixel == 1 and is_inside:
                    for x in range(width):
                        out[u(to + x)] = entries[source[u(start + leftmost + x * step)]]
                elif out_pixel == 1:
                    for x in range(width):
                        out[u(to + x)] = entries[source[u(start + columns[u(x)])]]
                else:
                    for x in range(width):
                        out[u(to + x * out_pixel)] = entries[source[u(start + columns[u(x)])]]
            x = 0 if first else stop
            while x < width:
                for y in range(height):
                    out[u(plane + (y * width + x) * out_pixel)] = fill
                x = stop if x + 1 == first and stop else x + 1


#: By the size of an output element, whose bits are all that matters.
emit = {
    bits // 8: Kernel(
        _emit,
        *(reads("uint8"), reads("int64", 2), reads("int64")),
        *(reads(f"uint{bits}", 2), writes("int64"), writes("int64"), writes(f"uint{bits}")),
        *(INT, INT),
    )
    for bits in (8, 16, 32, 64)
}


@kernel(reads("uint8"), reads("int64", 2), INT, writes("uint32", 3))
def pack(source, walks, channel_stride, out):
    """Copy to four bytes a pixel, of which the last means nothing.

    A walk is a first offset and the two strides, of any sign.
    """
    count, height, width = out.shape
    for n in range(count):
        first, down, across = walks[n, 0], walks[n, 1], walks[n, 2]
        # In strips, so that a transposing walk comes back to lines that are still in the cache.
        for left in range(0, width, 64):
            right = left + 64 if left + 64 < width else width
            for y in range(height):
                at = first + y * down
                last = at + (right - 1 if across > 0 else left) * across
                if channel_stride == 1 and last + 3 < len(source):
                    for x in range(left, right):
                        red = u(at + x * across)
                        # The compiler makes one load of the four.
                        low = source[red] | source[red + u(1)] << 8
                        high = source[red + u(2)] << 16 | source[red + u(3)] << 24
                        out[u(n), u(y), u(x)] = low | high
                else:
                    for x in range(left, right):
                        red, gap = u(at + x * across), u(channel_stride)
                        green, blue = source[red + gap], source[red + gap + gap]
                        out[u(n), u(y), u(x)] = source[red] | green << 8 | blue << 16
