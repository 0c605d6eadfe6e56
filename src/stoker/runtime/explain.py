"""Putting an `ExecutionPlan` into words, for `DataLoader.explain()`."""

import contextlib
from typing import cast

from stoker.config import LoaderConfig
from stoker.diagnostics.explanation import Explanation, Level, Step
from stoker.diagnostics.stats import StatsAccumulator, format_size
from stoker.fetching import collation
from stoker.planning.caching.sizes import parse_size
from stoker.planning.protocol import CachingPlan, as_full, uses_cache
from stoker.planning.refusals import NoPlan
from stoker.runtime.execution_plan import (
    ExecutionPlan,
    Placement,
    batch_size_of,
    needs_real_workers,
    too_small_for,
)

NOTHING_TO_CACHE = "there is nothing to cache: no slow work is known to be repeatable"

# A sixteenth of a budget may go to the table of keys.
_WITH_TABLE = 16 / 15


def explain(execution: ExecutionPlan, last: StatsAccumulator | None) -> Explanation:
    """Returns the steps by which a batch is made. `last` has the latest epoch's totals, if any."""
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
    needed = 0
    if budget := parse_size(config.cache):
        sizes = _cache_sizes(execution, last)
        needed = round(sum(sizes.values()) * _WITH_TABLE)
        steps += _cache_steps(execution, budget, sizes, needed)
    return Explanation(level, _subject(config), _placement(execution), tuple(steps), needed)


def _cache_sizes(execution: ExecutionPlan, last: StatsAccumulator | None) -> dict[str, float]:
    """Returns the bytes that would hold each kind of result for the whole dataset, where known."""
    if (cache := execution.cache) is None:
        return {}
    for_a_sample: dict[str, float] = {}
    if last is not None and last.samples and last.cache_needs:
        for_a_sample = {what: size / last.samples for what, size in last.cache_needs.items()}
    elif uses_cache(execution.compiled):
        with contextlib.suppress(NoPlan):
            for_a_sample = cast(CachingPlan, execution.compiled).cache_needs()
    samples = cache.samples or (last.samples if last else 0)
    return {what: size * samples for what, size in for_a_sample.items()}


def _cache_steps(
    execution: ExecutionPlan, budget: int, sizes: dict[str, float], needed: int
) -> list[Step]:
    title = f"cache of {format_size(budget)}"
    if execution.cache is None or not (execution.uses_cache or sizes):
        return [Step(title, f"unused ({NOTHING_TO_CACHE})")]
    kept = {what: f"about {format_size(size)}" for what, size in sizes.items()}
    for name in execution.cache.declared:
        kept.setdefault(f"the results of {name}", "declared by @cached; measured once it has run")
    verdict = f"about {format_size(needed)} would hold all of this"
    if not sizes:
        verdict = "what is worth keeping is measured once it has run"
    return [Step(title, verdict), *(Step(f"  {what}", how) for what, how in kept.items())]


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
