"""The stage for `RandomErasing`, which takes effect when the tensor is written."""

import math
from typing import Any

import numpy as np
import torch

from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import Erasure, Images
from stoker.planning.vision.random_sources import OneAtATime, RandomSource
from stoker.planning.vision.stages.base import Batching, Form, Input, Params, Stage
from stoker.planning.vision.stages.options import chance, is_v2, log_ratio_of, real_numbers


class RandomErasing(Stage):
    """Nothing that changes pixels may follow it in a fused run."""

    random = True
    accepts = Form.TENSOR
    batching = Batching.DRAWS_IN_TURN
    probe_count = 8

    def __init__(self, transform: Any, given: Input) -> None:
        if given.form is not Form.TENSOR:
            raise NoPlan("it is fused only on a tensor of floats")
        self._chance = chance(transform.p)
        self._scale = real_numbers(transform.scale, "scale", 2)
        self._logs = log_ratio_of(transform)
        self._channels = given.channels
        self._values = None
        if transform.value == (None if is_v2(transform) else "random"):
            self.batching = Batching.NONE
        else:
            values = real_numbers(transform.value, "value", 1, given.channels)
            self._values = np.array(values, np.float32).reshape(-1, 1, 1)

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        """Returns the one erasure, or none."""
        assert isinstance(rng, OneAtATime)
        for _ in range(10 if rng.uniform(0, 1) < self._chance else 0):
            area = height * width * rng.uniform(*self._scale)
            aspect = rng.log_uniform(*self._logs)
            rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if rows < height and columns < width:
                values = self._noise(rng, rows, columns) if self._values is None else self._values
                top = rng.below(height - rows + 1)
                left = rng.below(width - columns + 1)
                return (Erasure(0, slice(top, top + rows), slice(left, left + columns), values),)
        return ()

    def stack(self, drawn: list[Params]) -> Params:
        return tuple(Erasure(image, *one[0][1:]) for image, one in enumerate(drawn) if one)

    def apply(self, images: Images, *erasures: Erasure) -> None:
        images.erasures += erasures

    def _noise(self, rng: OneAtATime, rows: int, columns: int) -> Any:
        noise = torch.empty((self._channels, rows, columns), dtype=torch.float32, device="cpu")
        return noise.normal_(generator=rng.synchronised()).numpy()
