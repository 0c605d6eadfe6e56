"""Deciding, from a loader's options, what runs and where."""

import dataclasses
import enum
import math
from typing import NamedTuple

import torch

from stoker.config import LoaderConfig
from stoker.delivery.transfer import parse_device
from stoker.execution.os_limits import usable_cores
from stoker.fetching.call_pool import is_asynchronous, reads_whole_batches
from stoker.fetching.config import FetchSpec
from stoker.objects.stateful import has_stateful_dataset
from stoker.planning.caching.cache import Cache
from stoker.planning.planner import Planner
from stoker.planning.programs.plan import BatchPlan
from stoker.planning.protocol import Plan, as_full, uses_cache
from stoker.planning.shared_memory import as_forked, as_spawned
from stoker.transport.late_writes import MIN_BYTES_FOR_THREADS


class Placement(enum.Enum):
    """Where batches are made."""

    #: In the training loop's thread.
    INLINE = enum.auto()
    THREADS = enum.auto()
    PROCESSES = enum.auto()


class ExecutionPlan(NamedTuple):
    """How one epoch's batches are made."""

    config: LoaderConfig
    fetch_spec: FetchSpec
    #: The compiled plan. If there is none, `reason` says why the dataset runs as written.
    compiled: Plan | None
    reason: str
    placement: Placement
    #: How many threads or processes there are.
    width: int
    #: Set under `cache=`.
    cache: Cache | None
    #: How many samples each worker keeps in flight, or 0 if it simply calls the dataset.
    concurrency: int
    #: How many later batches a worker must know of, to keep that many in flight.
    batches_ahead: int

    @property
    def uses_cache(self) -> bool:
        """Whether the plan or a `@cached` function may have anything to keep."""
        return self.cache is not None and (uses_cache(self.compiled) or bool(self.cache.declared))

    def bound_plan(self) -> Plan:
        """Returns the compiled plan on the dataset as workers would have it if they started now."""
        plan = as_full(self.compiled)
        assert plan is not None
        return plan.bound(as_forked if self.config.start_method == "fork" else as_spawned)


def plan_execution(config: LoaderConfig, planner: Planner, cache: Cache | None) -> ExecutionPlan:
    """Compiles the dataset if possible, and chooses where its batches are made."""
    spec = FetchSpec(config.dataset, config.collate_fn, config.batched, config.drop_last)
    is_cuda = config.device is not None and parse_device(config.device).type == "cuda"
    # The batches of a dataset with a state are compared when it is restored.
    if (is_cuda or config.executor is not None) and not has_stateful_dataset(spec.dataset):
        spec = dataclasses.replace(spec, sends_bytes=True)
    uses_threads = config.has_thread_context and config.num_workers > 0 and config.executor is None
    is_async = is_asynchronous(spec.dataset)
    concurrency = 0
    batches_ahead = 0
    planned: Plan | str
    if (config.concurrency > 1 or is_async) and not _batches_itself(spec):
        concurrency = config.concurrency
        planned = f"{concurrency} at a time, {'on an event loop' if is_async else 'on threads'}"
        # A worker's state must not hold what later batches have done to the dataset's own.
        if concurrency > 1 and not uses_threads and not has_stateful_dataset(spec.dataset):
            batches_ahead = -(-concurrency // (batch_size_of(config) or (8 if spec.batched else 1)))
    elif uses_threads:
        planned = "multiprocessing_context starts threads, which share the dataset"
    else:
        planned = planner.plan(spec, cache) if config.optimize else "optimize=False"
    if not isinstance(planned, str) and config.num_workers == 0:
        planned = too_small_for(planned, config) or planned
    compiled = None if isinstance(planned, str) else planned
    placement = _choose_placement(config, as_full(compiled))
    return ExecutionPlan(
        config=config,
        fetch_spec=spec,
        compiled=compiled,
        reason=planned if isinstance(planned, str) else "",
        placement=placement,
        width=_width(config, placement),
        cache=cache,
        concurrency=concurrency,
        batches_ahead=batches_ahead,
    )


def too_small_for(plan: Plan, config: LoaderConfig) -> str | None:
    """Returns the reason, if the plan would leave batches of this size to the dataset's code.

    Such a plan is still of use in the place of workers, as it spares starting them.
    """
    if (full := as_full(plan)) and (batch_size_of(config) or math.inf) < full.min_batch_size:
        return f"it is compiled for batches of {full.min_batch_size} or more, where that pays"
    return None


def needs_real_workers(config: LoaderConfig, plan: BatchPlan) -> str | None:
    """Names what the plan reads that a worker which is not forked may see differently, if any."""
    if config.start_method == "fork":
        return None
    return plan.needs_fork() if torch.get_default_dtype() is torch.float32 else "the default dtype"


def batch_size_of(config: LoaderConfig) -> int | None:
    """Returns the batch sampler's `batch_size`, if it has one."""
    size = getattr(config.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _batches_itself(spec: FetchSpec) -> bool:
    return spec.is_stream or (spec.batched and reads_whole_batches(spec.dataset))


def _choose_placement(config: LoaderConfig, plan: BatchPlan | None) -> Placement:
    if config.num_workers == 0:
        return Placement.INLINE
    if config.executor is not None:
        return Placement.PROCESSES
    if config.has_thread_context:
        return Placement.THREADS
    if plan is None or not plan.can_be_bound or config.worker_init_fn is not None:
        return Placement.PROCESSES
    if needs_real_workers(config, plan):
        return Placement.PROCESSES
    if has_stateful_dataset(config.dataset):  # Each worker's copy has a state of its own.
        return Placement.PROCESSES
    if plan.files >= _files_for_a_process(config) * config.num_workers:
        return Placement.PROCESSES
    is_small = plan.sample_bytes * (batch_size_of(config) or 64) < MIN_BYTES_FOR_THREADS
    transfers_ahead = config.pin_memory or config.device is not None
    if is_small and not plan.draws and not transfers_ahead:
        return Placement.INLINE
    return Placement.THREADS


def _files_for_a_process(config: LoaderConfig) -> int:
    """Returns how many files repay starting a worker.

    A thread takes the GIL a dozen times for each file, and waits for the training step every time.
    """
    return 2048 if config.start_method == "fork" or config.persistent_workers else 65_536


def _width(config: LoaderConfig, placement: Placement) -> int:
    if placement is Placement.THREADS and not config.has_thread_context:
        return min(config.num_workers, usable_cores())
    return 0 if placement is Placement.INLINE else config.num_workers
