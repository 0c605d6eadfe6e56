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


def _emit(source, windows, form, table, fill, columns, out, out_pixel, out_channel):
    """Look each byte up in its channel's 256 entries of `table`, and write it to `out`."""
    row_stride, pixel_stride, channel_stride = form[0], form[1], u(form[2])
    frame_height, frame_width, border = form[3], form[4], form[5]
    height, width, channels = form[6], form[7], form[8]
    step, plane = u(out_pixel), u(out_channel)
    for n in range(len(windows)):
        for x in range(width):
            column = _fold(windows[n, 2] + x * windows[n, 4], frame_width, border)
            columns[u(x)] = -1 if column < 0 else column * pixel_stride
        for y in range(height):
            row = _fold(windows[n, 1] + y * windows[n, 3], frame_height, border)
            start = windows[n, 0] + row * row_stride
            to = u(n * height * width * channels + y * width * out_pixel)
            for x in range(width):
                column = columns[u(x)]
                if (row | column) < 0:
                    out[to] = fill[0]
                    if channels == 3:
                        out[to + plane] = fill[1]
                        out[to + plane + plane] = fill[2]
                else:
                    at = u(start + column)
                    out[to] = table[source[at]]
                    if channels == 3:
                        at += channel_stride
                        green, blue = source[at], source[at + channel_stride]
                        out[to + plane] = table[u(256) + green]
                        out[to + plane + plane] = table[u(512) + blue]
                to += step


#: By the size of an output element, whose bits are all that matters.
emit = {
    bits // 8: Kernel(
        _emit,
        *(reads("uint8"), reads("int64", 2), reads("int64")),
        *(reads(f"uint{bits}"), reads(f"uint{bits}"), writes("int64"), writes(f"uint{bits}")),
        *(INT, INT),
    )
    for bits in (8, 16, 32, 64)
}


@kernel(reads("uint8"), reads("int64", 2), INT, writes("uint32", 3))
def pack(source, walks, channel_stride, out):
    """Copy to four bytes a pixel. A walk is a first offset and the two strides, of any sign."""
    count, height, width = out.shape
    second = u(channel_stride)
    for n in range(count):
        first, down, across = walks[n, 0], walks[n, 1], walks[n, 2]
        # In strips, so that a transposing walk comes back to lines that are still in the cache.
        for left in range(0, width, 128):
            right = left + 128 if left + 128 < width else width
            for y in range(height):
                at = first + y * down + left * across
                for x in range(left, right):
                    red = u(at)
                    green, blue = source[red + second], source[red + second + second]
                    out[u(n), u(y), u(x)] = source[red] | green << 8 | blue << 16
                    at += across
