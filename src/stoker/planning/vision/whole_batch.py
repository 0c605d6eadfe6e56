"""Taking all of a batch's small images through a pipeline together, one stage at a time."""

from typing import NamedTuple

import torch
from PIL import Image

from stoker.planning.vision.images import Images
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.random_sources import (
    OneAtATime,
    RandomSource,
    ReadAhead,
    SeededBatch,
    WholeBatch,
)
from stoker.planning.vision.stages.base import Batching, Params, Refused, Stage
from stoker.planning.vision.steps import Fused, Pending
from stoker.randomness.seeds import Seeds
from stoker.sampling.orders import Block
from stoker.transport.segments import Bytes

# Larger images go one at a time, so that what lies between two stages stays in the cache.
MAX_PIXELS = 96 * 96


class _Trial(NamedTuple):
    """What taking one image through the stages has shown."""

    #: Each stage, with the height and the width that it is given.
    stages: list[tuple[Stage, int, int]]
    draws: int


class WholeBatchRunner:
    """Runs a pipeline's first fused steps on many images at once, where all their stages can."""

    def __init__(self, pipeline: Pipeline) -> None:
        steps = pipeline.steps
        self._batching = Batching.NONE
        run = steps[0]
        if isinstance(run, Fused) and run.lookups and (len(steps) == 1 or not run.erases):
            self._run = run
            self._batching = min((s.batching for s, _ in run.stages), default=Batching.WHOLE)
        #: By an image's shape. None if such images go in turn.
        self._trials: dict[tuple[int, ...], _Trial | None] = {}

    def run(
        self, pixels: Bytes, places: Block, generator: torch.Generator, seeds: Seeds | None
    ) -> tuple[Pending, list[int]] | None:
        """Transforms `pixels[places]`, and counts each image's draws.

        Returns None, before any draw, if they must go in turn.
        """
        count = len(places)
        if self._batching is Batching.NONE or count < 2:
            return None
        if (shape := pixels.shape[1:]) not in self._trials:
            self._trials[shape] = _try(self._run, pixels[0])
        if (trial := self._trials[shape]) is None:
            return None
        drawn, counts = self._draw(trial, count, generator, seeds)
        images = Images.of_array(pixels, places)
        for (stage, _, _), params in zip(trial.stages, drawn, strict=True):
            stage.apply(images, *params)
        return Pending(images, self._run.lookups[Image.Image], self._run.erases), counts

    def _draw(
        self, trial: _Trial, count: int, generator: torch.Generator, seeds: Seeds | None
    ) -> tuple[list[Params], list[int]]:
        """Returns each stage's draws for the whole batch, and how many each image has taken."""
        counts = [trial.draws] * count
        if self._batching is Batching.WHOLE:
            if seeds is None or not trial.draws:
                return _draw_each(trial, WholeBatch(generator, count, trial.draws)), counts
            if SeededBatch.can_take(trial.draws):
                return _draw_each(trial, SeededBatch(seeds.of_samples(count), trial.draws)), counts
        rng = (
            OneAtATime(torch.Generator())
            if seeds
            else ReadAhead(generator, count * (trial.draws + 8))
        )
        numbers = seeds.of_samples(count).tolist() if seeds else None
        rows = []
        for position in range(count):
            if numbers:
                rng.synchronised().manual_seed(numbers[position])
            before = rng.taken
            rows.append(_draw_each(trial, rng))
            counts[position] = rng.taken - before
        rng.synchronised()
        columns = zip(trial.stages, zip(*rows, strict=True), strict=True)
        return [stage.stack([*column]) for (stage, _, _), column in columns], counts


def _draw_each(trial: _Trial, rng: RandomSource) -> list[Params]:
    return [stage.draw(rng, height, width) for stage, height, width in trial.stages]


def _try(run: Fused, pixels: Bytes) -> _Trial | None:
    images = Images.of_array(pixels)
    rng = OneAtATime(torch.Generator())
    stages = []
    for stage, _ in run.stages:
        stages.append((stage, images.height, images.width))
        area = images.height * images.width
        try:
            stage.run(images, rng)
        except Refused:
            return None
        if stage.computes and max(area, images.height * images.width) > MAX_PIXELS:
            return None
    return _Trial(stages, rng.taken)
