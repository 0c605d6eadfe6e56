# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Stepping over a baseline JPEG's Huffman codes without decoding their values (ITU-T T.81, F.2.2).

A table is given by where the file has its 16 counts of codes, which its symbols follow. Bits are
counted from the start of the scan, whose stuffed bytes have been removed.
"""

import numpy as np

from stoker.kernels.jit import helper, subroutine, u
from stoker.kernels.simd import load_big_endian

#: How many bits one lookup reads, and how many numbers `fill_lookups` writes.
_BITS = 11
LOOKUP_SIZE = 3 << _BITS
#: How many bytes past its position `skip_block` can read.
MAX_BLOCK_BYTES = 272

# A lookup has three parts. From `1 << n` on are the jumps for `n` bits: how many bits all the codes
# in them take with their values, and above those, over how many coefficients they go. Last come
# single codes, with the length and above it the symbol.
_JUMPS = 1 << _BITS
_SINGLES = 2 << _BITS
_END_OF_BLOCK = 256
_NO_JUMP = 1024


@helper
def peek(data, position):
    """Returns at least 57 bits from a position on, the first of them highest."""
    return load_big_endian(data, position >> 3) << u(position & 7)


@subroutine
def fill_lookups(file, table, has_jumps, lookups, start):
    """Returns False if the table has more codes than fit."""
    for bits in range(_BITS + 1 if has_jumps else 0, -1, -1):
        width = _BITS - bits + 1 if bits else _BITS
        first = start + (1 << width if bits else _SINGLES)
        for place in range(1 << width):
            lookups[u(first + place)] = _NO_JUMP << 8 if bits == 1 else 0
        code, at = 0, table + 16
        for length in range(1, width + 1):
            for _ in range(file[table + length - 1]):
                if code >> length:
                    return False
                symbol, spare = np.int64(file[at]), width - length
                size = symbol & 15
                entry, rest = length | symbol << 8, 0
                if bits:
                    entry = length + size | ((symbol >> 4) + 1 if symbol else _END_OF_BLOCK) << 8
                    rest = spare - size if symbol and spare > size else 0
                if not bits or 0 < size <= 10 or symbol in (0, 0xF0):
                    to, later = first + (code << spare), start + (1 << rest)
                    for place in range(1 << spare):
                        more = lookups[u(later + (place & (1 << rest) - 1))] if rest else 0
                        lookups[u(to + place)] = entry + more
                code += 1
                at += 1
            code <<= 1
    return True


@helper
def read_code(file, table, lookups, start, window):
    """Returns the length and the symbol of the code that `window` begins with, or two zeros."""
    entry = np.int64(lookups[u(start + _SINGLES) + (window >> u(64 - _BITS))])
    if entry:
        return entry & 255, entry >> 8
    first, at = 0, table + 16
    for length in range(1, 17):
        place, count = (
            np.int64(window >> u(64 - length)) - first,
            np.int64(file[table + length - 1]),
        )
        if 0 <= place < count:
            return length, np.int64(file[at + place])
        first = first + count << 1
        at += count
    return 0, 0


@helper
def code_for(file, table, symbol):
    """Returns the length and the bits of a symbol's code.

    One that the table lacks gets the code that it has once all symbols are appended, at 16 bits.
    """
    code, at = 0, table + 16
    for length in range(1, 17):
        for _ in range(file[table + length - 1]):
            if file[at] == symbol:
                return length, code
            code += 1
            at += 1
        code <<= 1
    return 16, (code >> 1) + symbol


@helper
def skip_block(data, position, file, table, lookups, start):
    """Returns the position after a block's 63 AC coefficients, or -1 at an unknown code."""
    coefficient = 1
    while coefficient < 64:
        window = peek(data, position)
        for _ in range(3):  # A jump takes at most 21 bits.
            jump = np.int64(lookups[u(start + _JUMPS) + (window >> u(64 - _BITS))])
            reached = coefficient + (jump >> 8)
            if reached >= 64:
                break
            coefficient = reached
            position += jump & 63
            window <<= u(jump & 63)
        else:
            continue
        if reached == 64 or _END_OF_BLOCK <= reached < _END_OF_BLOCK + 64:
            return position + (jump & 63)
        # The block ends inside this jump, or its first code is long or unusual.
        length, symbol = read_code(file, table, lookups, start, peek(data, position))
        if not length:
            return -1
        position += length + (symbol & 15)
        coefficient += (symbol >> 4) + 1 if symbol & 15 or symbol == 0xF0 else 64
    return position
