"""`Doctor`, which makes the runs of `stoker doctor`."""

import contextlib
import copy
import functools
import itertools
import pickle
import random
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar

import numpy as np
import torch
from torch.utils import data

from stoker import DataLoader
from stoker._types import AnyLoader, Batch
from stoker.cli import environment
from stoker.cli.breakdown import TimedCall, timing_transforms
from stoker.cli.suggestion import line_for
from stoker.cli.targets import TargetError, one_line
from stoker.diagnostics.data_warnings import DataWarning, WarningCode
from stoker.diagnostics.stats import Stats
from stoker.loader import extension
from stoker.loader.extension import DEFAULTS, batch_signature, is_asynchronous

Loader = TypeVar("Loader", bound=AnyLoader)

_BATCHES_COMPARED = 6
_OPTIONS = ("seed", "optimize", "cache", "skip_errors", "concurrency")
# Fewer workers are preferred unless more are this much quicker.
_WORTHWHILE = 1.05


class StepTime(TypedDict):
    """The time that one step takes for each sample."""

    step: str
    microseconds: float


class Speed(TypedDict):
    """The samples a second with one number of workers. torch's is None if its loader fails."""

    workers: int
    torch: float | None
    stoker: float


@dataclass
class DoctorReport:
    """What the doctor has found. Its fields are the keys of `--json`."""

    plan: str = ""
    level: str = ""
    breakdown: list[StepTime] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)
    #: None if it cannot be told. The notes say more.
    identical: bool | None = None
    identical_note: str = ""
    resume_exact: bool | None = None
    resume_note: str = ""
    #: The text of each `DataWarning` that the runs gave.
    traps: list[str] = field(default_factory=list)
    best_workers: int = 0
    line: str = ""
    #: The versions, the start method and the transport.
    environment: dict[str, str] = field(default_factory=dict)


class Doctor:
    """Times and checks a loader, in steps that fill `report` in."""

    def __init__(self, loader: AnyLoader, seconds: float, counts: list[int] | None) -> None:
        self._loader = loader
        self._dataset = loader.dataset
        self._seconds = seconds
        self._own = {
            name: getattr(loader, name) for name in _OPTIONS if isinstance(loader, DataLoader)
        }
        self._held = extension.held_generators(loader)
        cores = extension.cores()
        self._counts = counts or sorted({0, cores, *(n for n in (1, 2, 4, 8, 16) if n < cores)})
        self._samples_a_batch = 1.0
        self._needs_workers = loader.num_workers > 0 and loader.worker_init_fn is not None
        if self._needs_workers and not any(self._counts):
            self._counts = [loader.num_workers]
        # What the dataset binds to an event loop in one run must still work in the next.
        self._loop = (
            extension.new_call_pool(self._dataset, 1) if is_asynchronous(self._dataset) else None
        )
        self._warning_codes: set[WarningCode | None] = set()
        self.report = DoctorReport(environment=environment.describe(loader))

    def steps(self) -> list[tuple[str, Callable[[], None]]]:
        """Returns the steps to run, each with a description.

        Those with workers come first, since later forks would share what a dataset opens in this
        process.
        """
        timings = [
            (f"timing num_workers={n}", functools.partial(self._time, n))
            for n in reversed(self._counts)
        ]
        checks = [("comparing with torch", self._compare), ("resuming", self._resume)]
        with_workers = timings[:-1] if 0 in self._counts else timings
        steps: list[tuple[str, Callable[[], None]]] = [
            *with_workers,
            *checks,
            *timings[len(with_workers) :],
        ]
        steps += [("timing each transform", self._break_down), ("planning", self._conclude)]
        return [(name, functools.partial(self._noting_warnings, step)) for name, step in steps]

    def _noting_warnings(self, step: Callable[[], None]) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            step()
        found = [each.message for each in caught if isinstance(each.message, DataWarning)]
        self._warning_codes.update(warning.code for warning in found)
        self.report.traps = list(dict.fromkeys([*self.report.traps, *map(str, found)]))

    def _build(self, kind: type[Loader], workers: int, **changes: Any) -> Loader:
        """Builds the user's loader anew, with its own copy of the sampler."""
        loader = self._loader
        options: dict[str, Any] = {
            "collate_fn": loader.collate_fn,
            "worker_init_fn": loader.worker_init_fn,
        }
        order: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        if not isinstance(self._dataset, data.IterableDataset):
            order = {"sampler": loader.sampler, "batch_size": None}
            order = (
                {"batch_sampler": loader.batch_sampler}
                if loader.batch_sampler is not None
                else order
            )
        order["generator"] = loader.generator
        with contextlib.suppress(Exception):
            order = copy.deepcopy(order, {id(self._dataset): self._dataset})
        if workers:
            names = ("multiprocessing_context", "prefetch_factor", "persistent_workers", "timeout")
            options |= {name: getattr(loader, name) for name in names}
        own = self._own if kind is DataLoader else {}
        return kind(self._dataset, num_workers=workers, **order | options | own | changes)

    def _time(self, workers: int) -> None:
        if workers == 0 and self._needs_workers:
            return
        with self._build(DataLoader, workers) as loader:
            ours = self._rate(loader)
        try:
            theirs = (
                None
                if is_asynchronous(self._dataset)
                else self._rate(self._build(data.DataLoader, workers))
            )
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            theirs = None
        self.report.speeds.insert(0, {"workers": workers, "torch": theirs, "stoker": ours})

    def _rate(self, loader: AnyLoader) -> float:
        """Samples a second, from the first batch on. Later epochs' starts count."""
        batches = 0
        start = None
        for epoch in itertools.count():
            extension.set_sampler_epoch(loader, epoch)
            now = None
            for _ in loader:
                now = time.perf_counter()
                if start is None:
                    start = now
                else:
                    batches += 1
                if now - start > self._seconds and batches > 2 * loader.num_workers:
                    if isinstance(loader, DataLoader):
                        stats = loader.stats()
                        self._samples_a_batch = stats.samples / stats.batches
                    return batches * self._samples_a_batch / (now - start)
            if now is None:
                raise TargetError("the loader gives no batches, or gives them only once")
        raise AssertionError

    def _first_batches(self, kind: type[AnyLoader], **changes: Any) -> list[object]:
        _seed_everything(0)
        with self._held.preserved():
            loader = self._build(kind, self._loader.num_workers, **changes)
            return list(map(batch_signature, itertools.islice(loader, _BATCHES_COMPARED)))

    def _compare(self) -> None:
        report = self.report
        try:
            theirs = self._first_batches(data.DataLoader)
        except Exception as error:
            report.identical_note = f"torch's loader fails: {one_line(error)}"
            return
        report.identical = self._first_batches(DataLoader, seed=None, concurrency=1) == theirs
        report.identical_note = f"the first {len(theirs)}, bit for bit"
        for name in ("seed", "concurrency"):
            if self._own.get(name, DEFAULTS[name]) != DEFAULTS[name]:
                report.identical_note += f", without {name}="
        if isinstance(self._loader, DataLoader) and self._loader.executor is not None:
            report.identical_note += ", without executor=: every run here is on this machine"
        if not report.identical:
            report.identical_note = "try optimize=False, and please report this"
            if self._first_batches(data.DataLoader) != theirs:
                report.identical = None
                report.identical_note = "two runs of torch differ too, from the same seeds"

    def _resume(self) -> None:
        report = self.report
        workers = self._loader.num_workers
        try:
            _seed_everything(0)
            with self._build(DataLoader, workers) as loader:
                done = len(list(itertools.islice(batches := iter(loader), 2)))
                state = pickle.dumps(loader.state_dict())
                expected = _following_batches(batches, loader)
            _seed_everything(1)
            with self._build(DataLoader, workers) as loader:
                loader.load_state_dict(pickle.loads(state))
                report.resume_exact = _following_batches(iter(loader), loader) == expected
        except ValueError as error:
            report.resume_exact = False
            report.resume_note = one_line(error)
            return
        report.resume_note = f"{len(expected)} batches, after a save at batch {done}"
        if not report.resume_exact:
            report.resume_note = "the dataset has hidden state, or draws from an unknown source"
            if self._own.get("concurrency", 1) > 1:
                report.resume_note += ", or draws under concurrency="

    def _break_down(self) -> None:
        try:
            self._time_steps()
        except Exception:
            if not self._loader.num_workers:
                raise
            # It works only in a worker, where its transforms cannot be timed from here.
            self._time_stages()

    def _time_stages(self) -> None:
        with self._build(DataLoader, self._loader.num_workers, optimize=False) as loader:
            stats = self._run_briefly(loader)
        self._note_steps(
            stats, {stage: stats.stage_seconds[stage] for stage in ("read", "collate")}
        )

    def _run_briefly(self, loader: DataLoader[Any]) -> Stats:
        deadline = time.perf_counter() + self._seconds
        for _ in loader:
            if time.perf_counter() > deadline:
                break
        return loader.stats()

    def _note_steps(self, stats: Stats, seconds: dict[str, float]) -> None:
        self.report.breakdown = [
            {"step": step, "microseconds": total / stats.samples * 1e6}
            for step, total in seconds.items()
        ]

    def _time_steps(self) -> None:
        collate = TimedCall(self._loader.collate_fn)
        with timing_transforms(self._dataset) as timed_calls:
            options = {"optimize": False, "seed": None, "concurrency": 1, "cache": 0}
            with self._build(DataLoader, 0, collate_fn=collate, **options) as loader:
                stats = self._run_briefly(loader)
        seconds: dict[str, float] = {}
        for timed in timed_calls:
            seconds[timed.name] = seconds.get(timed.name, 0) + timed.seconds
        rest = max(stats.stage_seconds["read"] - sum(seconds.values()), 0)
        method = "__iter__" if isinstance(self._dataset, data.IterableDataset) else "__getitem__"
        own = f"{type(self._dataset).__name__}.{method}"
        if timed_calls:
            own += ", the rest"
        self._note_steps(stats, {own: rest, **seconds, "collate": collate.seconds})

    def _conclude(self) -> None:
        report = self.report
        loader = self._loader
        repeats = "repeated-stream" in self._warning_codes
        best = report.speeds[0]
        for speed in report.speeds:
            if speed["stoker"] > best["stoker"] * _WORTHWHILE and not (
                repeats and speed["workers"] > 1
            ):
                best = speed
        workers = best["workers"]
        report.best_workers = workers
        explanation = self._build(DataLoader, workers).explain()
        report.plan = str(explanation)
        report.level = explanation.level
        own = self._own.copy()
        if own.get("seed") is None and "copied-generator" in self._warning_codes:
            own["seed"] = 0
        report.line = line_for(loader, workers, own)


def _following_batches(batches: Iterator[Batch], loader: AnyLoader) -> list[object]:
    """Returns signatures of the rest of an epoch, and then of the start of the next."""

    def next_epoch() -> Iterator[Batch]:
        extension.set_sampler_epoch(loader, 1)
        yield from loader

    return list(
        map(
            batch_signature,
            itertools.islice(itertools.chain(batches, next_epoch()), _BATCHES_COMPARED),
        )
    )


def _seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
