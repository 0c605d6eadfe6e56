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

#: Each stage, with the height and the width that it is given.
SizedStages = list[tuple[Stage, int, int]]


class Trial(NamedTuple):
    """What taking one image through the stages has shown."""

    stages: SizedStages
    draws: int
    batching: Batching


class WholeBatchRunner:
    """A pipeline's first fused steps, for many images at once, where all their stages allow it."""

    def __init__(self, pipeline: Pipeline) -> None:
        steps = pipeline.steps
        self._stages: list[Stage] | None = None
        run = steps[0]
        if isinstance(run, Fused) and run.lookups and (len(steps) == 1 or not run.erases):
            self._run = run
            self._stages = [stage for stage, _ in run.stages]
        #: By an image's shape. None if such images go in turn.
        self._trials: dict[tuple[int, ...], Trial | None] = {}

    def trial(self, pictures: Pictures) -> Trial | None:
        """Returns None if these images must go in turn."""
        if self._stages is None or pictures.places is None:
            return None
        if (shape := pictures.sources.shape[1:]) not in self._trials:
            self._trials[shape] = try_stages(self._stages, pictures.sources[0])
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
        joint = Trial(joint.stages + stages, joint.draws + draws, min(joint.batching, batching))
    columns, counts = _draw(joint, count, generator, seeds)
    drawn = iter(columns)
    return [runner.apply(pictures, drawn) for runner, pictures in views], counts


def _draw(
    trial: Trial, count: int, generator: torch.Generator, seeds: Seeds | None
) -> tuple[list[Params], list[int]]:
    """Returns each stage's draws for the whole batch, and how many each sample has taken."""
    if trial.batching is Batching.WHOLE:
        counts = [trial.draws] * count
        if seeds is None or not trial.draws:
            return _draw_each(trial.stages, WholeBatch(generator, count, trial.draws)), counts
        if SeededBatch.can_take(trial.draws):
            rng = SeededBatch(seeds.of_samples(count), trial.draws)
            return _draw_each(trial.stages, rng), counts
    drawn, counts = draw_in_turn([trial.stages] * count, trial.draws, generator, seeds)
    return stack_draws([stage for stage, _, _ in trial.stages], drawn), counts


def draw_in_turn(
    samples: list[SizedStages], usual_draws: int, generator: torch.Generator, seeds: Seeds | None
) -> tuple[list[list[Params]], list[int]]:
    """Returns what the stages draw for each sample, and how many draws each sample has taken."""
    numbers = None if seeds is None else seeds.of_samples(len(samples)).tolist()
    expected = len(samples) * (usual_draws + 8)
    rng = OneAtATime(torch.Generator()) if numbers else ReadAhead(generator, expected)
    drawn = []
    counts = []
    for position, stages in enumerate(samples):
        if numbers:
            rng.synchronised().manual_seed(numbers[position])
        before = rng.taken
        drawn.append(_draw_each(stages, rng))
        counts.append(rng.taken - before)
    rng.synchronised()
    return drawn, counts


def stack_draws(stages: list[Stage], drawn: list[list[Params]]) -> list[Params]:
    """Returns each stage's draws for several samples, from each sample's draws."""
    columns = zip(stages, zip(*drawn, strict=True), strict=True)
    return [stage.stack([*column]) for stage, column in columns]


def _draw_each(stages: SizedStages, rng: RandomSource) -> list[Params]:
    return [stage.draw(rng, height, width) for stage, height, width in stages]


def try_stages(stages: list[Stage], pixels: Bytes) -> Trial | None:
    """Takes one image through the stages. Returns None if such images must go in turn."""
    batching = min((stage.batching for stage in stages), default=Batching.WHOLE)
    if batching is Batching.NONE:
        return None
    images = Images.of_array(pixels)
    rng = OneAtATime(torch.Generator())
    sized = []
    for stage in stages:
        sized.append((stage, images.height, images.width))
        area = images.height * images.width
        try:
            stage.run(images, rng)
        except Refused:
            return None
        if stage.computes and max(area, images.height * images.width) > MAX_PIXELS:
            return None
    return Trial(sized, rng.taken, batching)
