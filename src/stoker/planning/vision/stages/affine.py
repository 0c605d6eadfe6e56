"""Stages that rotate, shear, shift and scale."""

from typing import Any

import numpy as np

from stoker import _torch
from stoker.planning.vision.images import Images, PerImage
from stoker.planning.vision.operations import affine
from stoker.planning.vision.random_sources import RandomSource
from stoker.planning.vision.stages.base import Batching, Input, Params, Stage
from stoker.planning.vision.stages.options import (
    centre_of,
    fill_of,
    interpolation_of,
    is_v2,
    real_numbers,
)


class Warping(Stage):
    """What the stages that call Pillow's affine transform share."""

    random = True
    computes = True
    keeps_size = True
    repays_copies = True

    def __init__(self, transform: Any, given: Input) -> None:
        self._method = interpolation_of(transform)
        affine.check_method(self._method)
        self._fill = fill_of(transform, given.channels)
        self._inverse = _torch.inverse_affine_matrix(of_v2=is_v2(transform))

    def _affine(self, images: Images, centre: Any, *params: PerImage) -> None:
        """Does what `functional.affine` does, given the angle, two shifts, scale and two shears."""
        centre = centre or (images.width * 0.5, images.height * 0.5)
        matrices = [
            self._inverse(centre, angle, (right, down), scale, shears)
            for angle, right, down, scale, *shears in images.table(*params, dtype=float).tolist()
        ]
        affine.transform(images, matrices, self._method, self._fill)


class RandomRotation(Warping):
    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        self._degrees = real_numbers(transform.degrees, "degrees", 2)
        self._centre = centre_of(transform)
        if transform.expand:
            self.keeps_size = False
            self.batching = Batching.NONE

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        return (rng.uniform(*self._degrees),)

    def apply(self, images: Images, degrees: PerImage) -> None:
        expand = not self.keeps_size
        affine.rotate(images, degrees, self._method, self._fill, self._centre, expand=expand)


class RandomAffine(Warping):
    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        self._degrees = real_numbers(transform.degrees, "degrees", 2)
        self._centre = centre_of(transform)
        self._translate, self._scale, self._shear = (
            () if (limits := getattr(transform, name)) is None else real_numbers(limits, name, *n)
            for name, *n in (("translate", 2), ("scale", 2), ("shear", 2, 4))
        )

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        angle = rng.uniform(*self._degrees)
        shifts = [0, 0]
        if self._translate:
            limits = self._translate[0] * width, self._translate[1] * height
            shifts = [np.rint(rng.uniform(-limit, limit)) for limit in limits]
        scale = rng.uniform(*self._scale) if self._scale else 1.0
        shears = [
            rng.uniform(*pair) if pair else 0.0 for pair in (self._shear[:2], self._shear[2:])
        ]
        return angle, *shifts, scale, *shears

    def apply(self, images: Images, *params: PerImage) -> None:
        self._affine(images, self._centre, *params)
