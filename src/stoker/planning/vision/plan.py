"""The plan for a torchvision dataset."""

import contextlib
import copy
import dataclasses
import threading
from typing import Any

import torch
from torchvision import tv_tensors

from stoker import _torch
from stoker.diagnostics.explanation import Level, Step
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import Fetcher, MapFetcher
from stoker.fetching.sample_loop import SampleLoop
from stoker.objects.datasets import innermost
from stoker.planning.caching.cache import Cache
from stoker.planning.calls import dispatch
from stoker.planning.shared_memory import Keep
from stoker.planning.source import CHANGED, NoPlan
from stoker.planning.vision.fetcher import ImageFetcher
from stoker.planning.vision.images import Images
from stoker.planning.vision.nodes import Leaf, Tree
from stoker.planning.vision.pipeline import name_of
from stoker.planning.vision.runner import describe
from stoker.planning.vision.sources import KINDS, ImageSource
from stoker.planning.vision.steps import Fused
from stoker.planning.vision.watch import check_circumstances, circumstances
from stoker.planning.worker_state import WorkerState
from stoker.transport.pool import Pool

# A pipeline that changes more often in an epoch would spend longer on probes than it gains.
_MAX_REPLANS = 2


def _count_files(dataset: Any) -> int:
    folders = [d for d in innermost(dataset) if type(d) in KINDS and KINDS[type(d)].pixels is None]
    return sum(map(len, folders))


class ImagePlan:
    # Even small images are worth a thread.
    sample_bytes = 1 << 20
    draws = True
    min_batch_size = 1

    def __init__(self, spec: FetchSpec, cache: Cache | None) -> None:
        self._circumstances = circumstances()
        check_circumstances()
        self._spec = spec
        self.files = _count_files(spec.dataset)
        cache = cache if self.files else None
        self._cache = cache
        self.uses_cache = cache is not None
        is_stock = not collation.customised_type({tuple, torch.Tensor, tv_tensors.Image})
        self._collated = collation.is_default(spec.collate_fn) and is_stock
        self._tree = Tree(spec.dataset, cache, collated=self._collated)
        self._leaves = self._tree.leaves
        #: None unless the plan is bound.
        self._state: WorkerState | None = None
        steps = [step for leaf in self._leaves for step in leaf.pipeline.steps]
        # Each of torch's calls lets the GIL go. Threads that prepared batches side by side would
        # spend more time handing it over than working, so they take turns up to the one kernel.
        computes = any(s.computes for run in steps if isinstance(run, Fused) for s, _ in run.stages)
        self._lock = contextlib.nullcontext() if computes else threading.Lock()
        if cache is None and not any(isinstance(step, Fused) for step in steps):
            reasons = [
                f"{name_of(s.transform)}: {s.why}" for s in steps if not isinstance(s, Fused)
            ]
            raise NoPlan("; ".join(reasons) or "it has no transform")

    @property
    def level(self) -> Level:
        is_full = self._collated and not collation.has_additions()
        for leaf in self._leaves:
            steps = leaf.pipeline.steps
            is_full &= leaf.pipeline.is_fused and leaf.target_transform is None and bool(steps)
            # A bound plan would keep the values that it first read.
            is_full &= not leaf.pipeline.watch.reads_shared_memory
        return "full" if is_full else "partial"

    @property
    def can_be_bound(self) -> bool:
        return self.level == "full"

    def unknown_transforms(self) -> list[Any]:
        return [each for leaf in self._leaves for each in leaf.pipeline.unknown_transforms()]

    def cache_needs(self) -> dict[str, float]:
        needs: dict[str, float] = {}
        readers = [
            (leaf.runner.reader, leaf.dataset) for leaf in self._leaves if leaf.runner.reader
        ]
        total = sum(len(leaf.dataset) for leaf in self._leaves)
        for reader, dataset in readers:
            step = len(dataset) * len(readers) // 32 + 1
            paths = [dataset.samples[index][0] for index in range(0, len(dataset), step)]
            for what, size in reader.cache_needs(paths).items():
                needs[what] = needs.get(what, 0) + size * len(dataset) / total
        return needs

    def key(self) -> Any:
        return tuple(leaf.source.name for leaf in self._leaves)

    def agrees(self) -> bool:
        """Whether the first, middle and last samples are read as each dataset reads them."""
        for leaf in self._leaves:
            if leaf.runner.reader is None:
                bare = copy.copy(leaf.dataset)
                bare.transform = None
                bare.target_transform = None
                source = ImageSource(bare)
                pixels = source.pixels()
                for index in {0, len(pixels) // 2, len(pixels) - 1}:
                    image, label = bare[index]
                    ours = Images.of_array(pixels[index]).to_pillow()
                    if ours != image or repr(source.target(source.label(index))) != repr(label):
                        return False
        return True

    def steps(self) -> list[Step]:
        groups = dict.fromkeys(tuple(self._describe(leaf)) for leaf in self._leaves)
        steps = [step for group in groups for step in group]
        if not self._collated:
            return [*steps, Step(name_of(self._spec.collate_fn), "as written")]
        if len(groups) == 1 and steps[-1].how == "fused":
            return [*steps[:-1], Step(f"{steps[-1].what} + collate", "fused")]
        return [*steps, Step("collate", "into pooled memory")]

    def needs_fork(self) -> str | None:
        return next(filter(None, (leaf.runner.needs_fork() for leaf in self._leaves)), None)

    def bound(self, keep: Keep) -> "ImagePlan":
        """The stages are copies already, so only the datasets need binding."""
        spec = dataclasses.replace(self._spec, dataset=self._tree.snapshot(keep), as_worker=True)
        plan = ImagePlan(spec, self._cache)
        plan._state = WorkerState(plan._tree.code)
        return plan

    def fetcher(
        self, pool: Pool, generator: torch.Generator | None, sample_loop: SampleLoop
    ) -> Fetcher:
        if generator is not None:
            return self._fetcher(pool, generator, sample_loop)
        plan: ImagePlan | None = self
        fetch = self._fetcher(pool, torch.default_generator, sample_loop)
        replans = 0

        def guarded(indices: Any) -> Any:
            nonlocal plan, fetch, replans
            if plan is not None and not plan._is_current():
                plan = None
                fetch = MapFetcher(self._spec, pool, sample_loop).fetch
                replans += 1
                if replans <= _MAX_REPLANS and not _torch.function_modes():
                    with contextlib.suppress(NoPlan):
                        plan = ImagePlan(self._spec, self._cache)
                        fetch = plan._fetcher(pool, torch.default_generator, sample_loop)
            if plan is None:
                sample_loop.fallback = CHANGED
            return fetch(indices)

        return guarded

    def _fetcher(self, pool: Pool, generator: torch.Generator, sample_loop: SampleLoop) -> Fetcher:
        return ImageFetcher(
            dispatch.for_collation(self._spec),
            self._tree.root,
            pool,
            generator,
            sample_loop,
            collated=self._collated,
            is_full=self.level == "full",
            checks_samples=self._state is None and self._tree.checks_samples,
            lock=self._lock,
            state=self._state,
        ).fetch

    def _is_current(self) -> bool:
        return self._tree.is_unchanged() and self._circumstances == circumstances()

    def _describe(self, leaf: Leaf) -> list[Step]:
        steps = describe(leaf.runner, leaf.source.name if len(self._leaves) > 1 else "")
        if leaf.target_transform is not None:
            steps.append(Step("target_transform", "as written"))
        return steps
