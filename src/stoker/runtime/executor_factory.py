"""Starting the executor that an `ExecutionPlan` asks for.

The starters are functions, because an interrupt makes the worker pool start a second executor.
"""

import functools
from collections.abc import Callable

import torch

from stoker.checkpoint.progress import EpochProgress
from stoker.config import LoaderConfig
from stoker.execution.processes import ProcessExecutor
from stoker.execution.protocol import Executor
from stoker.execution.threads import ThreadExecutor
from stoker.fetching.producer import WorkerContext
from stoker.fetching.sample_loop import WHOLE_BATCH
from stoker.planning.programs.plan import BatchPlan
from stoker.planning.protocol import Plan
from stoker.randomness.generators import Generators, adapt
from stoker.runtime.execution_plan import ExecutionPlan
from stoker.runtime.producer_factory import make_producer
from stoker.runtime.resources import LoaderResources
from stoker.runtime.thread_workers import ThreadWorker, ThreadWorkers
from stoker.runtime.worker_spec import WorkerSpec
from stoker.transport.pool import MAX_IDLE_BATCHES


def thread_starter(
    execution: ExecutionPlan, resources: LoaderResources
) -> Callable[[EpochProgress], Executor]:
    """Returns a function that starts threads, each at a worker's last delivered state."""
    config = execution.config
    resources.pool.max_idle_batches = MAX_IDLE_BATCHES + config.num_workers * config.prefetch_factor
    if execution.compiled is None:
        return functools.partial(_start_thread_context, execution, resources)
    return functools.partial(_start_plan_threads, execution.bound_plan(), execution, resources)


def process_starter(
    config: LoaderConfig, resources: LoaderResources, prefetch: int, *, withdrawable: bool
) -> Callable[[WorkerSpec], Executor]:
    """Returns a function that starts worker processes, here or on the loader's `executor=`."""
    workers = config.num_workers
    if (backend := config.executor) is not None:
        resources.pool.max_idle_batches = MAX_IDLE_BATCHES + workers * prefetch
        return lambda spec: backend._start(spec, workers, resources.pool)
    context = config.multiprocessing_context
    return lambda spec: ProcessExecutor(
        spec, workers, prefetch, context, resources.spare_segments, withdrawable=withdrawable
    )


def worker_spec_for(
    execution: ExecutionPlan, resources: LoaderResources, progress: EpochProgress
) -> WorkerSpec:
    """Returns what an epoch's new worker processes are to do."""
    config = execution.config
    checks = resources.checks
    held = resources.epochs.held_generators(config)
    inherited_states = held.read() if progress.config.seed_keys is None else {}
    for name in resources.epochs.take_unrestored().keys() - held.keys():
        checks.warn_unrestored(name)
    checks.expect_new_workers(config.num_workers, inherited_states)
    return WorkerSpec(
        fetch_spec=execution.fetch_spec,
        epoch=progress.worker_config(),
        states=progress.delivered_states.copy(),
        held_generators=held,
        inherited_states=inherited_states,
        worker_init_fn=config.worker_init_fn,
        planner=None if execution.compiled is None else resources.planner,
        cache=execution.cache,
        checks_stream=config.is_stream and config.num_workers > 1 and checks.wants_stream_digests,
        checks_generators=checks.wants_copied_generators,
        concurrency=execution.concurrency,
        reads_ahead=execution.batches_ahead > 0,
    )


def _start_plan_threads(
    plan: Plan, execution: ExecutionPlan, resources: LoaderResources, progress: EpochProgress
) -> Executor:
    """Starts threads that run a bound plan, with a generator for each worker."""
    producers = []
    statuses = [[WHOLE_BATCH] for _ in progress.delivered_states]
    for worker, state in enumerate(progress.delivered_states):
        generator = torch.Generator().manual_seed(progress.config.base_seed + worker)
        generators = {"torch": adapt(generator)} if plan.draws else {}
        find_generators = functools.partial(Generators, generators)
        producer = make_producer(
            execution.fetch_spec,
            progress.config,
            WorkerContext(resources.pool, find_generators, worker, status=statuses[worker]),
            state,
            plan=plan,
            cache=execution.cache,
            generator=generator,
        )
        producers.append(producer)
    only_writes = isinstance(plan, BatchPlan) and plan.has_one_kernel
    return ThreadExecutor(producers, statuses, execution.width, only_writes=only_writes)


def _start_thread_context(
    execution: ExecutionPlan, resources: LoaderResources, progress: EpochProgress
) -> Executor:
    """Starts threads that run the user's code, as `multiprocessing_context` asks."""
    seeds_globals = progress.config.seed_keys is None and not progress.delivered
    if not seeds_globals:
        resources.warner.warn(
            "thread-workers",
            "multiprocessing_context starts threads, which share the dataset and the training "
            "process's generators. seed= and a resume give the same order of samples, but not the "
            "same random draws or state in the dataset. For those, use processes or num_workers=0.",
        )
    workers = [
        ThreadWorker(execution, resources.pool, number, state)
        for number, state in enumerate(progress.delivered_states)
    ]
    return ThreadWorkers(
        workers, execution.config.dataset, progress.worker_config(), seeds_globals=seeds_globals
    )
