"""Taking images through a pipeline one at a time, and into their batch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from stoker.diagnostics.errors import add_note
from stoker.diagnostics.explanation import Step
from stoker.planning.patches import combined
from stoker.planning.vision import jpeg
from stoker.planning.vision.files import FileReader, changed_pillow_setting, is_undecodable
from stoker.planning.vision.images import Images
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.random_sources import OneAtATime
from stoker.planning.vision.steps import Pending, for_user
from stoker.planning.vision.whole_batch import WholeBatchRunner
from stoker.transport.late_writes import write_now_or_later
from stoker.transport.pool import Pool, memory_of
from stoker.transport.unconverted import Unconverted

#: Turns the last step's value into the sample's image.
Finish = Callable[[Any], Any]


class Runner:
    """A fused pipeline, with the reading of the files or arrays that it is given."""

    def __init__(self, pipeline: Pipeline, reader: FileReader | None) -> None:
        """Without a `reader`, it takes arrays."""
        self.pipeline = pipeline
        #: The library code that it bypasses.
        self.code = combined(pipeline.code, reader.code) if reader else pipeline.code
        self.reader = reader
        self.whole_batch = WholeBatchRunner(pipeline)

    def is_unchanged(self) -> bool:
        """Returns whether the transform and the libraries are as they were compiled."""
        return self.pipeline.watch.is_unchanged() and self.code.is_unchanged()

    def needs_fork(self) -> str | None:
        """What it reads that a worker which is not forked may have another value of."""
        setting = None if self.reader is None else changed_pillow_setting()
        return self.pipeline.watch.needs_fork() or setting

    def run(self, source: Any, rng: OneAtATime, finish: Finish) -> Any:
        """Makes the image of one path or array."""
        if self.reader is None:
            return finish(self.pipeline.run(Images.of_array(source), self.pipeline.steps, rng))
        position = rng.position()
        try:
            return finish(self.pipeline.run(*self.reader.read(source, rng), rng))
        except Exception as error:
            if is_undecodable(error):
                rng.rewind(position)  # torch fails before it draws.
            add_note(error, f"The sample's file is {source}.")
            raise


def describe(runner: Runner) -> list[Step]:
    """Returns a runner's lines for `explain()`."""
    steps = [Step("decode" if runner.reader else "read", "fused")]
    if runner.reader and not jpeg.agrees_with_pillow():
        steps = [Step(steps[0].what, "by Pillow (the installed simplejpeg disagrees with it)")]
    for step in runner.pipeline.describe():
        if step.how == steps[-1].how == "fused":
            step = Step(f"{steps.pop().what} + {step.what}", "fused")
        steps.append(step)
    if runner.pipeline.watch.reads_shared_memory:
        steps.append(Step("a transform's shared memory", "checked for changes before each batch"))
    return steps


class Rows:
    """The batch that images are written into, for as long as they match the first."""

    def __init__(self, size: int, pool: Pool, *, as_bytes: bool) -> None:
        """With `as_bytes`, the conversion is left to the batch's receiver if it can be."""
        self._size = size
        self._pool = pool
        self._as_bytes = as_bytes
        self.batch: torch.Tensor | None = None
        self.written = 0

    @property
    def is_full(self) -> bool:
        return self.batch is not None and self.written == self._size

    def write(self, value: Any) -> Any:
        """Writes the next image or images, and returns what stands for the last in a sample."""
        if type(value) is not Pending or (write := self._writer(value)) is None:
            return for_user(value)
        write()
        self.written += value.images.count
        return _Row(self.written - 1)

    def fill(self, pending: Pending) -> None:
        """Writes all of the batch's images, with one call of a kernel."""
        write = self._writer(pending)
        assert write is not None
        self.written = pending.images.count
        assert self.batch is not None
        write_now_or_later(write, self.batch.nbytes)

    def _writer(self, pending: Pending) -> Callable[[], object] | None:
        """Returns what fills the next rows, or None if the images do not match the first."""
        images, lookup = pending.images, pending.lookup
        shape = channels, height, width = images.channels, images.height, images.width
        if self.batch is None:
            self._as_bytes &= lookup.dtype.itemsize > 1 and not pending.erases
            self._lookup = lookup
            self._shape = shape
            if self._as_bytes:
                self.batch = self._pool.tensor((self._size, height, width, channels), torch.uint8)
            else:
                self.batch = self._pool.tensor((self._size, *shape), lookup.dtype)
        if shape != self._shape or lookup.dtype is not self._lookup.dtype:
            return None
        if self._as_bytes and lookup is not self._lookup:
            return None
        if not self._as_bytes:
            return lookup.writer(images, self.batch, self.written)
        rows = memory_of(self.batch).reshape(self._size, -1)[self.written :]
        return functools.partial(images.unpack_into, rows[: images.count])

    def finished(self, batch: Any) -> Any:
        """Returns what to deliver for a batch that holds the full `self.batch`."""
        assert self.batch is not None
        return Unconverted(batch, self.batch, self._lookup.table) if self._as_bytes else batch

    def image(self, value: Any) -> Any:
        """Returns the sample's image for what `write` returned."""
        if type(value) is not _Row or self.batch is None:
            return value
        if not self._as_bytes:
            return self.batch[int(value)]
        pixels = self.batch[int(value) : int(value) + 1]
        return Unconverted(pixels, pixels, self._lookup.table).converted(self._pool)[0]


class _Row(int):
    """Stands for a sample's image, by its place in the batch."""
