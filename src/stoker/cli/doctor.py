"""`Doctor`, which examines one loader for `stoker doctor`."""

import functools
import warnings
from collections.abc import Callable

from stoker import DataLoader
from stoker._types import AnyLoader
from stoker.cli import changes, checks, environment, progress
from stoker.cli.breakdown import break_down
from stoker.cli.findings import MIN_SPEEDUP, Change, DoctorReport, Speed
from stoker.cli.suggestion import line_for
from stoker.cli.trials import Trials
from stoker.diagnostics.data_warnings import DataWarning, WarningCode
from stoker.loader import extension

# Fewer workers are preferred unless more are this much quicker.
_WORTHWHILE = 1.05
# Workers load during the training step, which the timings cannot show. Dropping them is suggested
# only if that is this much quicker.
_WORTH_LOSING_OVERLAP = 2
# A dataset that uses the CPU for less of its time may gain from `concurrency=`.
_MOSTLY_IDLE = 0.75


class Doctor:
    """Times and checks a loader with torch and with Stoker, and tries changes to its arguments."""

    def __init__(self, loader: AnyLoader, seconds: float, counts: list[int] | None) -> None:
        """`seconds` is the length of each timing. `counts` are the numbers of workers to try."""
        self._trials = Trials(loader, seconds)
        workers = self._trials.workers
        cores = extension.cores()
        powers = (n for n in (1, 2, 4, 8, 16) if n < cores)
        self._counts = counts or sorted({0, workers, cores, *powers})
        if workers and loader.worker_init_fn is not None:
            self._counts = [count for count in self._counts if count] or [workers]
        self._speeds: dict[int, Speed] = {}
        self._idle_fraction = 0.0
        self._warning_codes: set[WarningCode | None] = set()
        self._report = DoctorReport(environment=environment.describe(loader))

    def examine(self, label: str = "") -> DoctorReport:
        """Makes all of the runs, and shows their progress after `label`."""
        with progress.showing(label, len(steps := self._steps())) as announce:
            for description, step in steps:
                announce(description)
                self._noting_warnings(step)
        return self._report

    def _steps(self) -> list[tuple[str, Callable[[], None]]]:
        """Returns the steps to run, each with a description.

        Those with workers come first, since later forks would share what a dataset opens in this
        process. Only `concurrency=` comes later, as the breakdown decides whether to try it.
        """
        workers = self._trials.workers
        timings: dict[int, tuple[str, Callable[[], None]]] = {
            count: (f"timing num_workers={count}", functools.partial(self._time, count))
            for count in sorted({*self._counts, workers}, reverse=True)
        }
        return [
            ("compiling kernels", lambda: self._trials.warm_up(max(timings))),
            *(step for count, step in timings.items() if count or not workers),
            ("comparing with torch", self._compare),
            ("resuming", self._resume),
            ("trying cache=", lambda: self._try(changes.try_cache)),
            ("trying persistent_workers=", lambda: self._try(changes.try_persistent_workers)),
            *([timings[0]] if workers and 0 in timings else []),
            ("timing each transform", self._break_down),
            ("choosing the best change", self._conclude),
        ]

    def _noting_warnings(self, step: Callable[[], None]) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            step()
        found = [each.message for each in caught if isinstance(each.message, DataWarning)]
        self._warning_codes.update(warning.code for warning in found)
        self._report.traps = list(dict.fromkeys([*self._report.traps, *map(str, found)]))

    def _time(self, workers: int) -> None:
        self._speeds[workers] = self._trials.speed(workers)

    def _compare(self) -> None:
        report = self._report
        report.identical, report.identical_note = checks.compare_with_torch(self._trials)

    def _resume(self) -> None:
        report = self._report
        report.resume_exact, report.resume_note = checks.check_resume(self._trials)

    def _break_down(self) -> None:
        breakdown = break_down(self._trials)
        self._report.breakdown = breakdown.steps
        self._idle_fraction = breakdown.idle_fraction

    def _try(self, attempt: Callable[[Trials, float], Change | None]) -> None:
        with warnings.catch_warnings():
            # They would be about the changed loader, not the user's.
            warnings.simplefilter("ignore", DataWarning)
            change = attempt(self._trials, self._speeds[self._trials.workers]["stoker"])
        if change is not None and change["speedup"] >= MIN_SPEEDUP:
            self._report.changes.append(change)

    def _conclude(self) -> None:
        report = self._report
        trials = self._trials
        current = self._speeds[trials.workers]
        report.current = current
        report.gain = current["stoker"] / current["torch"] if current["torch"] else None
        report.speeds = [self._speeds[count] for count in self._counts]
        report.best_workers = self._best_workers()
        if self._idle_fraction > _MOSTLY_IDLE:
            self._try(changes.try_concurrency)
        self._try(self._change_of_workers)
        report.changes.sort(key=lambda change: -change["speedup"])
        explanation = trials.build(DataLoader, report.best_workers).explain()
        report.plan = str(explanation)
        report.level = explanation.level
        options = trials.own_options.copy()
        if options.get("seed") is None and "copied-generator" in self._warning_codes:
            options["seed"] = 0
        best = report.changes[0] if report.changes else None
        report.line = line_for(trials.loader, report.best_workers, options, best)

    def _best_workers(self) -> int:
        repeats = "repeated-stream" in self._warning_codes

        def merit(speed: Speed) -> float:
            loses_overlap = self._trials.workers and not speed["workers"]
            return speed["stoker"] / (_WORTH_LOSING_OVERLAP if loses_overlap else 1)

        speeds = self._report.speeds
        allowed = [speed for speed in speeds if speed["workers"] <= 1 or not repeats] or speeds[:1]
        best = allowed[0]
        for speed in allowed:
            if merit(speed) > merit(best) * _WORTHWHILE:
                best = speed
        # Another number changes the random draws, so it has to be clearly better.
        current = self._speeds[self._trials.workers]
        if current in allowed and merit(best) < merit(current) * MIN_SPEEDUP:
            best = current
        return best["workers"]

    def _change_of_workers(self, trials: Trials, current: float) -> Change:
        count = self._report.best_workers
        note = ""
        if count == 0:
            note = "but without workers, loading no longer overlaps the training step"
        elif trials.own_options.get("seed") is None:
            note = "as in torch, random augmentations depend on the number of workers"
        speedup = self._speeds[count]["stoker"] / current
        return {"option": "num_workers", "value": count, "speedup": speedup, "note": note}
