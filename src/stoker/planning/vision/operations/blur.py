"""Pillow's Gaussian blur, which is three box blurs in each direction."""

import math

import numpy as np

from stoker.kernels import filters
from stoker.planning.vision.images import Images

#: The kernel's time grows with the radius, and Pillow's does not.
MAX_RADIUS = 16
_PASSES = 3


def gaussian_blur(images: Images, radius: float) -> None:
    """Blurs one image. It matches a Pillow that rounds products and sums separately."""
    size = images.height * images.width
    pixels = np.empty(size + filters.SLACK, np.uint32)
    image = images.pack_into(pixels[:size].reshape(1, images.height, images.width))
    weights = _box_weights(radius)
    line = np.empty(images.width + 2 * (weights[0] + 1) + filters.SLACK, np.uint32)
    shape = images.height, images.width
    filters.box_blur(pixels, *shape, _PASSES, np.array(weights, np.int64), line, pixels.copy())
    images.replace(image)


def _box_weights(sigma: float) -> tuple[int, int, int]:
    """Returns a box's whole radius and two weights (Gwosdek et al., 2011), in Pillow's floats."""
    f32 = np.float32
    variance = f32(sigma) * f32(sigma) / f32(_PASSES)
    length = float(f32(math.sqrt(12.0 * float(variance) + 1.0)))
    whole = math.floor((length - 1.0) / 2.0)
    part = f32(2 * whole + 1) * (f32(whole * (whole + 1)) - f32(3) * variance)
    radius = f32(whole) + part / (f32(6) * (variance - f32((whole + 1) ** 2)))
    inner = int(f32(1 << 24) / (radius * f32(2) + f32(1)))
    return int(radius), inner, ((1 << 24) - (2 * int(radius) + 1) * inner) // 2
