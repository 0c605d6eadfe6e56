"""The runs that `stoker doctor` makes."""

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
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker import _torch
from stoker.cli import environment
from stoker.cli.breakdown import TimedCall, timing_transforms
from stoker.cli.fingerprints import fingerprint
from stoker.cli.suggestion import line_for
from stoker.cli.targets import TargetError, one_line
from stoker.diagnostics.errors import DataWarning
from stoker.diagnostics.stats import Stats
from stoker.fetching.call_pool import is_asynchronous, new_call_pool
from stoker.loader.dataloader import DataLoader
from stoker.loader.options import DEFAULTS, option
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.sampling.sampler_info import SamplerInfo
from stoker.tuning import resources

_COMPARED = 6
_OPTIONS = ("seed", "optimize", "cache", "skip_errors", "concurrency")
# Fewer workers are preferred unless more are this much quicker.
_WORTHWHILE = 1.05


@dataclass
class DoctorReport:
    """Also the form of `--json`."""

    plan: str = ""
    level: str = ""
    #: Each with a `step` and its `microseconds` a sample.
    breakdown: list[dict[str, Any]] = field(default_factory=list)
    #: Each with `workers`, and the samples a second of `torch` (None if it fails) and `stoker`.
    speeds: list[dict[str, Any]] = field(default_factory=list)
    #: None if it cannot be told. The notes say more.
    identical: bool | None = None
    identical_note: str = ""
    resume_exact: bool | None = None
    resume_note: str = ""
    traps: list[str] = field(default_factory=list)
    best_workers: int = 0
    line: str = ""
    #: The versions, the start method and the transport.
    environment: dict[str, str] = field(default_factory=dict)


class Doctor:
    def __init__(
        self, loader: data.DataLoader[Any], seconds: float, counts: list[int] | None
    ) -> None:
        self._loader, self._dataset, self._seconds = loader, loader.dataset, seconds
        self._own = {
            name: option(loader, name) for name in _OPTIONS if isinstance(loader, DataLoader)
        }
        self._held = DiscoveredGenerators(dataset=loader.dataset, collate_fn=loader.collate_fn)
        cores = resources.cores()
        self._counts = counts or sorted({0, cores, *(n for n in (1, 2, 4, 8, 16) if n < cores)})
        self._samples_a_batch = 1.0
        self._needs_workers = loader.num_workers > 0 and loader.worker_init_fn is not None
        if self._needs_workers and not any(self._counts):
            self._counts = [loader.num_workers]
        # What the dataset binds to an event loop in one run must still work in the next.
        self._loop = new_call_pool(self._dataset, 1) if is_asynchronous(self._dataset) else None
        self.findings = DoctorReport(environment=environment.describe(loader))

    def steps(self) -> list[tuple[str, Callable[[], None]]]:
        """Workers come first: what a dataset opens in this process, later forks would share."""
        timings = [
            (f"timing num_workers={n}", functools.partial(self._time, n))
            for n in reversed(self._counts)
        ]
        checks = [("comparing with torch", self._compare), ("resuming", self._resume)]
        with_workers = timings[: len(timings) - (0 in self._counts)]
        steps: list[Any] = [*with_workers, *checks, *timings[len(with_workers) :]]
        steps += [("timing each transform", self._break_down), ("planning", self._conclude)]
        return [(name, functools.partial(self._listening, step)) for name, step in steps]

    def _listening(self, step: Callable[[], None]) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            step()
        texts = [str(warning.message) for warning in caught if warning.category is DataWarning]
        self.findings.traps = list(dict.fromkeys(self.findings.traps + texts))

    def _build(self, kind: Any, workers: int, **changes: Any) -> Any:
        """The user's loader anew, with its own copy of the sampler."""
        loader = self._loader
        options = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
        order: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        if not isinstance(self._dataset, data.IterableDataset):
            order = {"sampler": loader.sampler, "batch_size": None}
            order = {"batch_sampler": loader.batch_sampler} if _torch.is_batched(loader) else order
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
        self.findings.speeds.insert(0, {"workers": workers, "torch": theirs, "stoker": ours})

    def _rate(self, loader: Any) -> float:
        """Samples a second, from the first batch on. Later epochs' starts count."""
        batches, start = 0, None
        for epoch in itertools.count():
            SamplerInfo(_torch.index_sampler(loader)).set_epoch(epoch)
            now = None
            for _ in loader:
                now = time.perf_counter()
                start, batches = (now, 0) if start is None else (start, batches + 1)
                if now - start > self._seconds and batches > 2 * loader.num_workers:
                    if isinstance(loader, DataLoader):
                        stats = loader.stats()
                        self._samples_a_batch = stats.samples / stats.batches
                    return batches * self._samples_a_batch / (now - start)
            if now is None:
                raise TargetError("the loader gives no batches, or gives them only once")
        raise AssertionError

    def _first_batches(self, kind: Any, **changes: Any) -> list[Any]:
        _seed_everything(0)
        with self._held.preserved():
            loader = self._build(kind, self._loader.num_workers, **changes)
            return list(map(fingerprint, itertools.islice(loader, _COMPARED)))

    def _compare(self) -> None:
        findings = self.findings
        try:
            theirs = self._first_batches(data.DataLoader)
        except Exception as error:
            findings.identical_note = f"torch's loader fails: {one_line(error)}"
            return
        findings.identical = self._first_batches(DataLoader, seed=None, concurrency=1) == theirs
        findings.identical_note = f"the first {len(theirs)}, bit for bit"
        for name in ("seed", "concurrency"):
            if self._own.get(name, DEFAULTS[name]) != DEFAULTS[name]:
                findings.identical_note += f", without {name}="
        if option(self._loader, "executor") is not None and isinstance(self._loader, DataLoader):
            findings.identical_note += ", without executor=: every run here is on this machine"
        if not findings.identical:
            findings.identical_note = "try optimize=False, and please report this"
            if self._first_batches(data.DataLoader) != theirs:
                findings.identical = None
                findings.identical_note = "two runs of torch differ too, from the same seeds"

    def _resume(self) -> None:
        findings, workers = self.findings, self._loader.num_workers
        try:
            _seed_everything(0)
            with self._build(DataLoader, workers) as loader:
                done = len(list(itertools.islice(batches := iter(loader), 2)))
                state = pickle.dumps(loader.state_dict())
                expected = _going_on(batches, loader)
            _seed_everything(1)
            with self._build(DataLoader, workers) as loader:
                loader.load_state_dict(pickle.loads(state))
                findings.resume_exact = _going_on(iter(loader), loader) == expected
        except ValueError as error:
            findings.resume_exact, findings.resume_note = False, one_line(error)
            return
        findings.resume_note = f"{len(expected)} batches, after a save at batch {done}"
        if not findings.resume_exact:
            findings.resume_note = "the dataset has hidden state, or draws from an unknown source"
            if self._own.get("concurrency", 1) > 1:
                findings.resume_note += ", or draws under concurrency="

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
        self.findings.breakdown = [
            {"step": step, "microseconds": total / stats.samples * 1e6}
            for step, total in seconds.items()
        ]

    def _time_steps(self) -> None:
        collate = TimedCall(self._loader.collate_fn)
        with timing_transforms(self._dataset) as clocks:
            options = {"optimize": False, "seed": None, "concurrency": 1, "cache": 0}
            with self._build(DataLoader, 0, collate_fn=collate, **options) as loader:
                stats = self._run_briefly(loader)
        seconds: dict[str, float] = {}
        for clock in clocks:
            seconds[clock.name] = seconds.get(clock.name, 0) + clock.seconds
        rest = max(stats.stage_seconds["read"] - sum(seconds.values()), 0)
        method = "__iter__" if isinstance(self._dataset, data.IterableDataset) else "__getitem__"
        own = f"{type(self._dataset).__name__}.{method}" + ", the rest" * bool(clocks)
        self._note_steps(stats, {own: rest, **seconds, "collate": collate.seconds})

    def _conclude(self) -> None:
        findings, loader = self.findings, self._loader
        repeats = any(trap.startswith("Every worker gives") for trap in findings.traps)
        best = findings.speeds[0]
        for speed in findings.speeds:
            if speed["stoker"] > best["stoker"] * _WORTHWHILE and not (
                repeats and speed["workers"] > 1
            ):
                best = speed
        findings.best_workers = workers = best["workers"]
        explanation = self._build(DataLoader, workers).explain()
        findings.plan, findings.level = str(explanation), explanation.level
        own = self._own.copy()
        if own.get("seed") is None and any(
            "own copy of the generator" in t for t in findings.traps
        ):
            own["seed"] = 0
        findings.line = line_for(loader, workers, own)


def _going_on(batches: Iterator[Any], loader: Any) -> list[Any]:
    """The rest of an epoch, and then the start of the next."""

    def next_epoch() -> Iterator[Any]:
        SamplerInfo(_torch.index_sampler(loader)).set_epoch(1)
        yield from loader

    return list(
        map(fingerprint, itertools.islice(itertools.chain(batches, next_epoch()), _COMPARED))
    )


def _seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
