"""Replacing a dead worker, which is resuming that one worker from its latest mark."""

import dataclasses
from collections import Counter

from stoker.diagnostics.errors import IMPORT_FAILED, Warner, WorkerError
from stoker.execution.protocol import Death, Executor
from stoker.fetching.marks import Mark, has_own_state
from stoker.loader import sightings
from stoker.loader.job import WorkerJob
from stoker.loader.modes import Modes
from stoker.loader.progress import Progress
from stoker.loader.staffing import briefing_for
from stoker.saving.likeness import Likeness
from stoker.saving.stateful import is_stateful

# A kill from outside can fall twice on one batch, but hardly twice on one sample.
_MOST_DEATHS_A_SAMPLE, _MOST_DEATHS_A_BATCH = 2, 4
_MOST_DEATHS_IN_A_ROW = 8


class Recovery:
    """Starts workers in place of those that died, if they would give the same data."""

    def __init__(self, job: WorkerJob, likeness: Likeness, warner: Warner) -> None:
        self._job, self._likeness, self._warner = job, likeness, warner
        #: Deaths by task and place; and by worker, since it last answered.
        self._strikes: Counter[tuple[int | None, int | None]] = Counter()
        self.streaks: dict[int, int] = {}
        self._modes = Modes()
        #: Tasks that are being redone, one sample at a time.
        self._careful: set[int] = set()

    def next_epoch(self) -> None:
        self._strikes.clear()
        self._careful.clear()

    def replace(
        self, death: Death, owed: list[int], progress: Progress, executor: Executor
    ) -> WorkerError | None:
        """Start a worker in the dead one's place, or return why not."""
        worker, dataset = death.last_seen.worker, self._job.recipe.dataset
        if self._job.concurrency > 1 and death.last_seen.task not in self._careful:
            death.last_seen.place = None  # Any of the samples in flight may be to blame.
        self._careful.update(owed)
        activity = sightings.doing(death.last_seen, progress, dataset)
        refusal = self._obstacle(death, progress) or self._repetition(death, progress, activity)
        if refusal:
            return sightings.death_error(death, activity, refusal)
        is_repeated = any(self._strikes[task, None] > 1 for task in owed)
        careful = len(owed) if self._job.concurrency > 1 or is_repeated else 0
        executor.replace(worker, self._job_from(progress, careful))
        progress.tally.restarts += 1
        return None

    def job_after_interrupt(self, progress: Progress) -> WorkerJob:
        """The job for a whole set of new workers."""
        self.next_epoch()
        for mark in progress.marks:
            if (reason := self._difference(mark)) is not None:
                raise RuntimeError(
                    f"This epoch was ended by an interrupt. Its workers are not started again, as "
                    f"{reason}. Call iter() on the loader to start a new epoch."
                )
        return self._job_from(progress, careful=0)

    def warn(self, death: Death, progress: Progress) -> None:
        activity = sightings.doing(death.last_seen, progress, self._job.recipe.dataset)
        self._warner.warn(
            "restart",
            f"DataLoader worker {death.last_seen.worker} {sightings.ending(death)} while "
            f"{activity}, and was replaced. Its generators and the dataset's own state_dict were "
            "restored, so the data is unchanged, unless it depends on other state hidden in the "
            "dataset, which was not. Give such a dataset state_dict() and load_state_dict(). "
            "stats().restarts counts further restarts.",
        )

    def _job_from(self, progress: Progress, careful: int) -> WorkerJob:
        return dataclasses.replace(
            self._job,
            briefing=briefing_for(progress),
            marks=progress.received.copy(),
            doubts_stream=False,
            careful=careful,
            modes=self._modes,
        )

    def _obstacle(self, death: Death, progress: Progress) -> str | None:
        recipe, mark = self._job.recipe, progress.received[death.last_seen.worker]
        if death.import_failed:
            return IMPORT_FAILED
        if death.deliberate:
            return "A worker that exits on purpose is not replaced."
        if recipe.is_stream and not (is_stateful(recipe.dataset) or has_own_state(mark)):
            return (
                "It is not replaced, as replaying a stream could lose or repeat samples. "
                "Give the stream state_dict() and load_state_dict()."
            )
        reason = self._difference(mark)
        return None if reason is None else f"It is not replaced, as {reason}."

    def _difference(self, mark: Mark) -> str | None:
        """Why a new worker that began at `mark` would give other data than the old one."""
        if "unsaved" in mark:
            return f"the dataset's own state_dict failed: {mark['unsaved']}"
        if "abandoned" in mark:
            return "its stream's state is from an epoch that was abandoned"
        if changed := self._likeness.difference():
            return f"{changed} has changed since the workers started"
        return None

    def _repetition(self, death: Death, progress: Progress, activity: str) -> str | None:
        seen = death.last_seen
        self._strikes[seen.task, seen.place] += 1
        strikes = self._strikes[seen.task, seen.place]
        self.streaks[seen.worker] = streak = self.streaks.get(seen.worker, 0) + 1
        if seen.task is not None and seen.place is not None and strikes >= _MOST_DEATHS_A_SAMPLE:
            verdict = "The same sample has killed a worker before."
            fatal = progress.fatal.get(seen.task, {})
            if self._job.recipe.is_stream or len(fatal) >= progress.duty.skips:
                return verdict
            error = sightings.death_error(death, activity, verdict)
            progress.fatal[seen.task], self.streaks[seen.worker] = fatal | {seen.place: error}, 0
        elif seen.task is not None and strikes >= _MOST_DEATHS_A_BATCH:
            return f"The same batch has killed {strikes} workers."
        elif streak >= _MOST_DEATHS_IN_A_ROW:
            return f"It has died {streak} times without finishing a batch."
        return None
