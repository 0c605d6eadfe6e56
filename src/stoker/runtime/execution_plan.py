"""Deciding, from a loader's options as they are now, what runs and where."""

import enum
import multiprocessing
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker import _torch
from stoker.diagnostics.explanation import Explanation, Level, Step
from stoker.execution.os_limits import usable_cores
from stoker.fetching import collation
from stoker.fetching.call_pool import is_asynchronous, reads_whole_batches
from stoker.fetching.fetchers import FetchSpec
from stoker.loader.compatibility import has_thread_workers
from stoker.loader.options import option
from stoker.objects.stateful import has_stateful_dataset
from stoker.planning.cache import format_size, parse_size
from stoker.planning.planner import Plan, Planner
from stoker.planning.shared_memory import as_forked, as_spawned

# Gathering a smaller batch takes less time than handing it to a thread and back.
_MIN_BYTES_FOR_THREADS = 512 << 10
NOTHING_TO_CACHE = "there is nothing to cache: no plan decodes image files"


class Placement(enum.Enum):
    INLINE = enum.auto()
    THREADS = enum.auto()
    PROCESSES = enum.auto()


@dataclass(frozen=True)
class ExecutionPlan:
    recipe: FetchSpec
    #: Or the reason why there is none.
    plan: Plan | str
    place: Placement
    #: How many threads or processes.
    width: int
    #: What the user allows, and whether there is anything to keep in it.
    cache_bytes: int
    caches: bool
    #: Samples in flight in each worker; 0 if they are simply called.
    concurrency: int = 0
    #: How many later batches a worker must know of, to keep that many in flight.
    batches_ahead: int = 0


def choose(loader: DataLoader[Any], planner: Planner) -> ExecutionPlan:
    recipe = FetchSpec(
        loader.dataset, loader.collate_fn, _torch.is_batched(loader), loader.drop_last
    )
    budget = parse_size(option(loader, "cache"))
    width = option(loader, "concurrency")
    on_threads = _uses_thread_context(loader)
    if (width > 1 or is_asynchronous(recipe.dataset)) and not _reads_in_its_own_way(recipe):
        # A mark must not hold what later batches have done to the dataset's own state.
        looks_ahead = width > 1 and not on_threads and not has_stateful_dataset(recipe.dataset)
        ahead = -(-width // (_batch_size(loader) or (8 if recipe.batched else 1))) * looks_ahead
        how = "on an event loop" if is_asynchronous(recipe.dataset) else "on threads"
        reason = f"{width} at a time, {how}"
        return ExecutionPlan(
            recipe, reason, *_choose_place(loader, reason), budget, False, width, ahead
        )
    if on_threads:
        reason = "multiprocessing_context starts threads, which share the dataset"
        return ExecutionPlan(recipe, reason, *_choose_place(loader, reason), budget, False)
    plan = planner.plan(recipe, budget) if option(loader, "optimize") else "optimize=False"
    caches = not isinstance(plan, str) and planner.cache is not None
    return ExecutionPlan(recipe, plan, *_choose_place(loader, plan), budget, caches)


def start_method(loader: DataLoader[Any]) -> str:
    """How torch would start this loader's workers. Asking does not fix the default."""
    if (context := loader.multiprocessing_context) is not None:
        return str(context.get_start_method())
    default = multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_start_method(allow_none=True) or default


def bind(loader: DataLoader[Any], plan: Plan) -> Plan:
    """The plan, on the dataset as this loader's workers would have it if they started now."""
    return plan.bound(as_forked if start_method(loader) == "fork" else as_spawned)


def _needs_fork(loader: DataLoader[Any], plan: Plan) -> str | None:
    """What only a real worker can know the value of, as this loader's are not forked."""
    if start_method(loader) == "fork":
        return None
    is_builtin = torch.get_default_dtype() is torch.float32
    return plan.needs_fork() if is_builtin else "the default dtype"


def _uses_thread_context(loader: DataLoader[Any]) -> bool:
    is_local = loader.num_workers > 0 and option(loader, "executor") is None
    return is_local and has_thread_workers(loader)


def _reads_in_its_own_way(recipe: FetchSpec) -> bool:
    return recipe.is_stream or (recipe.batched and reads_whole_batches(recipe.dataset))


def _choose_place(loader: DataLoader[Any], plan: Plan | str) -> tuple[Placement, int]:
    workers = loader.num_workers
    if workers == 0:
        return Placement.INLINE, 0
    if option(loader, "executor") is not None:
        return Placement.PROCESSES, workers
    if has_thread_workers(loader):
        return Placement.THREADS, workers
    if isinstance(plan, str) or plan.level != "full" or loader.worker_init_fn is not None:
        return Placement.PROCESSES, workers
    if _needs_fork(loader, plan):
        return Placement.PROCESSES, workers
    if has_stateful_dataset(loader.dataset):  # Each worker's copy has a state of its own.
        return Placement.PROCESSES, workers
    is_small = plan.sample_bytes * (_batch_size(loader) or 64) < _MIN_BYTES_FOR_THREADS
    is_carried_ahead = loader.pin_memory or option(loader, "device") is not None
    if is_small and not plan.draws and not is_carried_ahead:
        return Placement.INLINE, 0
    return Placement.THREADS, min(workers, usable_cores())


def explain(loader: DataLoader[Any], strategy: ExecutionPlan) -> Explanation:
    recipe, plan = strategy.recipe, strategy.plan
    name = type(recipe.dataset).__name__
    level: Level
    if not isinstance(plan, str):
        level, steps = plan.level, plan.steps()
    else:
        level, steps = "none", [Step(name, f"as written ({plan})")]
        if collation.is_default(recipe.collate_fn):
            steps.append(Step("collate", "into pooled memory"))
        else:
            steps.append(Step(getattr(recipe.collate_fn, "__name__", "collate_fn"), "as written"))
    if strategy.place is Placement.PROCESSES and loader.worker_init_fn is not None:
        steps.insert(0, Step("worker_init_fn", "as written (it needs a process of its own)"))
        level = "partial" if level == "full" else level
    elif strategy.place is Placement.THREADS and loader.worker_init_fn is not None:
        steps.insert(0, Step("worker_init_fn", "as written"))
    is_local = strategy.place is Placement.PROCESSES and option(loader, "executor") is None
    if is_local and not isinstance(plan, str) and (what := _needs_fork(loader, plan)):
        how = f"in processes (under {start_method(loader)}, they may see it differently)"
        steps.insert(0, Step(f"reading {what}", how))
    if strategy.cache_bytes:
        use = "images before the first random or unfused step"
        use = use if strategy.caches else f"unused ({NOTHING_TO_CACHE})"
        steps.append(Step(f"cache of {format_size(strategy.cache_bytes)}", use))
    place = _place(strategy)
    if (
        strategy.place is Placement.PROCESSES
        and (cluster := option(loader, "executor")) is not None
    ):
        place += f" on {cluster._name}"
    return Explanation(level, _subject(loader, recipe), place, tuple(steps))


def _batch_size(loader: DataLoader[Any]) -> int | None:
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _subject(loader: DataLoader[Any], recipe: FetchSpec) -> str:
    parts = [type(recipe.dataset).__name__]
    # A stream's length may cost a pass over it.
    if not recipe.is_stream and hasattr(recipe.dataset, "__len__"):
        parts.append(f"{len(recipe.dataset):,} samples")
    if not recipe.batched:
        parts.append("not batched")
    elif size := _batch_size(loader):
        parts.append(f"batches of {size:,}")
    else:
        parts.append(f"batches from {type(loader.batch_sampler).__name__}")
    return ", ".join(parts)


def _place(strategy: ExecutionPlan) -> str:
    several = strategy.width > 1
    if strategy.place is Placement.PROCESSES:
        return f"in {strategy.width} worker process{'es' * several}"
    if strategy.place is Placement.THREADS:
        return f"on {strategy.width} thread{'s' * several}"
    return "in the training process"
