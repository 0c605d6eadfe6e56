"""Taking all of a batch's small images through a pipeline together, one stage at a time."""

import torch

from stoker.planning.vision.dice import OneAtATime, SeededBatch, WholeBatch
from stoker.planning.vision.images import Images
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.stage import Refused
from stoker.planning.vision.steps import Fused, Pending
from stoker.randomness.seeds import Seeds
from stoker.sampling.orders import Block
from stoker.transport.segments import Bytes

# Larger images go one at a time, so that what lies between two stages stays in the cache.
_MAX_PIXELS = 96 * 96


class WholeBatchRunner:
    """Runs a pipeline on many images at once, where each takes the same number of draws."""

    def __init__(self, pipeline: Pipeline) -> None:
        steps = pipeline.steps
        self._run: Fused | None = None
        if len(steps) == 1 and isinstance(run := steps[0], Fused) and run.lookups:
            self._run = run if all(stage.regular for stage, _ in run.stages) else None
        #: By an image's shape: how many draws it takes, or None if such images go in turn.
        self._draws: dict[tuple[int, ...], int | None] = {}

    def run(
        self, pixels: Bytes, places: Block, generator: torch.Generator, seeds: Seeds | None
    ) -> Pending | None:
        """Transforms `pixels[places]`. Returns None, before any draw, if they must go in turn."""
        count = len(places)
        if self._run is None or count < 2:
            return None
        if (shape := pixels.shape[1:]) not in self._draws:
            self._draws[shape] = _count_draws(self._run, pixels[0])
        if (draws := self._draws[shape]) is None:
            return None
        if seeds is None or not draws:
            dice = WholeBatch(generator, count, draws)
        elif SeededBatch.can_take(draws):
            dice = SeededBatch(seeds.of_samples(count), draws)
        else:
            return None
        pending = self._run.apply(Images.of_array(pixels, places), dice)
        assert isinstance(pending, Pending)
        return pending


def _count_draws(run: Fused, pixels: Bytes) -> int | None:
    images = Images.of_array(pixels)
    dice = OneAtATime(torch.Generator())
    for stage, _ in run.stages:
        try:
            stage.apply(images, dice)
        except Refused:
            return None
        if stage.computes and images.height * images.width > _MAX_PIXELS:
            return None
    return dice.taken
