"""Making the executor that a strategy asks for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker.checkpoint.progress import EpochProgress
from stoker.execution.processes import ProcessExecutor
from stoker.execution.protocol import Executor, RemoteBackend
from stoker.execution.threads import ThreadExecutor
from stoker.fetching.producer import BatchProducer, WorkerContext
from stoker.fetching.sample_loop import WHOLE_BATCH
from stoker.loader.options import option
from stoker.planning.planner import Plan
from stoker.randomness.generators import Generators, adapt
from stoker.runtime.execution_plan import ExecutionPlan, bind
from stoker.runtime.resources import LoaderResources
from stoker.runtime.thread_workers import ThreadWorker, ThreadWorkers
from stoker.runtime.worker_spec import Briefing, WorkerSpec
from stoker.transport.pool import MAX_IDLE_BATCHES


def briefing_for(progress: EpochProgress) -> Briefing:
    is_mid_epoch = progress.delivered > 0
    return Briefing(progress.duty, progress.base_seed, progress.shared_seed, is_mid_epoch)


def on_threads(
    loader: DataLoader[Any], supplies: LoaderResources, strategy: ExecutionPlan
) -> Callable[[EpochProgress], Executor]:
    """A function that starts threads, each of which plays a worker from its mark."""
    supplies.pool.max_idle_batches = MAX_IDLE_BATCHES + loader.num_workers * (
        loader.prefetch_factor or 0
    )
    if isinstance(strategy.plan, str):
        return functools.partial(_for_thread_context, loader.worker_init_fn, supplies, strategy)
    return functools.partial(_for_plan, bind(loader, strategy.plan), supplies, strategy)


def _for_plan(
    plan: Plan, supplies: LoaderResources, strategy: ExecutionPlan, progress: EpochProgress
) -> Executor:
    """Start threads that run a bound plan, with a generator for each worker."""
    pool, cache = supplies.pool, supplies.planner.cache
    shifts, boards = [], [[WHOLE_BATCH] for _ in progress.marks]
    for worker, mark in enumerate(progress.marks):
        generator = torch.Generator().manual_seed(progress.base_seed + worker)
        generators = Generators({"torch": adapt(generator)} if plan.draws else {})
        post = WorkerContext(
            pool, functools.partial(Generators, generators), worker, board=boards[worker]
        )
        if cache is not None:
            post.witnesses.append(cache.witness)
        planned = functools.partial(plan.fetcher, pool, generator)
        shifts.append(BatchProducer(strategy.recipe, planned, progress.duty, post, mark))
    return ThreadExecutor(shifts, boards, strategy.width)


def _for_thread_context(
    worker_init_fn: Callable[[int], None] | None,
    supplies: LoaderResources,
    strategy: ExecutionPlan,
    progress: EpochProgress,
) -> Executor:
    """Start threads that run the user's code, as `multiprocessing_context` asks."""
    numbers = range(len(progress.marks))
    seeds = progress.duty.keys is None and not progress.delivered
    if not seeds:
        supplies.ledger.warner.warn(
            "thread workers",
            "multiprocessing_context starts threads, which share the dataset and the training "
            "process's generators. seed= and a resume give the same order of samples, but not the "
            "same random draws or state in the dataset. For those, use processes or num_workers=0.",
        )
    workers = [
        ThreadWorker(strategy.recipe, supplies.pool, number, strategy.concurrency)
        for number in numbers
    ]
    briefing = briefing_for(progress)
    return ThreadWorkers(
        workers,
        strategy.recipe.dataset,
        worker_init_fn,
        briefing,
        progress.marks.copy(),
        seeds=seeds,
    )


def job_for(
    loader: DataLoader[Any],
    supplies: LoaderResources,
    strategy: ExecutionPlan,
    progress: EpochProgress,
) -> WorkerSpec:
    traps, is_seeded = supplies.traps, progress.duty.keys is not None
    held = supplies.ledger.holdings(loader)
    inherited = {} if is_seeded else held.read()
    for name in supplies.ledger.take_unrestored().keys() - held.keys():
        traps.note_unrestored(name)
    traps.note_new_workers(loader, inherited)
    return WorkerSpec(
        recipe=strategy.recipe,
        briefing=briefing_for(progress),
        marks=progress.marks.copy(),
        held=held,
        inherited=inherited,
        worker_init_fn=loader.worker_init_fn,
        planner=None if isinstance(strategy.plan, str) else supplies.planner,
        cache_bytes=strategy.cache_bytes,
        doubts_stream=strategy.recipe.is_stream and len(progress.marks) > 1 and traps.doubts_stream,
        doubts_generators=traps.doubts_generators,
        concurrency=strategy.concurrency,
        looks_ahead=strategy.batches_ahead > 0,
    )


def in_processes(
    loader: DataLoader[Any], supplies: LoaderResources, prefetch: int, *, free: bool
) -> Callable[[WorkerSpec], Executor]:
    """A function that starts worker processes for a job."""
    workers, context = loader.num_workers, loader.multiprocessing_context
    cluster: RemoteBackend | None = option(loader, "executor")
    if cluster is not None:
        supplies.pool.max_idle_batches = MAX_IDLE_BATCHES + workers * prefetch
        return lambda job: cluster._start(job, workers, supplies.pool)
    loader.check_worker_number_rationality()
    return lambda job: ProcessExecutor(
        job, workers, prefetch, context, supplies.spare_segments, withdrawable=free
    )
