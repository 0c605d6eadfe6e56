# mypy: allow-untyped-defs
"""Cutting a rectangle of MCUs out of a baseline JPEG's scan, as the scan of a smaller JPEG.

Stepping over a block costs a fifth of decoding it. The blocks that are kept are copied bit for
bit, except that a row's first DC values, which are differences, are written again.

An index spares the stepping. For every few MCUs of each row it has an entry point: the position of
their first bit, and the three DC values before them, in one word.
"""

import numpy as np

from stoker.kernels import huffman
from stoker.kernels.huffman import LOOKUP_SIZE, MAX_BLOCK_BYTES, peek
from stoker.kernels.jit import INT, helper, kernel, reads, subroutine, u, writes
from stoker.kernels.simd import load, load_big_endian, store, store_big_endian

#: A DC value has this many sizes.
DC_SYMBOLS = 12
#: How many bytes a row's new DC values and the scan's end may add.
BYTES_A_ROW = 16
#: How many more bytes than the file has `data` must hold.
SLACK = MAX_BLOCK_BYTES + 16

#: What `splice` does with its index.
NO_INDEX, FILLS_INDEX, USES_INDEX = range(3)

_END_OF_IMAGE = 0xD9
_DC_BITS = 12
_POSITION_BITS = 64 - 3 * _DC_BITS


@helper
def _lacks_ff(word):
    """Returns whether none of eight bytes is 0xFF."""
    return not (~word - u(0x0101_0101_0101_0101)) & word & u(0x8080_8080_8080_8080)


@subroutine
def _unstuff(file, at, data):
    """Copies a scan without the 0 after each 0xFF. Returns its length, or 0 unless EOI ends it."""
    size = 0
    while at + 1 < len(file):
        if at + 8 < len(file) and _lacks_ff(load_big_endian(file, at)):
            store(data, size, load(file, at, 8))
            at += 8
            size += 8
            continue
        data[size] = file[at]
        if file[at] == 0xFF and file[at + 1]:
            return size if file[at + 1] == _END_OF_IMAGE else 0
        at += 2 if file[at] == 0xFF else 1
        size += 1
    return 0


@kernel(reads("uint8"), writes("int64"))
def count_markers(scan, count):
    """Counts each 0xFF that no 0 follows."""
    total = 0
    for at in range(len(scan) - 1):
        total += (scan[u(at)] == 0xFF) & (scan[u(at + 1)] != 0)
    count[0] = total


@subroutine
def _stuff(data, size, out):
    """Copies a scan with a 0 after each 0xFF, and EOI at its end. Returns the new length."""
    at = to = np.int64(0)
    while at < size:
        if at + 8 <= size and _lacks_ff(load_big_endian(data, at)):
            store(out, to, load(data, at, 8))
            at += 8
            to += 8
            continue
        out[to] = data[at]
        out[to + 1] = 0
        to += 2 if data[at] == 0xFF else 1
        at += 1
    out[to] = 0xFF
    out[to + 1] = _END_OF_IMAGE
    return to + 2


@helper
def _write(out, position, window):
    """Writes the first 56 bits of `window` from a position on, and more after them."""
    before = u(out[u(position >> 3)] & 0xFF00 >> (position & 7))
    store_big_endian(out, position >> 3, before << u(56) | window >> u(position & 7))


@subroutine
def _copy(data, start, stop, out, position):
    """Appends a range of bits, and returns the new position."""
    for at in range(start, stop, 56):
        _write(out, position + at - start, peek(data, at))
    return position + stop - start


@helper
def _entry_point(position, state):
    """Returns a position and the DC values as one word, or -1 if they do not fit."""
    word = position
    for component in range(3):
        value = state[1 + component] + (1 << _DC_BITS - 1)
        if value >> _DC_BITS or position >> _POSITION_BITS - 1:
            return -1
        word = word << _DC_BITS | value
    return word


@helper
def _enter(word, state):
    """Sets the DC values from an entry point, and returns its position."""
    for component in range(2, -1, -1):
        state[1 + component] = (word & (1 << _DC_BITS) - 1) - (1 << _DC_BITS - 1)
        word >>= _DC_BITS
    return word


@kernel(
    *(reads("uint8"), INT, reads("int64", 2), reads("int64"), writes("int64", 2)),
    *(writes("uint32"), writes("int64"), writes("uint8"), writes("uint8"), writes("uint8")),
)
def splice(file, scan, blocks, rectangle, index, lookups, state, data, kept, out):
    """Writes the new scan to `out`, and its length to `state[0]`; or leaves that 0.

    `blocks` has the component, the DC table and the AC table of each block of an MCU. `rectangle`
    has how many MCUs a row has; the left, top, right and bottom of those to keep; what to do with
    `index`; and how many MCUs lie between its entry points. `state` is seven zeros.
    `lookups`, with room for two a component, `data` and `kept` are scratch.
    """
    per_row, left, top = rectangle[0], rectangle[1], rectangle[2]
    right, bottom, mode, step = rectangle[3], rectangle[4], rectangle[5], rectangle[6]
    slots = 0  # Two bits for each component: the one whose lookups it shares.
    for block in range(len(blocks)):
        component, before = blocks[block, 0], block - 1 if block else 0
        if (
            block
            and blocks[block, 1] == blocks[before, 1]
            and blocks[block, 2] == blocks[before, 2]
        ):
            slots |= (slots >> 2 * blocks[before, 0] & 3) << 2 * component
            continue
        slots |= component << 2 * component
        for is_ac in range(2):
            start = (2 * component + is_ac) * LOOKUP_SIZE
            if not huffman.fill_lookups(file, blocks[block, 1 + is_ac], is_ac, lookups, start):
                return
    size = _unstuff(file, scan, data)
    position = copied = written = np.int64(0)
    last_entry = (right - 1) // step * step
    for row in range(
        top if mode == USES_INDEX else 0, len(index) if mode == FILLS_INDEX else bottom
    ):
        column = left // step * step if mode == USES_INDEX else 0
        stop = right if mode == USES_INDEX or (mode == NO_INDEX and row + 1 == bottom) else per_row
        must_enter = mode == USES_INDEX
        while column < stop:
            if must_enter:
                position = _enter(index[row, column // step], state)
                if not (copied if column > left else 0) <= position <= 8 * size:
                    return
            elif mode == FILLS_INDEX and column % step == 0:
                index[row, column // step] = _entry_point(position, state)
                if index[row, column // step] < 0:
                    return
            is_kept = top <= row < bottom and left <= column < right
            for block in range(len(blocks)):
                component = blocks[block, 0]
                start = 2 * (slots >> 2 * component & 3) * LOOKUP_SIZE
                window = peek(data, position)
                length, bits = huffman.read_code(file, blocks[block, 1], lookups, start, window)
                if not length or bits >= DC_SYMBOLS:
                    return
                change = np.int64(window << u(length) >> u(1) >> u(63 - bits))
                change -= (1 << bits) - 1 if 2 * change < 1 << bits else 0
                # After the first come each component's DC value, and then its last kept one.
                state[1 + component] += change
                if is_kept and column == left:
                    if block:
                        written = _copy(data, copied, position, kept, written)
                    change = state[1 + component] - state[4 + component]
                    needed = 0
                    while (change if change > 0 else -change) >> needed:
                        needed += 1
                    code_length, code = huffman.code_for(file, blocks[block, 1], needed)
                    if code >> code_length or needed >= DC_SYMBOLS:
                        return
                    code = code << needed | change - (change < 0) & (1 << needed) - 1
                    _write(kept, written, u(code) << u(64 - code_length - needed))
                    written += code_length + needed
                    copied = position + length + bits
                if is_kept:
                    state[4 + component] = state[1 + component]
                position += length + bits
                start += LOOKUP_SIZE
                position = huffman.skip_block(
                    data, position, file, blocks[block, 2], lookups, start
                )
                if not 0 <= position <= 8 * size:
                    return
            if is_kept and column + 1 == right:
                written = _copy(data, copied, position, kept, written)
            # The rest of a row is copied, so only its end has to be found.
            must_enter = mode == USES_INDEX and column == left and last_entry > column + 1
            column = last_entry if must_enter else column + 1
    if mode == FILLS_INDEX and 8 * size - position >= 8:
        return
    _write(kept, written, ~u(0))
    state[0] = _stuff(kept, written + 7 >> 3, out)
