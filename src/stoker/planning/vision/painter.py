"""Making the images of a user's own dataset, from its paths or arrays and its transform."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from stoker.diagnostics.explanation import Step
from stoker.fetching.reader import Calling, Reader
from stoker.planning.cache import Cache
from stoker.planning.programs.pictures import Pictures
from stoker.planning.source import NoPlan
from stoker.planning.vision.dice import DrawingFrom, OneAtATime
from stoker.planning.vision.images import Images
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.runner import Rows, Runner, describe
from stoker.planning.vision.steps import Fused
from stoker.planning.vision.watch import check_circumstances, circumstances
from stoker.transport.pool import Pool


class Painter:
    def __init__(self, first: Pictures, cache: Cache | None) -> None:
        check_circumstances()
        self._circumstances, self._first = circumstances(), first
        pipeline = Pipeline(first.transform, first.channels or 3, collated=True)
        if cache is None and not any(isinstance(step, Fused) for step in pipeline.steps):
            raise NoPlan("none of its transforms is fused")
        self._runner = Runner(pipeline, cache, files=isinstance(first.sources, list))
        self.is_fused = pipeline.is_fused

    def steps(self) -> list[Step]:
        return describe(self._runner)

    def suits(self, pictures: Pictures, *, live: bool) -> bool:
        first = self._first
        if pictures.transform is not first.transform or pictures.channels != first.channels:
            return False
        if type(pictures.sources) is not type(first.sources):
            return False
        watch = self._runner.pipeline.watch
        return not live or (watch.is_unchanged() and self._circumstances == circumstances())

    def drawing_from(self, generator: torch.Generator) -> DrawingFrom:
        """For a batch that a thread leaves to the dataset's own code."""
        return DrawingFrom(generator)

    def paint(
        self,
        pictures: Pictures,
        pool: Pool,
        generator: torch.Generator,
        reader: Reader,
        collate: Callable[[Any], Any],
    ) -> Any:
        rows, dice = Rows(len(pictures.sources), pool), OneAtATime(generator)
        paint = Calling(lambda source: self._one(source, dice, rows))
        images = reader.kept(reader.each(paint, pictures.sources))
        if rows.is_full and not reader.failed:
            return rows.batch
        return reader.collate(collate, [*map(rows.image, images)])

    def _one(self, source: Any, dice: OneAtATime, rows: Rows) -> Any:
        runner = self._runner
        if not self.is_fused and not runner.pipeline.watch.is_unchanged():
            # The user's code has changed a transform since the batch began.
            image = (
                Image.open(source).convert("RGB")
                if runner.reader
                else Images.of_array(source).to_pillow()
            )
            return self._first.transform(image)
        return (runner.from_file if runner.reader else runner.from_pixels)(source, dice, rows.write)
