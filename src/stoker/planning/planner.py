"""Choosing a plan for a dataset, and checking it before it is trusted."""

from collections.abc import Hashable
from typing import Protocol

import torch

from stoker import _torch
from stoker.diagnostics.data_warnings import warn
from stoker.diagnostics.explanation import Level, Step
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import Fetcher
from stoker.fetching.sample_loop import SampleLoop
from stoker.objects.datasets import innermost
from stoker.planning.cache import Cache, new_cache
from stoker.planning.checks import require_vision
from stoker.planning.gathering import GatherPlan
from stoker.planning.parts import check_parts
from stoker.planning.programs.plan import ProgramPlan
from stoker.planning.recognisers import is_gathered
from stoker.planning.shared_memory import Keep
from stoker.planning.source import NoPlan
from stoker.transport.pool import Pool


class Plan(Protocol):
    """A faster way to a dataset's batches. Making one runs no user code, and draws nothing."""

    #: A measure of the work in a sample.
    sample_bytes: int

    @property
    def level(self) -> Level:
        """`"full"` if its fetchers run no user code, so that threads can stand in for workers."""

    @property
    def draws(self) -> bool:
        """Whether it may draw from the generator that it is given."""

    def key(self) -> Hashable:
        """Equal for plans that `agrees` need not be asked about again."""

    def agrees(self) -> bool:
        """Compare it with the dataset on a few samples."""

    def steps(self) -> list[Step]: ...

    def needs_fork(self) -> str | None:
        """What it reads that a worker which is not forked may have another value of, if anything.

        Such a worker imports modules anew, and so misses what the main script did at run time.
        """

    def bound(self, keep: Keep) -> "Plan":
        """This plan on the dataset as it is now, which is what a worker would see."""

    def fetcher(
        self, pool: Pool, generator: torch.Generator | None, sample_loop: SampleLoop
    ) -> Fetcher:
        """A bound plan is given its worker's generator.

        Without one the fetcher draws from torch's, and notices changes between batches.
        """


class Planner:
    """Plans one loader's epochs. It keeps the cache, and which plans have been checked."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, bool] = {}
        self.cache: Cache | None = None

    def plan(self, spec: FetchSpec, cache_bytes: int) -> Plan | str:
        """A plan, or the reason why there is none."""
        try:
            plan = self._make(spec, cache_bytes)
            if (key := plan.key()) not in self._verdicts:
                self._verdicts[key] = _check(plan)
        except NoPlan as reason:
            return str(reason)
        return plan if self._verdicts[key] else "its plan gave other values"

    def _make(self, spec: FetchSpec, cache_bytes: int) -> Plan:
        if spec.is_stream:
            raise NoPlan("a stream is read in its own order")
        if not spec.batched:
            raise NoPlan("batch_size=None leaves batching to the dataset")
        if _torch.function_modes():
            raise NoPlan("a default device or another torch function mode is active")
        kept = self.cache
        self.cache = None

        def cache_for(files: int) -> Cache | None:
            if self.cache is None and files and cache_bytes and Cache.supported:
                fits = kept is not None and kept.budget == cache_bytes
                self.cache = kept if fits else new_cache(cache_bytes, files)
            return self.cache

        check_parts(spec.dataset)
        kind = type(next(innermost(spec.dataset), None))
        if kind.__module__.startswith("torchvision."):
            require_vision()
            from stoker.planning.vision.plan import ImagePlan, count_files

            return ImagePlan(spec, cache_for(count_files(spec.dataset)))
        if kind.__module__ == "builtins":
            raise NoPlan(f"{kind.__name__} is not a known dataset")
        if is_gathered(kind):
            return GatherPlan(spec)
        return ProgramPlan(spec, cache_for)


def _check(plan: Plan) -> bool:
    try:
        agrees = plan.agrees()
    except Exception as error:
        raise NoPlan("its first, middle or last sample cannot be read as planned") from error
    if not agrees:
        warn(
            "plan-mismatch",
            f"The plan ({plan.steps()[0].what}) gave other values than the dataset does, so the "
            "dataset runs as written. Please report this; optimize=False skips the check.",
        )
    return agrees
