"""What the rest of the loader asks of a plan."""

from typing import Protocol

import torch

from stoker.diagnostics.explanation import Level, Step
from stoker.fetching.fetchers import Fetcher
from stoker.fetching.sample_loop import SampleLoop
from stoker.planning.programs.plan import BatchPlan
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
    return plan if isinstance(plan, BatchPlan) and plan.level == "full" else None
