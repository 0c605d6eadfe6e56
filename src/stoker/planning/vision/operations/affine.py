"""Pillow's affine transform and rotation."""

import math
from collections.abc import Sequence

import numpy as np

from stoker.kernels import affine, resample
from stoker.planning.refusals import NoPlan
from stoker.planning.vision import rounding
from stoker.planning.vision.images import Images, PerImage

#: The six numbers that map a new place to an old one.
Matrix = Sequence[float]


def check_method(method: int) -> None:
    """Raises `NoPlan` if this interpolation cannot match the installed Pillow."""
    if method == resample.LANCZOS:
        raise NoPlan("Pillow has Lanczos interpolation only for resizing")
    if method != resample.NEAREST and rounding.of_pillow() != "separate":
        raise NoPlan("the installed Pillow fuses multiplication and addition, which shows here")


def transform(
    images: Images,
    matrices: Sequence[Matrix],
    method: int,
    fill: int,
    size: tuple[int, int] | None = None,
) -> None:
    """Applies a matrix to each image. `size` is the new height and width."""
    out = np.empty((images.count, *(size or (images.height, images.width))), np.uint32)
    arguments = images.packed(), np.array(matrices, np.float64), fill, out
    if method == resample.NEAREST or all(map(_is_whole_shift, matrices)):
        affine.nearest(*arguments)
    else:
        affine.interpolate(method == resample.BICUBIC, *arguments)
    images.replace(out)


def rotate(
    images: Images,
    degrees: PerImage,
    method: int,
    fill: int,
    centre: Sequence[float] | None = None,
    *,
    expand: bool = False,
) -> None:
    """Does what `Image.rotate` does. With `expand`, there must be only one image."""
    angles = degrees.tolist() if type(degrees) is np.ndarray else [degrees]
    placed = [_place(angle, images.height, images.width, centre, expand) for angle in angles]
    transform(images, [matrix for matrix, _ in placed], method, fill, placed[0][1])


def _is_whole_shift(matrix: Matrix) -> bool:
    a, b, c, d, e, f = matrix
    return a == e == 1 and b == d == c % 1 == f % 1 == 0


def _place(
    degrees: float, height: int, width: int, centre: Sequence[float] | None, expand: bool
) -> tuple[Matrix, tuple[int, int]]:
    """Returns the matrix and the new size, rounded at the steps at which Pillow rounds them."""
    degrees %= 360.0
    cos = round(math.cos(math.radians(degrees)), 15)
    sin = round(math.sin(math.radians(degrees)), 15)
    x, y = centre or (width / 2, height / 2)
    c = cos * -x + -sin * -y + x
    f = sin * -x + cos * -y + y
    if expand:
        corners = [(x, y) for x in (0, width) for y in (0, height)]
        xs = [cos * x + -sin * y + c for x, y in corners]
        ys = [sin * x + cos * y + f for x, y in corners]
        new_height, new_width = (math.ceil(max(v)) - math.floor(min(v)) for v in (ys, xs))
        if degrees in (90, 270) and not centre:
            new_height = width
            new_width = height
        x, y = (width - new_width) / 2, (height - new_height) / 2
        c = cos * x + -sin * y + c
        f = sin * x + cos * y + f
        height, width = new_height, new_width
    return (cos, -sin, c, sin, cos, f), (height, width)
