"""Taking all of a batch's small images through a pipeline together, one stage at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from stoker.planning.programs.pictures import Pictures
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
from stoker.transport.segments import Bytes

# Larger images go one at a time, so that what lies between two stages stays in the cache.
MAX_PIXELS = 96 * 96


class _Trial(NamedTuple):
    """What taking one image through the stages has shown."""

    #: Each stage, with the height and the width that it is given.
    stages: list[tuple[Stage, int, int]]
    draws: int
    batching: Batching


class WholeBatchRunner:
    """A pipeline's first fused steps, for many images at once, where all their stages allow it."""

    def __init__(self, pipeline: Pipeline) -> None:
        steps = pipeline.steps
        self._batching = Batching.NONE
        run = steps[0]
        if isinstance(run, Fused) and run.lookups and (len(steps) == 1 or not run.erases):
            self._run = run
            self._batching = min((s.batching for s, _ in run.stages), default=Batching.WHOLE)
        #: By an image's shape. None if such images go in turn.
        self._trials: dict[tuple[int, ...], _Trial | None] = {}

    def trial(self, pictures: Pictures) -> _Trial | None:
        """Returns None if these images must go in turn."""
        if self._batching is Batching.NONE or pictures.places is None:
            return None
        if (shape := pictures.sources.shape[1:]) not in self._trials:
            self._trials[shape] = _try(self._run, pictures.sources[0], self._batching)
        return self._trials[shape]

    def apply(self, pictures: Pictures, drawn: Iterator[Params]) -> Pending:
        """Transforms the images, taking from `drawn` what each stage has drawn for them all."""
        images = Images.of_array(pictures.sources, pictures.places)
        for (stage, _), params in zip(self._run.stages, drawn, strict=False):
            stage.apply(images, *params)
        return Pending(images, self._run.lookup_for(), self._run.erases)


#: Each of a sample's images, in the order of their draws.
Views = list[tuple[WholeBatchRunner, Pictures]]


def run_whole_batch(
    views: Views, generator: torch.Generator, seeds: Seeds | None
) -> tuple[list[Pending], list[int]] | None:
    """Transforms each of the samples' views, and counts each sample's draws.

    Returns None, before any draw, if the images must go in turn.
    """
    trials = [trial for runner, pictures in views if (trial := runner.trial(pictures))]
    if len(trials) < len(views) or (count := len(views[0][1].places)) < 2:
        return None
    joint = trials[0]
    for stages, draws, batching in trials[1:]:
        joint = _Trial(joint.stages + stages, joint.draws + draws, min(joint.batching, batching))
    columns, counts = _draw(joint, count, generator, seeds)
    drawn = iter(columns)
    return [runner.apply(pictures, drawn) for runner, pictures in views], counts


def _draw(
    trial: _Trial, count: int, generator: torch.Generator, seeds: Seeds | None
) -> tuple[list[Params], list[int]]:
    """Returns each stage's draws for the whole batch, and how many each sample has taken."""
    counts = [trial.draws] * count
    if trial.batching is Batching.WHOLE:
        if seeds is None or not trial.draws:
            return _draw_each(trial, WholeBatch(generator, count, trial.draws)), counts
        if SeededBatch.can_take(trial.draws):
            return _draw_each(trial, SeededBatch(seeds.of_samples(count), trial.draws)), counts
    numbers = None if seeds is None else seeds.of_samples(count).tolist()
    expected = count * (trial.draws + 8)
    rng = OneAtATime(torch.Generator()) if numbers else ReadAhead(generator, expected)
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


def _try(run: Fused, pixels: Bytes, batching: Batching) -> _Trial | None:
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
    return _Trial(stages, rng.taken, batching)
