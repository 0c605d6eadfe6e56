"""The plan for a user's own dataset, alone or in any nesting of `Subset`."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from operator import length_hint
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import default_collate

from stoker import _torch
from stoker.diagnostics.explanation import Level, Step
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import Fetcher, MapFetcher
from stoker.fetching.sample_loop import FunctionDataset, SampleLoop
from stoker.planning.checks import require_vision
from stoker.planning.patches import combined
from stoker.planning.programs import extensions, probes
from stoker.planning.programs.assembly import Assembly
from stoker.planning.programs.collate_program import Collated, CollateProgram
from stoker.planning.programs.lookups import Lookup, is_looked_up
from stoker.planning.programs.nesting import Nesting
from stoker.planning.programs.program import Program
from stoker.planning.programs.race import Race
from stoker.planning.shared_memory import Keep
from stoker.planning.source import CHANGED, GiveWay, NoPlan, fallback_reason
from stoker.planning.worker_state import WorkerState
from stoker.sampling.cursor import IndexArray, to_user_indices
from stoker.transport.pool import Pool
from stoker.transport.unconverted import replaced

if TYPE_CHECKING:
    from stoker.planning.caching.cache import Cache
    from stoker.planning.programs.pictures import Pictures
    from stoker.planning.vision.image_maker import ImageMaker

# For fewer samples than this, the dataset's own code is as quick.
_MIN_BATCH = 8
_MIN_TABLE_BATCH = 2
_MIN_COLLATOR_BATCH = 4
# From this size, a collator's rule gains on a table's or a tokenizer's shortest sequences too.
_SURE_COLLATOR_BATCH = 16
_TOO_SMALL = "with fewer than {} samples, the dataset's own code is as quick"
_ONE_BY_ONE = "collate_fn or default_collate_fn_map takes the samples one by one"
# After this many batches in a row have fallen back, only one in each interval is tried.
_MAX_MISSES = 4
_RETRY_INTERVAL = 16
_PAUSED = f"it was not tried, as {_MAX_MISSES} or more batches in a row had fallen back"
# Beyond this, a step over the whole batch no longer fits in the cache, and costs more than calls.
_MAX_SAMPLE_BYTES = 48 << 10


class ProgramPlan:
    def __init__(self, spec: FetchSpec, cache: "Cache | None") -> None:
        self._spec = spec
        self._cache = cache
        self.files = 0
        self._nesting = Nesting(spec.dataset)
        dataset = self._nesting.inner
        self._program = Lookup(dataset) if is_looked_up(dataset) else Program(dataset)
        #: None for the default `collate_fn`.
        self.collation: CollateProgram | None = None
        #: None unless the plan is bound.
        self._state: WorkerState | None = None
        # Before the first run, so that a replaced function is named, and is not called.
        in_subset = bool(self._nesting.subsets)
        self._program.bypassed(in_subset=in_subset)
        try:
            with extensions.trial():
                size, pictures = self._try_out()
        except NoPlan:
            raise
        except Exception as error:
            raise NoPlan("its first sample cannot be read as planned") from error
        self._maker = self._maker_for(pictures[0]) if pictures else None
        self._code = self._program.bypassed(in_subset=in_subset)
        if self._maker is not None:
            self._code = combined(self._code, self._maker.code)
            if self._program.fits_snapshot:
                self._program.one_sample(self._maker)  # Raises if it cannot be rewritten.
            elif self._maker.calls_user_code:
                raise NoPlan("its transform calls code that could change what it reads")
        self.min_batch_size = self._min_batch_size()
        #: Set if only timing can show whether the plan gains.
        self.race = self._race()
        is_whole = self.level == "full" and self.collation is None
        self.can_be_bound = self._program.fits_snapshot and is_whole
        # Most of a small batch's work holds the GIL, so threads need a larger one to pay.
        self.sample_bytes = size // 8 if self._maker is None else 1 << 20
        if self.min_batch_size == _MIN_BATCH and size > _MAX_SAMPLE_BYTES:
            raise NoPlan("samples this large are made as quickly one by one")

    @property
    def level(self) -> Level:
        if self.collation is not None:
            return self.collation.level
        return "full" if self._maker is None or self._maker.is_full else "partial"

    @property
    def draws(self) -> bool:
        return self._maker is not None

    @property
    def uses_cache(self) -> bool:
        return self._cache is not None and self.files > 0

    def cache_needs(self) -> dict[str, float]:
        assert self._cache is not None
        assert self._maker is not None
        count = self._cache.samples
        indices = list(range(0, count, count // 32 + 1))
        (pictures,) = self._evaluate(indices, Pool(), default_collate).pictures
        return self._maker.cache_needs(pictures)

    def key(self) -> Hashable:
        return self._program.code, self._maker is None, self.collation and self.collation.key

    def agrees(self) -> bool:
        if self._maker is not None:
            return True  # Its stages are probed, and calling the dataset would draw.
        if self.level != "full" and type(self._program) is Lookup:
            return True  # A table's rows have been compared with the library's.
        # A `collate_fn` that is not fully compiled may have effects, so it is not called.
        plan = copy.copy(self)
        plan.collation = self.collation if self.level == "full" else None
        collate = self._spec.collate_fn if plan.collation else default_collate
        with extensions.trial():
            for indices in [[0], [1], [2]] + ([[0, 1, 2]] if plan.collation else []):
                try:
                    planned = plan._evaluate(indices, Pool(), default_collate).batch
                except Exception:
                    continue
                own = collate(probes.own_samples(self._spec.dataset, indices))
                if not probes.are_same(planned, own):
                    return False
        return True

    def steps(self) -> list[Step]:
        if self._maker is not None and self._maker.calls_user_code:
            why = "the transform calls code that could change what it reads"
            method = Step(f"{self._program.name}.__getitem__", f"as written ({why})")
            return [method, *self._maker.steps(), Step("collate", "into pooled memory")]
        steps = [self._program.step()]
        steps += [] if self._maker is None else self._maker.steps()
        steps += self.collation.steps() if self.collation else [Step("collate", "fused")]
        return steps + (self.race.steps() if self.race else [])

    def unknown_transforms(self) -> list[Any]:
        return [] if self._maker is None else self._maker.unknown_transforms()

    def needs_fork(self) -> str | None:
        of_images = None if self._maker is None else self._maker.needs_fork()
        return self._program.needs_fork() or of_images

    def bound(self, keep: Keep) -> "ProgramPlan":
        plan = copy.copy(self)
        plan._program = self._program.snapshot()
        plan._state = WorkerState(self._code)
        plan._nesting = self._nesting.bound(plan._program.dataset, keep)
        plan._spec = dataclasses.replace(self._spec, dataset=plan._nesting.outer, as_worker=True)
        return plan

    def fetcher(
        self, pool: Pool, generator: torch.Generator | None, sample_loop: SampleLoop
    ) -> Fetcher:
        stream = generator or torch.default_generator
        if self._state is not None:
            own_code = self._as_bound(self._state, pool, stream, sample_loop)
            return self._state.applied_to(self._batched(pool, stream, sample_loop, own_code))
        plain = MapFetcher(self._spec, pool, sample_loop).fetch
        if self._maker is not None and self._maker.calls_user_code:
            return self._in_turn(self._maker, pool, sample_loop, plain)
        return self._batched(pool, stream, sample_loop, plain)

    def _batched(
        self, pool: Pool, generator: torch.Generator, sample_loop: SampleLoop, own_code: Fetcher
    ) -> Fetcher:
        """Runs the method on a batch at a time, and leaves what it refuses to `own_code`."""
        default = collation.Collator(pool, as_worker=self._spec.as_worker)
        table = _torch.collate_fn_map.copy()
        state = self._state
        too_small = _TOO_SMALL.format(self.min_batch_size)
        misses = 0

        def start(indices: Any, collate: collation.Collate) -> Assembly | Collated:
            """Raises if the dataset's own code is to give the batch, or the usual error."""
            if state is None and not (table == _torch.collate_fn_map and self._is_unchanged()):
                raise GiveWay(CHANGED)
            size = len(indices.array if type(indices) is IndexArray else indices)
            is_small = size < self.min_batch_size
            is_paused = misses >= _MAX_MISSES and misses % _RETRY_INTERVAL
            # The dataset's own code would see a setting that was changed after binding.
            if (is_small or is_paused) and (state is None or state.is_current()):
                raise GiveWay(too_small if is_small else _PAUSED)
            assembly = self._evaluate(indices, pool, collate)
            if not self._suits(assembly.pictures, live=state is None):
                raise GiveWay(CHANGED)
            return assembly

        def fetch(indices: Any) -> Any:
            nonlocal misses
            collate = default if state is None else state.collate(default)
            try:
                assembly = start(indices, collate)
            except Exception as error:
                assembly = None
                sample_loop.fallback = fallback_reason(error)
            if assembly is None:
                misses += sample_loop.fallback != too_small
                return own_code(indices)
            misses = 0
            if isinstance(assembly, Collated):
                return assembly.finished(sample_loop)
            if self._maker is None:
                return assembly.batch
            (pictures,) = assembly.pictures
            rows, images = self._maker.make(
                pictures, pool, generator, sample_loop, collate, as_bytes=self._spec.sends_bytes
            )
            if sample_loop.failed:
                assembly = self._evaluate(
                    sample_loop.without_skipped([*to_user_indices(indices)]), pool, collate
                )
            batch = replaced(assembly.batch, assembly.pictures[0], images)
            return rows.finished(batch) if images is rows.batch else batch

        return fetch if self.race is None else self.race.between(fetch, own_code, sample_loop)

    def _in_turn(
        self, maker: "ImageMaker", pool: Pool, sample_loop: SampleLoop, plain: Fetcher
    ) -> Fetcher:
        """Runs the method as written, for each sample, with only its transform compiled."""
        hooked = self._program.one_sample(maker.hook(torch.default_generator, live=True))
        dataset = self._program.dataset

        def sample(index: Any) -> Any:
            return hooked(index) if self._program.is_current() else dataset[index]

        def fetch(indices: Any) -> Any:
            if self._is_unchanged() and maker.has_same_circumstances():
                return self._plain_with(sample, pool, sample_loop)(indices)
            sample_loop.fallback = CHANGED
            return plain(indices)

        return fetch

    def _as_bound(
        self, state: WorkerState, pool: Pool, generator: torch.Generator, sample_loop: SampleLoop
    ) -> Fetcher:
        """The dataset's own code, with the method, globals and transform that were bound."""
        maker = self._maker
        sample = self._program.one_sample(maker and maker.hook(generator, live=False))
        plain = self._plain_with(sample, pool, sample_loop)

        def fetch(indices: Any) -> Any:
            if maker is None:
                return plain(indices)
            with maker.drawing_from(generator):
                return plain(indices)

        return functools.partial(state.run_as_written, fetch)

    def _plain_with(
        self, sample: Callable[[Any], Any], pool: Pool, sample_loop: SampleLoop
    ) -> Fetcher:
        """The plain fetcher, with `sample` in the place of the dataset's method."""
        dataset = self._nesting.around(FunctionDataset(sample))
        spec = dataclasses.replace(self._spec, dataset=dataset)
        return MapFetcher(spec, pool, sample_loop).fetch

    def _evaluate(self, indices: Any, pool: Pool, collate: Any) -> Assembly | Collated:
        result, pictures, count = self._run(indices, pool)
        if self.collation is not None:
            return self.collation.run(_without_images(result, pictures), count, pool)
        assembly = Assembly(result, count, collate)
        if assembly.pictures != ([] if pictures is None else [pictures]):
            raise NoPlan("images are compiled if the transformed one is returned, once")
        return assembly

    def _try_out(self) -> "tuple[int, list[Pictures]]":
        """Shows whether a plan is worth trying, and returns a sample's bytes and its images."""
        if not collation.is_default(self._spec.collate_fn):
            self.collation = CollateProgram(self._spec.collate_fn, self._program, self._first_few)
            return self.collation.sample_bytes, []
        first = self._evaluate([0], Pool(), default_collate)
        if collation.has_additions():
            raise NoPlan(_ONE_BY_ONE)
        return probes.tensor_bytes(first.batch), first.pictures

    def _min_batch_size(self) -> int:
        if self._maker is not None:
            return 1
        if extensions.is_table(self._program.dataset):
            return _MIN_TABLE_BATCH
        return _MIN_COLLATOR_BATCH if self.collation and self.collation.is_librarys else _MIN_BATCH

    def _race(self) -> Race | None:
        program = self._program
        if self.collation is not None:
            gains_when_large = self.collation.is_librarys and program.uses_extensions
            return Race(_SURE_COLLATOR_BATCH) if gains_when_large else Race()
        is_in_doubt = self._maker is None and program.uses_sequences and not program.uses_extensions
        return Race() if is_in_doubt else None

    def _first_few(self) -> tuple[Any, int]:
        """Some samples, and their number. The first alone is often an empty line."""
        try:
            result, pictures, count = self._run(range(_MIN_BATCH - 1), Pool())
        except Exception:
            result, pictures, count = self._run([0], Pool())
        return _without_images(result, pictures), count

    def _run(self, indices: Any, pool: Pool) -> "tuple[Any, Pictures | None, int]":
        """The samples, the images in them that are still to be made, and their number."""
        block, kind = self._nesting.inner_indices(indices)
        return *self._program.run(block, kind, pool), len(block)

    def _maker_for(self, pictures: "Pictures") -> "ImageMaker":
        require_vision()
        from stoker.planning.vision.image_maker import ImageMaker

        if isinstance(pictures.sources, list):
            self.files = length_hint(self._program.dataset)
        return ImageMaker(pictures, self._cache if self.files else None)

    def _suits(self, pictures: "list[Pictures]", *, live: bool) -> bool:
        if self._maker is None or not pictures:
            return self._maker is None and not pictures
        return self._maker.suits(pictures[0], live=live)

    def _is_unchanged(self) -> bool:
        if _torch.function_modes() or not self._code.is_unchanged():
            return False
        return self._nesting.is_unchanged()


def _without_images(result: Any, pictures: "Pictures | None") -> Any:
    if pictures is not None:
        raise NoPlan(_ONE_BY_ONE)
    return result
