"""Taking a batch whose files are all in the cache through a pipeline, many images at a time.

One at a time, a third of an image's time is Python, and threads hand over the GIL at each kernel.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from stoker.planning.vision.images import Images, StoredImages
from stoker.planning.vision.stages.base import Params
from stoker.planning.vision.stages.resizing import RandomResizedCrop
from stoker.planning.vision.steps import Fused, Pending
from stoker.planning.vision.whole_batch import Trial, draw_in_turn, stack_draws, try_stages
from stoker.randomness.seeds import Seeds

# How many pixels are resized before they are written to the batch. They stay in the CPU's cache.
_PIXELS_AT_A_TIME = 1 << 18


class CachedBatchRunner:
    """The stages after the cached ones, for images of one size or for a `RandomResizedCrop`."""

    def __init__(self, run: Fused) -> None:
        self._run = run
        self._stages = [stage for stage, _ in run.stages]
        first = self._stages[0] if self._stages else None
        #: The first stage, if it is a `RandomResizedCrop` of RGB images. Their sizes may differ.
        self._crop = None
        if type(first) is RandomResizedCrop and first.given.channels == 3:
            self._crop = first
        self._others = self._stages[1:] if self._crop else self._stages
        #: By the shape of the images that the other stages get. None if those go in turn.
        self._trials: dict[tuple[int, ...], Trial | None] = {}
        #: Set once a batch has had to go in turn. Later ones are then not looked up for it.
        self.has_declined = False

    def run(
        self, stored: StoredImages, generator: torch.Generator, seeds: Seeds | None
    ) -> Iterator[Pending]:
        """Yields the transformed images in groups of two or more, or nothing if it cannot."""
        count = len(stored.offsets)
        shape = self._shape_of(stored)
        if shape is None or (trial := self._trial(shape)) is None:
            self.has_declined = True
            return
        samples = [trial.stages] * count
        if self._crop is not None:
            sizes = zip(stored.heights.tolist(), stored.widths.tolist(), strict=True)
            samples = [[(self._crop, *size), *trial.stages] for size in sizes]
        drawn, _ = draw_in_turn(samples, trial.draws, generator, seeds)
        groups = min(math.ceil(count * shape[0] * shape[1] / _PIXELS_AT_A_TIME), count // 2)
        for start, stop in itertools.pairwise(count * n // groups for n in range(groups + 1)):
            columns = stack_draws(self._stages, drawn[start:stop])
            images = self._apply(stored.part(slice(start, stop)), shape, columns)
            yield Pending(images, self._run.lookup_for(), self._run.erases)

    def _apply(self, stored: StoredImages, shape: tuple[int, ...], drawn: list[Params]) -> Images:
        if self._crop is None:
            _, width, channels = shape
            images = Images(stored.memory, stored.offsets, shape, (width * channels, channels, 1))
        else:
            images = self._crop.apply_to_stored(stored, *drawn.pop(0))
        for stage, params in zip(self._others, drawn, strict=True):
            stage.apply(images, *params)
        return images

    def _shape_of(self, stored: StoredImages) -> tuple[int, ...] | None:
        """Returns the shape of all the images, after the crop if there is one."""
        if self._crop is not None:
            return *self._crop.size, stored.channels
        if np.ptp(stored.heights) or np.ptp(stored.widths):
            return None
        return int(stored.heights[0]), int(stored.widths[0]), stored.channels

    def _trial(self, shape: tuple[int, ...]) -> Trial | None:
        if shape not in self._trials:
            self._trials[shape] = try_stages(self._others, np.zeros(shape, np.uint8))
        return self._trials[shape]
