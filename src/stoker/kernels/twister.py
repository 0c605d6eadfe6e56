"""The first words of many newly seeded Mersenne Twisters (Matsumoto and Nishimura, 1998)."""

from typing import Any

import numpy as np

from stoker.kernels.jit import kernel, reads, u, writes

_SHIFT = 397
#: Later words depend on words that have been twisted already.
MOST_WORDS = 624 - _SHIFT - 1


@kernel(reads("uint32"), writes("uint32", 2), writes("uint32"))
def first_words(seeds: Any, out: Any, word: Any) -> None:
    """Fill a row of `out` with each twister's next word, not yet tempered. `word` is scratch."""
    rows, count = out.shape
    for n in range(u(count)):
        word[n] = seeds[n]
    for place in range(_SHIFT + rows):
        if place >= _SHIFT:
            far = out[place - _SHIFT]
            for n in range(u(count)):
                far[n] ^= word[n]
        step = np.uint32(place + 1)
        if place < rows:
            near = out[place]
            for n in range(u(count)):
                near[n] = word[n]
        for n in range(u(count)):
            word[n] = np.uint32(word[n] ^ (word[n] >> 30)) * np.uint32(1812433253) + step
        if place < rows:
            for n in range(u(count)):
                mixed = (near[n] & 0x80000000) | (word[n] & 0x7FFFFFFF)
                near[n] = (mixed >> 1) ^ ((mixed & 1) * 0x9908B0DF)
