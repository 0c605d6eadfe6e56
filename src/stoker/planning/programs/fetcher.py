"""`BatchFetcher`, which makes one worker's batches with a program, or else as they are written."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from stoker import _torch
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import Fetcher
from stoker.fetching.sample_loop import SampleLoop
from stoker.planning.programs.assembly import Assembly
from stoker.planning.programs.collate_program import Collated, CollateProgram
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.program import Program, index_of
from stoker.planning.programs.uncollated import Uncollated
from stoker.planning.programs.values import DEFAULT_DTYPE
from stoker.planning.refusals import CHANGED, GiveWay, NoPlan, fallback_reason
from stoker.planning.worker_state import WorkerState
from stoker.sampling.cursor import to_user_indices
from stoker.transport.pool import Pool
from stoker.transport.unconverted import replaced

if TYPE_CHECKING:
    from stoker.planning.vision.image_maker import ImageMaker

# After this many batches in a row have fallen back, only one in each interval is tried.
_MAX_MISSES = 4
_RETRY_INTERVAL = 16
_PAUSED = f"it was not tried, as {_MAX_MISSES} or more batches in a row had fallen back"


@dataclass
class Compiled:
    """The compiled parts of one dataset, which all of its fetchers share."""

    program: Program
    #: Set if the samples have an image.
    maker: "ImageMaker | None" = None
    #: Set if they have none, and the `collate_fn` is not the default one.
    collation: CollateProgram | None = None
    #: Whether the images go to a `collate_fn` that runs as written.
    has_own_collate: bool = False
    #: Set if the program reads a snapshot.
    state: WorkerState | None = None

    def run(self, indices: Any, pool: Pool) -> tuple[Any, Pictures | None, int]:
        """Returns the samples, the images in them that are still to be made, and their number."""
        DEFAULT_DTYPE.set(torch.get_default_dtype() if self.state is None else self.state.dtype)
        index, count = index_of(indices)
        result, pictures = self.program.run(index, count, pool)
        return result, pictures, count

    def evaluate(self, indices: Any, pool: Pool, collate: Any) -> Assembly | Collated | Uncollated:
        """Does all of a batch's work that has no effect. Raises if it cannot."""
        result, pictures, count = self.run(indices, pool)
        if pictures is None and self.maker is None and self.collation is None:
            return Assembly(result, count, collate)
        if (pictures is None) != (self.maker is None):
            raise GiveWay(CHANGED)
        if self.collation is not None:
            return self.collation.run(result, count, pool)
        return self.assemble(result, pictures, count, collate)

    def assemble(
        self, result: Any, pictures: Pictures | None, count: int, collate: Any
    ) -> Assembly | Uncollated:
        """Prepares the samples for the collation that follows the images."""
        made = (
            Uncollated(result, count) if self.has_own_collate else Assembly(result, count, collate)
        )
        views = () if pictures is None else pictures.views
        if len(made.pictures) != len(views) or {*made.pictures} != {*views}:
            raise NoPlan("images are batched if each transformed one is returned, once")
        made.pictures = views
        return made


class BatchFetcher:
    """Leaves a batch that is refused to `own_code`. Nothing has been drawn or changed by then."""

    def __init__(
        self,
        compiled: Compiled,
        spec: FetchSpec,
        pool: Pool,
        generator: torch.Generator,
        sample_loop: SampleLoop,
        *,
        own_code: Fetcher,
        min_batch_size: int,
    ) -> None:
        self._compiled = compiled
        self._spec = spec
        self._pool = pool
        self._generator = generator
        self._loop = sample_loop
        self._own_code = own_code
        self._min_batch_size = min_batch_size
        self._too_small = (
            f"with fewer than {min_batch_size} samples, the dataset's own code is as quick"
        )
        self._default = collation.Collator(pool, as_worker=spec.as_worker)
        self._table = _torch.collate_fn_map.copy()
        self._misses = 0

    def fetch(self, indices: Any) -> Any:
        """Returns the batch for these indices."""
        compiled = self._compiled
        state = compiled.state
        collate = self._default if state is None else state.collate(self._default)
        if compiled.maker is not None:
            return self._with_images(compiled.maker, indices, collate)
        try:
            self._check(indices)
            made: Any = compiled.evaluate(indices, self._pool, collate)
        except Exception as error:
            self._give_way(error)
        else:
            self._misses = 0
            return made.batch if type(made) is Assembly else made.finished(self._loop)
        return self._own_code(indices)

    def _check(self, indices: Any) -> None:
        """Raises if the dataset's own code is to give the batch."""
        state = self._compiled.state
        if state is None and (self._table != _torch.collate_fn_map or _torch.function_modes()):
            raise GiveWay(CHANGED)
        is_small = self._min_batch_size > 1 and len(indices) < self._min_batch_size
        is_paused = self._misses >= _MAX_MISSES and self._misses % _RETRY_INTERVAL
        # The dataset's own code would see a setting that was changed after binding.
        if (is_small or is_paused) and (state is None or state.suits_own_code()):
            raise GiveWay(self._too_small if is_small else _PAUSED)

    def _give_way(self, error: Exception) -> None:
        self._loop.fallback = fallback_reason(error)
        self._misses += self._loop.fallback != self._too_small

    def _with_images(self, maker: "ImageMaker", indices: Any, collate: Any) -> Any:
        try:
            self._check(indices)
            made: Any = self._compiled.evaluate(indices, self._pool, collate)
            pictures = made.pictures[-1]
            if pictures.earlier_views:
                views = maker.batched_views(pictures, self._loop)
            else:
                runners = maker.runners_for(pictures)
        except Exception as error:
            self._give_way(error)
            made = None
        if made is None:
            return self._own_code(indices)
        self._misses = 0
        if pictures.earlier_views:
            batches = maker.make_views(views, self._pool, self._generator, self._loop.seeds)
            batch = made.batch
            for view, images in zip(made.pictures, batches, strict=True):
                batch = replaced(batch, view, images)
            return batch
        rows = None
        if type(made) is Assembly:
            rows = maker.rows(pictures, self._pool, as_bytes=self._spec.sends_bytes)
        images = maker.make(pictures, runners, rows, self._generator, self._loop)
        return self._finish(made, images, rows, indices, collate)

    def _finish(self, made: Any, images: list[Any], rows: Any, indices: Any, collate: Any) -> Any:
        """Returns the batch with its one image for each sample, less the skipped samples."""
        loop = self._loop
        if loop.failed:
            kept = loop.without_skipped([*to_user_indices(indices)])
            made = self._compiled.evaluate(kept, self._pool, collate)
        if rows is None:
            own = collation.bind(self._spec.collate_fn, self._pool, as_worker=self._spec.as_worker)
            return loop.collate(own, made.samples(images))
        if rows.is_full and not loop.failed:
            return rows.finished(replaced(made.batch, made.pictures[0], rows.batch))
        if self._compiled.state is not None and any(map(torch.is_tensor, images)):
            self._compiled.state.warn_of_change()  # Some files went through the real transforms.
        stacked = loop.collate(collate, made.image_holder(map(rows.image, images)))
        return replaced(made.batch, made.pictures[0], stacked)
