"""Where a sample's time goes, while the dataset runs as written."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import threadpoolctl
import torch

from stoker import DataLoader, Stats
from stoker._types import Batch
from stoker.cli.findings import StepTime
from stoker.cli.timers import timing_steps
from stoker.cli.trials import Trials
from stoker.loader.extension import innermost


class Breakdown(NamedTuple):
    """The time of each step, and the share of their sum that needed no CPU."""

    steps: list[StepTime]
    idle_fraction: float


def break_down(trials: Trials) -> Breakdown:
    """Times the dataset's own code, decoding, each transform and collation."""
    try:
        return _time_steps(trials)
    except Exception:
        if not trials.workers:
            raise
    # The dataset works only in a worker, where its transforms cannot be timed from here.
    with trials.build(DataLoader, trials.workers, optimize=False) as loader:
        _run_briefly(iter(loader), trials.seconds)
        stats = loader.stats()
    stages = {stage: stats.stage_seconds[stage] for stage in ("read", "collate")}
    return Breakdown(_per_sample(stages, stats), 0.0)


def _time_steps(trials: Trials) -> Breakdown:
    method = "__iter__" if trials.is_stream else "__getitem__"
    own = f"{type(next(innermost(trials.dataset))).__name__}.{method}"
    as_written = {"optimize": False, "seed": None, "concurrency": 1, "cache": 0}
    with _one_thread(), timing_steps(trials.dataset) as stopwatch:
        collate = stopwatch.wrap("collate", trials.loader.collate_fn)
        with trials.build(DataLoader, 0, collate_fn=collate, **as_written) as loader:
            next_batch = stopwatch.wrap(own, next)
            cpu_start = time.process_time()
            _run_briefly(map(next_batch, itertools.repeat(iter(loader))), trials.seconds)
            cpu_seconds = time.process_time() - cpu_start
            stats = loader.stats()
    seconds = stopwatch.seconds
    if len(seconds) > 2:
        seconds = {f"{own}, the rest": seconds.pop(own), **seconds}
    idle = 1 - cpu_seconds / stopwatch.total if stopwatch.total > cpu_seconds else 0.0
    return Breakdown(_per_sample(seconds, stats), idle)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Gives torch, BLAS and OpenMP one thread, as they have in a worker."""
    threads = torch.get_num_threads()
    try:
        with threadpoolctl.threadpool_limits(1):
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_num_threads(threads)


def _run_briefly(batches: Iterator[Batch], seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    for _ in batches:
        if time.perf_counter() > deadline:
            break


def _per_sample(seconds: dict[str, float], stats: Stats) -> list[StepTime]:
    return [
        {"step": step, "microseconds": total / stats.samples * 1e6}
        for step, total in seconds.items()
    ]
