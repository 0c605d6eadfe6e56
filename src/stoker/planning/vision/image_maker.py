"""`ImageMaker`, which makes the images that a batched `__getitem__` leaves for last."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from stoker.diagnostics.explanation import Step
from stoker.fetching.sample_loop import FunctionDataset, SampleLoop
from stoker.planning.caching.cache import Cache
from stoker.planning.patches import LibraryCode, combined
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.pixel_arrays import Kind
from stoker.planning.programs.program import Program
from stoker.planning.programs.values import Objects
from stoker.planning.refusals import CHANGED, GiveWay, NoPlan
from stoker.planning.vision.batched_prefix import BatchedPrefix
from stoker.planning.vision.files import FileReader
from stoker.planning.vision.isolation import are_isolated
from stoker.planning.vision.openers import opener_for
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.random_sources import DrawingFrom, OneAtATime, drawing_in_turn
from stoker.planning.vision.runner import Rows, Runner, describe
from stoker.planning.vision.steps import AsWritten, for_user
from stoker.planning.vision.watch import check_circumstances, circumstances
from stoker.planning.vision.whole_batch import MAX_PIXELS, Views, run_whole_batch
from stoker.randomness.seeds import Seeds
from stoker.transport.pool import Pool

# A transform that changes more often in an epoch would spend longer on probes than it gains.
_MAX_RECOMPILES = 2

#: A transform's `id`, and then the `form` of its `Pictures`.
_Key = tuple[Any, ...]


class ImageMaker:
    """Compiles each transform that is given a dataset's images, or raises `NoPlan`."""

    def __init__(self, program: Program, cache: Cache | None, *, collated: bool) -> None:
        """`collated` says that the images go to default collation, and not to the user's code."""
        check_circumstances()
        self._circumstances = circumstances()
        self._program = program
        self._cache = cache
        self._collated = collated
        self._recompiles = 0
        self._is_bound = False
        #: Set if the plan was made with no step of the user's, and so may be given none.
        self._is_fused = False
        #: Each transform with its runner.
        self._runners: dict[_Key, tuple[Any, Runner]] = {}
        for pictures in (view for last in program.found.transformed for view in last.views):
            if _key(pictures.transform, pictures) not in self._runners:
                self._compile(pictures.transform, pictures)
        for pictures in program.found.transformed:
            if pictures.earlier_views:
                self.batched_views(pictures)
        runners = self._all_runners()
        self.has_files = any(runner.reader for runner in runners)
        self._is_fused = all(runner.pipeline.is_fused for runner in runners)
        #: Whether it runs no user code, and reads no shared memory, which a bound plan would miss.
        self.is_full = self._is_fused and not any(
            runner.pipeline.watch.reads_shared_memory for runner in runners
        )
        #: Set once the user's transform has been seen to draw from torch.
        self._draws_between = False

    @property
    def code(self) -> LibraryCode:
        """The library code that it bypasses."""
        return combined(*dict.fromkeys(runner.code for runner in self._all_runners()))

    def steps(self) -> list[Step]:
        """Returns its lines for `explain()`."""
        groups = dict.fromkeys(tuple(describe(runner)) for runner in self._all_runners())
        return [step for group in groups for step in group]

    def needs_fork(self) -> str | None:
        """Names what it reads that a worker which is not forked may see differently."""
        return next(filter(None, map(Runner.needs_fork, self._all_runners())), None)

    def cache_needs(self, pictures: Pictures) -> dict[str, float]:
        """Returns the mean bytes that the cache keeps of these images, by their description."""
        runners = self.runners_for(pictures)
        needs: dict[str, float] = {}
        for runner, path in zip(runners * len(pictures.sources), pictures.sources, strict=False):
            for what, size in runner.reader.cache_needs([path]).items() if runner.reader else ():
                needs[what] = needs.get(what, 0) + size / len(pictures.sources)
        return needs

    def bound(self, copy_of: Callable[[Any], Any]) -> "ImageMaker":
        """Returns the maker for a snapshot, in which `copy_of` gives each transform."""
        maker = copy.copy(self)
        maker._is_bound = True
        maker._runners = {
            (id(copy_of(transform)), *key[1:]): (copy_of(transform), runner)
            for key, (transform, runner) in self._runners.items()
        }
        return maker

    def is_current(self, pictures: Pictures | None) -> bool:
        """Returns whether its one transform is still that of these images, and is unchanged."""
        if pictures is None or [*self._runners] != [_key(pictures.transform, pictures)]:
            return False
        is_same = not self._recompiles and self._circumstances == circumstances()
        (runner,) = self._all_runners()
        is_full = self.is_full and not runner.pipeline.watch.reads_shared_memory
        return is_same and is_full and runner.is_unchanged()

    def only_moves(self, last: Pictures) -> bool:
        """Returns whether images like these are made together, and no stage computes pixels."""
        runners = self._all_runners()
        if any(runner.pipeline.computes or runner.reader for runner in runners):
            return False
        # The parts of a `ConcatDataset` go in turn if they have different transforms.
        is_joint = len(runners) == 1 or last.earlier_views
        return bool(is_joint) and all(runner.whole_batch.trial(last) for runner in runners)

    def runners_for(self, pictures: Pictures) -> list[Runner]:
        """Returns one runner for all of the images, or one for each. Raises if there is none."""
        if not self._is_bound and self._circumstances != circumstances():
            raise GiveWay(CHANGED)
        if type(pictures.transform) is not Objects:
            return [self._current(pictures.transform, pictures)]
        transforms = {id(each): each for each in pictures.transform.items}
        runners = {key: self._current(each, pictures) for key, each in transforms.items()}
        return [runners[id(each)] for each in pictures.transform.items]

    def rows(self, pictures: Pictures, pool: Pool, *, as_bytes: bool) -> Rows:
        """Returns the batch that these images are to be written into."""
        places = pictures.sources if pictures.places is None else pictures.places
        return Rows(len(places), pool, as_bytes=as_bytes)

    def make(
        self,
        pictures: Pictures,
        runners: list[Runner],
        rows: Rows | None,
        generator: torch.Generator,
        sample_loop: SampleLoop,
    ) -> list[Any]:
        """Makes the images: into `rows`, or without those as the user's code would have them.

        It returns what stands for each image that was not skipped, or nothing if it has filled the
        rows at once.
        """
        seeds = sample_loop.seeds
        prefix = None
        if len(runners) == 1 and not self._draws_between:
            is_fused = runners[0].pipeline.is_fused
            drawn = generator if is_fused else torch.Generator().set_state(generator.get_state())
            if batch := run_whole_batch([(runners[0].whole_batch, pictures)], drawn, seeds):
                (made,), draws = batch
                if is_fused and rows is None:
                    return made.lookup.samples(made.images)
                if is_fused and rows is not None:
                    rows.fill(made)
                    return []
                prefix = BatchedPrefix(made, draws, generator, is_seeded=seeds is not None)
        sources = pictures.each_source()
        reader = runners[0].reader if len(runners) == 1 and not sample_loop.failed else None
        if reader is not None and rows is not None:
            if reader.write_together(sources, rows.write, generator, seeds):
                return []
            rows.written = 0
        finish = for_user if rows is None else rows.write

        def make_one(rng: OneAtATime, position: int) -> Any:
            runner = runners[position % len(runners)]
            if prefix is None or (tensor := prefix.take(position)) is None:
                return runner.run(sources[position], rng, finish)
            return finish(runner.pipeline.run(tensor, runner.pipeline.steps[1:], rng))

        alone = seeds is None and self._is_fused
        with drawing_in_turn(generator, len(sources), alone=alone) as rng:
            maker = FunctionDataset(functools.partial(make_one, rng))
            images = sample_loop.each(maker, range(len(sources)))
        if prefix is not None and prefix.is_void and not sample_loop.failed:
            self._draws_between = True
        return sample_loop.without_skipped(images)

    def batched_views(self, last: Pictures, sample_loop: SampleLoop | None = None) -> Views:
        """Returns each of the samples' views with its runner. Raises if they would go in turn.

        Those are left to a `CallPlan`, which decodes a file once for all of its views.
        """
        views = []
        for pictures in last.views:
            (runner,) = self.runners_for(pictures)
            is_fused = runner.pipeline.is_fused and self._collated
            if not (is_fused and runner.whole_batch.trial(pictures)):
                raise NoPlan("several views are batched if they are small and wholly fused")
            views.append((runner.whole_batch, pictures))
        if sample_loop is not None and (sample_loop.failed or len(last.places) < 2):
            raise GiveWay("it has too few samples to make their views together")
        return views

    def make_views(
        self, views: Views, pool: Pool, generator: torch.Generator, seeds: Seeds | None
    ) -> list[Any]:
        """Returns each view's batch, for samples that have several views."""
        batch = run_whole_batch(views, generator, seeds)
        assert batch is not None
        rows = [self.rows(pictures, pool, as_bytes=False) for _, pictures in views]
        for each, pending in zip(rows, batch[0], strict=True):
            each.fill(pending)
        return [each.batch for each in rows]

    def drawing_from(self, generator: torch.Generator) -> DrawingFrom:
        """For a batch that a thread leaves to the dataset's own code."""
        return DrawingFrom(generator)

    def _all_runners(self) -> list[Runner]:
        return [runner for _, runner in self._runners.values()]

    def _current(self, transform: Any, pictures: Pictures) -> Runner:
        _, runner = self._runners.get(_key(transform, pictures), (None, None))
        if runner is not None and (self._is_bound or runner.is_unchanged()):
            self._check_own_steps(runner.pipeline, pictures)
            return runner
        if self._is_bound or self._recompiles == _MAX_RECOMPILES:
            raise GiveWay(CHANGED)
        self._recompiles += 1
        return self._compile(transform, pictures)

    def _compile(self, transform: Any, pictures: Pictures) -> Runner:
        opener = opener_for(pictures) if pictures.are_files else None
        channels = opener.channels if opener else (pictures.channels or 3)
        pipeline = Pipeline(transform, channels, collated=self._collated, kind=pictures.kind)
        self._check_own_steps(pipeline, pictures)
        is_image = pictures.kind is Kind.IMAGE
        if (opener or not is_image) and not pipeline.converts_first:
            raise NoPlan("its image is not turned into a tensor by known transforms")
        if not is_image and channels == 1 and not (self._collated and pipeline.is_fused):
            raise NoPlan("the code after its transforms may depend on a grey tensor's strides")
        key = _key(transform, pictures)
        reader = None
        if pictures.are_files:
            number = [*self._runners, key].index(key)
            reader = FileReader(pipeline, self._cache, number, opener)
        self._runners[key] = transform, Runner(pipeline, reader)
        return self._runners[key][1]

    def _check_own_steps(self, pipeline: Pipeline, pictures: Pictures) -> None:
        """Raises `NoPlan` unless the steps that are not fused may run after the batch's reads.

        Larger images gain as much from a `CallPlan`, which also has rules for such steps' calls.
        """
        if not (own := [step.transform for step in pipeline.steps if isinstance(step, AsWritten)]):
            return
        is_small = pictures.places is not None and pictures.sources[0, ..., 0].size <= MAX_PIXELS
        reads = self._program.found.reads
        read = {id(each) for read in reads for each in (read.owner, read.value)}
        read |= pipeline.fused_ids
        gains = is_small and len(own) < len(pipeline.steps)
        # Pillow's grey image is a view of the array, which the user's step could tell.
        shows_view = pictures.channels == 1 and not pipeline.converts_first
        if self._is_fused or shows_view or not (gains and are_isolated(own, read)):
            raise NoPlan(pipeline.why_not_fused())


def _key(transform: Any, pictures: Pictures) -> _Key:
    return id(transform), *pictures.form
