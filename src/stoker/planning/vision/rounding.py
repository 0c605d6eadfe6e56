"""Finding out whether the installed Pillow was compiled with fused multiply-add.

Compilers for ARM turn `a + b * c` into one instruction, which rounds once and not twice. That
changes a pixel so rarely that a comparison on a few random images would miss it.
"""

import functools
from typing import Literal

import numpy as np
from PIL import Image

from stoker.transport.segments import Bytes

Rounding = Literal["separate", "fused"]

# One that interpolates and one that extrapolates. For each, the two roundings differ.
_FACTORS = 0.6, 1.1


@functools.cache
def of_pillow() -> Rounding | None:
    """How `Image.blend` rounds, from every pair of bytes. None if it is neither way."""
    bases, values = np.indices((256, 256), np.uint8)
    pair = Image.fromarray(bases), Image.fromarray(values)
    blends = {factor: np.asarray(Image.blend(*pair, factor)) for factor in _FACTORS}
    kinds: tuple[Rounding, ...] = "separate", "fused"
    for kind in kinds:
        if all(np.array_equal(blend(bases, values, f, kind), blends[f]) for f in _FACTORS):
            return kind
    return None


def blend(bases: Bytes, values: Bytes, factor: float, rounding: Rounding) -> Bytes:
    """What `Image.blend` gives. In double precision, the product and the sum are exact."""
    product = float(np.float32(factor)) * (values.astype(np.float64) - bases)
    if rounding == "separate":
        product = product.astype(np.float32).astype(np.float64)
    return (bases + product).astype(np.float32).clip(0, 255).astype(np.uint8)
