"""Operations on each pixel's colour: those of `ImageEnhance` and `ImageOps`, and the hue."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kernels import colour, filters
from stoker.planning.refusals import NoPlan
from stoker.planning.vision import rounding
from stoker.planning.vision.images import Images, PerImage
from stoker.transport.segments import Bytes


def check_blending() -> None:
    """Raises `NoPlan` if `enhance`, `blend` and `sharpen` cannot match the installed Pillow."""
    if rounding.of_pillow() is None:
        raise NoPlan("the installed Pillow blends with an unknown rounding")


def enhance(images: Images, step: PerImage, factor: PerImage) -> None:
    """Changes brightness, contrast, saturation or hue. A step is the kernels' constant for one."""
    pixels = images.writable().reshape(images.count, -1)
    steps = images.table(step).ravel()
    factors = images.table(factor, dtype=np.float64).ravel()
    is_mixed = type(step) is not int
    if is_mixed or step != colour.HUE:
        colour.enhance(pixels, steps, factors, rounding.of_pillow() == "fused")
    if colour.HUE in steps if is_mixed else step == colour.HUE:
        colour.turn_hue(pixels, steps, factors)
    if not is_mixed and step != colour.SATURATION:
        images.info = {}


def blend(images: Images, bases: Images, factor: PerImage) -> None:
    """Does what `Image.blend(bases, images, factor)` does."""
    rows = bases.packed().reshape(bases.count, -1).view(np.uint8)
    factors = images.table(factor, dtype=np.float64).ravel()
    colour.blend(rows, _bytes(images), factors, rounding.of_pillow() == "fused")
    images.info = bases.info


def smooth(images: Images) -> None:
    source = images.packed()
    out = source.copy()
    filters.smooth(source.view(np.uint8), out.view(np.uint8))
    images.replace(out)


def sharpen(images: Images, factor: PerImage) -> None:
    images.writable()  # Or each of the two would decode the file.
    smooth(smoothed := copy.copy(images))
    blend(images, smoothed, factor)


def to_grey(images: Images) -> None:
    """Keeps the number of channels."""
    if images.channels == 3:
        colour.to_grey(images.writable().reshape(images.count, -1))


def autocontrast(images: Images) -> None:
    _spread_levels(images, equalises=False)


def equalize(images: Images) -> None:
    _spread_levels(images, equalises=True)


def invert(images: Images) -> None:
    levels = _bytes(images)
    levels ^= 255


def posterize(images: Images, bits: PerImage) -> None:
    levels = _bytes(images)
    levels &= (0xFF00 >> images.table(bits)).astype(np.uint8)


def solarize(images: Images, threshold: PerImage) -> None:
    levels = _bytes(images)
    least: NDArray[Any] = np.ceil(images.table(threshold, dtype=np.float64))
    flips = (least < 256).astype(np.uint8) * np.uint8(255)
    levels ^= (levels >= least.clip(0, 255).astype(np.uint8)).view(np.uint8) * flips


def _spread_levels(images: Images, *, equalises: bool) -> None:
    pixels = images.writable().reshape(images.count, -1)
    colour.spread_levels(pixels, equalises, np.empty((3, 256), np.uint32))


def _bytes(images: Images) -> Bytes:
    """Returns a row of bytes for each image, to be changed in place."""
    return images.writable().reshape(images.count, -1).view(np.uint8)
