"""Making a worker's `BatchProducer`, wherever that worker runs."""

import functools

import torch

from stoker.fetching.config import EpochConfig, FetchSpec
from stoker.fetching.producer import BatchProducer, CompiledFetcher, WorkerContext
from stoker.fetching.worker_state import WorkerState
from stoker.planning.caching.cache import Cache, Inventory
from stoker.planning.caching.memoizer import Memoizer
from stoker.planning.protocol import Plan, as_full
from stoker.randomness.generators import Generators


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

    A plan that stands in for a worker process draws from that worker's `generator`, and any other
    from torch's global one.
    """
    compiled = None
    if plan is not None:
        make = functools.partial(plan.fetcher, context.pool, generator)
        compiled = CompiledFetcher(make, runs_user_code=plan.level != "full")
    producer = BatchProducer(spec, epoch, context, state, compiled)
    if cache is not None:
        producer.add_report_hook(cache.add_to_report)
        if as_full(plan) is None:
            # Samples that are made at the same time would be blamed for each other's draws.
            find = Generators if context.call_pool else functools.cache(context.find_generators)
            producer.around_user_code = Memoizer(cache, Inventory(spec), find).run
    return producer
