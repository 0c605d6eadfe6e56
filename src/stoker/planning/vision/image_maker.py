"""Making the images of a user's own dataset, from its paths or arrays and its transform."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.diagnostics.explanation import Step
from stoker.fetching.sample_loop import FunctionDataset, SampleLoop
from stoker.planning.caching.cache import Cache
from stoker.planning.programs.pictures import Pictures
from stoker.planning.source import NoPlan
from stoker.planning.vision.hook import ImageHook
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.random_sources import DrawingFrom, drawing_in_turn
from stoker.planning.vision.runner import Rows, Runner, describe
from stoker.planning.vision.steps import Fused
from stoker.planning.vision.watch import check_circumstances, circumstances
from stoker.transport.pool import Pool


class ImageMaker:
    """Compiles the one transform that a batched `__getitem__` gives its image to."""

    def __init__(self, first: Pictures, cache: Cache | None) -> None:
        check_circumstances()
        self._circumstances = circumstances()
        self._first = first
        pipeline = Pipeline(first.transform, first.channels or 3, collated=True)
        if cache is None and not any(isinstance(step, Fused) for step in pipeline.steps):
            raise NoPlan("none of its transforms is fused")
        self._runner = Runner(pipeline, cache, files=isinstance(first.sources, list))
        self.code = self._runner.code
        #: If so, `make` would read the dataset out of order with that code, and `hook` is used.
        self.calls_user_code = pipeline.calls_user_code
        self.is_full = pipeline.is_fused and not pipeline.watch.reads_shared_memory

    def steps(self) -> list[Step]:
        return describe(self._runner)

    def unknown_transforms(self) -> list[Any]:
        return self._runner.pipeline.unknown_transforms()

    def needs_fork(self) -> str | None:
        return self._runner.needs_fork()

    def cache_needs(self, pictures: Pictures) -> dict[str, float]:
        assert self._runner.reader is not None
        return self._runner.reader.cache_needs(pictures.sources)

    def suits(self, pictures: Pictures, *, live: bool) -> bool:
        first = self._first
        if pictures.transform is not first.transform or pictures.channels != first.channels:
            return False
        if type(pictures.sources) is not type(first.sources):
            return False
        watch = self._runner.pipeline.watch
        return not live or (watch.is_unchanged() and self.has_same_circumstances())

    def has_same_circumstances(self) -> bool:
        return self._circumstances == circumstances()

    def hook(self, generator: torch.Generator, *, live: bool) -> ImageHook:
        return ImageHook(self._runner, self._first.transform, generator, live=live)

    def drawing_from(self, generator: torch.Generator) -> DrawingFrom:
        """For a batch that a thread leaves to the dataset's own code."""
        return DrawingFrom(generator)

    def make(
        self,
        pictures: Pictures,
        pool: Pool,
        generator: torch.Generator,
        sample_loop: SampleLoop,
        collate: Callable[[Any], Any],
        *,
        as_bytes: bool,
    ) -> tuple[Rows, Any]:
        """Returns the rows, and the batch's images, which are `rows.batch` if all are alike."""
        rows = Rows(len(pictures.sources), pool, as_bytes=as_bytes)
        if self._runner.reader is None:
            pixels = pictures.sources
            places = np.arange(len(pixels))
            if made := self._runner.whole_batch.run(pixels, places, generator, sample_loop.seeds):
                rows.write(made)
                return rows, rows.batch
        run = self._runner.from_file if self._runner.reader else self._runner.from_pixels
        sources = FunctionDataset(lambda source: run(source, rng, rows.write))
        alone = self.is_full and sample_loop.seeds is None
        with drawing_in_turn(generator, len(pictures.sources), alone=alone) as rng:
            images = sample_loop.each(sources, pictures.sources)
        images = sample_loop.without_skipped(images)
        if rows.is_full and not sample_loop.failed:
            return rows, rows.batch
        return rows, sample_loop.collate(collate, [*map(rows.image, images)])
