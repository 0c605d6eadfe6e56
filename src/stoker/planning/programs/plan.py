"""The plan for a user's own dataset, alone or in any nesting of `Subset`."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from stoker import _torch
from stoker.diagnostics.explanation import Level, Step
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import Fetcher, MapFetcher
from stoker.fetching.sample_loop import FunctionDataset, SampleLoop
from stoker.objects.comparison import batch_signature
from stoker.planning.checks import require_vision
from stoker.planning.patches import combined
from stoker.planning.programs.assembly import Assembly
from stoker.planning.programs.program import Program
from stoker.planning.recognisers import check_methods
from stoker.planning.shared_memory import Keep
from stoker.planning.source import CHANGED, GiveWay, NoPlan, as_block, fallback_reason
from stoker.planning.worker_state import WorkerState
from stoker.planning.wrappers import check_indices, select
from stoker.sampling.cursor import IndexArray, to_user_indices
from stoker.transport.pool import Pool
from stoker.transport.unconverted import replaced

if TYPE_CHECKING:
    from stoker.planning.caching.cache import Cache
    from stoker.planning.programs.pictures import Pictures
    from stoker.planning.vision.image_maker import ImageMaker

# For fewer samples than this, the dataset's own code is as quick.
_MIN_BATCH = 8
_TOO_SMALL = f"with fewer than {_MIN_BATCH} samples, the dataset's own code is as quick"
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
        self._subsets: list[Any] = []
        dataset = spec.dataset
        while type(dataset) is Subset:
            check_methods(dataset)
            check_indices(dataset)
            self._subsets.append(dataset)
            dataset = dataset.dataset
        self._program = Program(dataset)
        #: None unless the plan is bound.
        self._state: WorkerState | None = None
        # Before the first run, so that a replaced function is named, and is not called.
        self._program.bypassed(in_subset=bool(self._subsets))
        # One sample says whether it is worth trying. Every batch is checked for itself.
        try:
            first = self._evaluate([0], Pool(), default_collate)
        except NoPlan:
            raise
        except Exception as error:
            raise NoPlan("its first sample cannot be read as planned") from error
        if not collation.is_default(spec.collate_fn) or collation.has_additions():
            raise NoPlan("collate_fn or default_collate_fn_map takes the samples one by one")
        self._maker = self._maker_for(first.pictures[0]) if first.pictures else None
        self._code = self._program.bypassed(in_subset=bool(self._subsets))
        if self._maker is not None:
            self._code = combined(self._code, self._maker.code)
            if self._program.fits_snapshot:
                self._program.one_sample(self._maker)  # Raises if it cannot be rewritten.
            elif self._maker.calls_user_code:
                raise NoPlan("its transform calls code that could change what it reads")
        self.min_batch_size = _MIN_BATCH if self._maker is None else 1
        self.can_be_bound = self._program.fits_snapshot and self.level == "full"
        size = _bytes(first.batch)
        # Most of a small batch's work holds the GIL, so threads need a larger one to pay.
        self.sample_bytes = size // 8 if self._maker is None else 1 << 20
        if self._maker is None and size > _MAX_SAMPLE_BYTES:
            raise NoPlan("samples this large are made as quickly one by one")

    @property
    def level(self) -> Level:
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
        return self._program.code, self._maker is None

    def agrees(self) -> bool:
        if self._maker is not None:
            return True  # Its stages are probed, and calling the dataset would draw.
        dataset = self._spec.dataset
        for index in range(3):
            try:
                planned = self._evaluate([index], Pool(), default_collate).batch
            except Exception:
                continue
            if batch_signature(planned) != batch_signature(default_collate([dataset[index]])):
                return False
        return True

    def steps(self) -> list[Step]:
        if self._maker is not None and self._maker.calls_user_code:
            why = "the transform calls code that could change what it reads"
            method = Step(f"{self._program.name}.__getitem__", f"as written ({why})")
            return [method, *self._maker.steps(), Step("collate", "into pooled memory")]
        steps = [Step(f"{self._program.name}.__getitem__", "run on a batch at a time")]
        steps += [] if self._maker is None else self._maker.steps()
        return [*steps, Step("collate", "fused")]

    def unknown_transforms(self) -> list[Any]:
        return [] if self._maker is None else self._maker.unknown_transforms()

    def needs_fork(self) -> str | None:
        of_images = None if self._maker is None else self._maker.needs_fork()
        return self._program.needs_fork() or of_images

    def bound(self, keep: Keep) -> "ProgramPlan":
        plan = copy.copy(self)
        plan._program = self._program.snapshot()
        plan._subsets = []
        plan._state = WorkerState(self._code)
        dataset = plan._program.dataset
        for subset in reversed(self._subsets):
            twin = copy.copy(subset)
            twin.dataset = dataset
            twin.indices = keep(subset.indices)
            plan._subsets.insert(0, twin)
            dataset = twin
        plan._spec = dataclasses.replace(self._spec, dataset=dataset, as_worker=True)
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
        misses = 0

        def start(indices: Any, collate: collation.Collate) -> Assembly:
            """Raises if the dataset's own code is to give the batch, or the usual error."""
            if state is None and not (table == _torch.collate_fn_map and self._is_unchanged()):
                raise GiveWay(CHANGED)
            size = len(indices.array if type(indices) is IndexArray else indices)
            is_small = size < self.min_batch_size
            is_paused = misses >= _MAX_MISSES and misses % _RETRY_INTERVAL
            # The dataset's own code would see a setting that was changed after binding.
            if (is_small or is_paused) and (state is None or state.is_current()):
                raise GiveWay(_TOO_SMALL if is_small else _PAUSED)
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
                misses += sample_loop.fallback != _TOO_SMALL
                return own_code(indices)
            misses = 0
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

        return fetch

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
        dataset: Any = FunctionDataset(sample)
        for subset in reversed(self._subsets):
            dataset = Subset(dataset, subset.indices)
        spec = dataclasses.replace(self._spec, dataset=dataset)
        return MapFetcher(spec, pool, sample_loop).fetch

    def _evaluate(self, indices: Any, pool: Pool, collate: Any) -> Assembly:
        for subset in self._subsets:
            block = as_block(indices)
            chosen = subset.indices
            if type(chosen) in (list, tuple):
                indices = list(map(chosen.__getitem__, block.tolist()))
            else:
                indices = select(chosen, block)
                indices = IndexArray(indices) if type(chosen) is range else indices
                if type(chosen) is torch.Tensor:
                    raise NoPlan("its Subset's indices are a tensor; a list would be compiled")
        block = as_block(indices)
        result, pictures = self._program.run(block, _index_type(indices), pool)
        assembly = Assembly(result, len(block), collate)
        if assembly.pictures != ([] if pictures is None else [pictures]):
            raise NoPlan("images are compiled if the transformed one is returned, once")
        return assembly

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
        if not self._subsets:
            return True
        inner = [*self._subsets[1:], self._program.dataset]
        return all(
            type(subset) is Subset and subset.dataset is held and "__getitems__" not in vars(subset)
            for subset, held in zip(self._subsets, inner, strict=False)
        )


def _bytes(batch: Any) -> int:
    if isinstance(batch, dict | list):
        return sum(map(_bytes, batch.values() if isinstance(batch, dict) else batch))
    return batch.nbytes if isinstance(batch, torch.Tensor) else 0


def _index_type(indices: Any) -> type:
    """The type that the method would be given. NumPy's integers divide and convert otherwise."""
    if type(indices) is IndexArray or type(indices) is range:
        return int
    kinds = set(map(type, indices if type(indices) in (list, tuple) else indices[:1]))
    if kinds not in ({int}, {np.int64}):
        raise NoPlan("its indices are not all Python's ints, or all NumPy's int64")
    return kinds.pop()
