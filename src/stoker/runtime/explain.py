"""Putting an `ExecutionPlan` into words, for `DataLoader.explain()`."""

from stoker.config import LoaderConfig
from stoker.diagnostics.explanation import Explanation, Level, Step
from stoker.fetching import collation
from stoker.planning.cache import format_size
from stoker.planning.protocol import as_full
from stoker.runtime.execution_plan import (
    ExecutionPlan,
    Placement,
    batch_size_of,
    needs_real_workers,
    too_small_for,
)

NOTHING_TO_CACHE = "there is nothing to cache: no plan decodes image files"


def explain(execution: ExecutionPlan) -> Explanation:
    """Returns the steps by which a batch is made, and what holds any of them back."""
    config = execution.config
    plan = execution.compiled
    full = as_full(plan)
    reason = execution.reason
    if plan is not None and (too_small := too_small_for(plan, config)):
        plan = None
        reason = too_small
    level: Level = "none" if plan is None else plan.level
    steps = _steps_as_written(config, reason) if plan is None else plan.steps()
    in_processes = execution.placement is Placement.PROCESSES
    if in_processes and config.worker_init_fn is not None:
        steps.insert(0, Step("worker_init_fn", "as written (it needs a process of its own)"))
        level = "partial" if level == "full" else level
    elif execution.placement is Placement.THREADS and config.worker_init_fn is not None:
        steps.insert(0, Step("worker_init_fn", "as written"))
    is_local = in_processes and config.executor is None
    if is_local and full is not None and (what := needs_real_workers(config, full)):
        how = f"in processes (under {config.start_method}, they may see it differently)"
        steps.insert(0, Step(f"reading {what}", how))
    if execution.cache_bytes:
        use = "images before the first random or unfused step"
        use = use if execution.uses_cache else f"unused ({NOTHING_TO_CACHE})"
        steps.append(Step(f"cache of {format_size(execution.cache_bytes)}", use))
    return Explanation(level, _subject(config), _placement(execution), tuple(steps))


def _steps_as_written(config: LoaderConfig, reason: str) -> list[Step]:
    read = Step(type(config.dataset).__name__, f"as written ({reason})")
    return [read, collation.describe(config.collate_fn)]


def _subject(config: LoaderConfig) -> str:
    parts = [type(config.dataset).__name__]
    # A stream's length may cost a pass over it.
    if not config.is_stream and hasattr(config.dataset, "__len__"):
        parts.append(f"{len(config.dataset):,} samples")
    if not config.batched:
        parts.append("not batched")
    elif size := batch_size_of(config):
        parts.append(f"batches of {size:,}")
    else:
        parts.append(f"batches from {type(config.batch_sampler).__name__}")
    return ", ".join(parts)


def _placement(execution: ExecutionPlan) -> str:
    width = execution.width
    if execution.placement is Placement.INLINE:
        return "in the training process"
    if execution.placement is Placement.THREADS:
        return f"on {width} threads" if width > 1 else "on 1 thread"
    processes = f"in {width} worker processes" if width > 1 else "in 1 worker process"
    backend = execution.config.executor
    return processes if backend is None else f"{processes} on {backend._name}"
