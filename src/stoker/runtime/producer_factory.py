"""Making a worker's `BatchProducer`, wherever that worker runs."""

import functools

import torch

from stoker.fetching.config import EpochConfig, FetchSpec
from stoker.fetching.producer import BatchProducer, CompiledFetcher, WorkerContext
from stoker.fetching.worker_state import WorkerState
from stoker.planning.cache import Cache
from stoker.planning.protocol import Plan


def make_producer(
    spec: FetchSpec,
    epoch: EpochConfig,
    context: WorkerContext,
    state: WorkerState,
    *,
    plan: Plan | None = None,
    cache: Cache | None = None,
    generator: torch.Generator | None = None,
) -> BatchProducer:
    """Returns a producer that begins at `state`, and runs `plan` or else the dataset as written.

    `cache` is the plan's image cache. A plan that stands in for a worker process draws from that
    worker's `generator`, and any other from torch's global one.
    """
    compiled = None
    if plan is not None:
        compiled = CompiledFetcher(
            make=functools.partial(plan.fetcher, context.pool, generator),
            runs_user_code=plan.level != "full",
            report_hooks=[] if cache is None else [cache.add_to_report],
        )
    return BatchProducer(spec, epoch, context, state, compiled)
