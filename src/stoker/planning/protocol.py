"""What the rest of the loader asks of a plan."""

from collections.abc import Hashable
from typing import Any, Protocol, cast

import torch

from stoker.diagnostics.explanation import Level, Step
from stoker.fetching.fetchers import Fetcher
from stoker.fetching.sample_loop import SampleLoop
from stoker.planning.shared_memory import Keep
from stoker.transport.pool import Pool


class Plan(Protocol):
    """A faster way to a dataset's batches. Making one runs no user code, and draws nothing."""

    @property
    def level(self) -> Level:
        """`"full"` if its fetchers run no user code."""

    @property
    def draws(self) -> bool:
        """Whether it may draw from the generator that it is given."""

    def steps(self) -> list[Step]:
        """Returns its lines for `explain()`."""

    def fetcher(
        self, pool: Pool, generator: torch.Generator | None, sample_loop: SampleLoop
    ) -> Fetcher:
        """Returns one worker's fetcher, which sets `sample_loop.fallback` if it runs as written.

        A bound plan is given its worker's generator. Without one the fetcher draws from torch's,
        and notices changes between batches.
        """


class BatchPlan(Plan, Protocol):
    """A plan that stands in for the dataset's `__getitem__`. Every `"full"` plan is one."""

    #: A measure of the work in a sample.
    sample_bytes: int
    #: How many files an epoch decodes.
    files: int
    #: A smaller batch is left to the dataset's own code, which is quicker for it.
    min_batch_size: int

    @property
    def can_be_bound(self) -> bool:
        """Whether `bound` can keep all that it reads, so that threads can stand in for workers."""

    def key(self) -> Hashable:
        """Returns a value that is equal for plans that `agrees` need not be asked about again."""

    def agrees(self) -> bool:
        """Compares it with the dataset on a few samples."""

    def unknown_transforms(self) -> list[Any]:
        """Returns the transforms that it has no kernel for, and calls as they are written."""

    def needs_fork(self) -> str | None:
        """Names what it reads that a worker which is not forked may see differently, if anything.

        Such a worker imports modules anew, and so misses what the main script did at run time.
        """

    def bound(self, keep: Keep) -> "BatchPlan":
        """Returns this plan on the dataset as it is now, which is what a worker would see."""


class CachingPlan(Protocol):
    """A plan that may keep results in the loader's cache."""

    uses_cache: bool

    def cache_needs(self) -> dict[str, float]:
        """Returns the mean bytes for a sample, by the description of each thing that it keeps."""


def uses_cache(plan: Plan | None) -> bool:
    """Returns whether a plan is a `CachingPlan` with something to keep."""
    return getattr(plan, "uses_cache", False)


def as_full(plan: Plan | None) -> BatchPlan | None:
    """Returns the plan if it runs no user code, and otherwise None."""
    return cast(BatchPlan, plan) if plan is not None and plan.level == "full" else None
