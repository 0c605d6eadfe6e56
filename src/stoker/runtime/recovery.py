"""Replacing a dead worker, which is resuming that one worker from its latest mark."""

import dataclasses
from collections import Counter

from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.errors import IMPORT_FAILED, WarnOnce, WorkerError
from stoker.execution.protocol import Executor, WorkerExit
from stoker.fetching.worker_state import WorkerState, has_own_state
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.objects.stateful import is_stateful
from stoker.runtime import worker_messages
from stoker.runtime.executor_factory import briefing_for
from stoker.runtime.torch_modes import TorchModes
from stoker.runtime.worker_spec import WorkerSpec

# A kill from outside can fall twice on one batch, but hardly twice on one sample.
_MAX_DEATHS_A_SAMPLE, _MAX_DEATHS_A_BATCH = 2, 4
_MAX_DEATHS_IN_A_ROW = 8


class Recovery:
    """Starts workers in place of those that died, if they would give the same data."""

    def __init__(self, job: WorkerSpec, likeness: DatasetFingerprint, warner: WarnOnce) -> None:
        self._job, self._likeness, self._warner = job, likeness, warner
        #: Deaths by task and place; and by worker, since it last answered.
        self._strikes: Counter[tuple[int | None, int | None]] = Counter()
        self.streaks: dict[int, int] = {}
        self._modes = TorchModes()
        #: Tasks that are being redone, one sample at a time.
        self._careful: set[int] = set()

    def next_epoch(self) -> None:
        self._strikes.clear()
        self._careful.clear()

    def replace(
        self, death: WorkerExit, owed: list[int], progress: EpochProgress, executor: Executor
    ) -> WorkerError | None:
        """Start a worker in the dead one's place, or return why not."""
        worker, dataset = death.status.worker, self._job.recipe.dataset
        if self._job.concurrency > 1 and death.status.task not in self._careful:
            death.status.place = None  # Any of the samples in flight may be to blame.
        self._careful.update(owed)
        activity = worker_messages.doing(death.status, progress, dataset)
        refusal = self._obstacle(death, progress) or self._repetition(death, progress, activity)
        if refusal:
            return worker_messages.death_error(death, activity, refusal)
        is_repeated = any(self._strikes[task, None] > 1 for task in owed)
        careful = len(owed) if self._job.concurrency > 1 or is_repeated else 0
        executor.replace(worker, self._job_from(progress, careful))
        progress.stats.restarts += 1
        return None

    def job_after_interrupt(self, progress: EpochProgress) -> WorkerSpec:
        """The job for a whole set of new workers."""
        self.next_epoch()
        for mark in progress.marks:
            if (reason := self._difference(mark)) is not None:
                raise RuntimeError(
                    f"This epoch was ended by an interrupt. Its workers are not started again, as "
                    f"{reason}. Call iter() on the loader to start a new epoch."
                )
        return self._job_from(progress, careful=0)

    def warn(self, death: WorkerExit, progress: EpochProgress) -> None:
        activity = worker_messages.doing(death.status, progress, self._job.recipe.dataset)
        self._warner.warn(
            "restart",
            f"DataLoader worker {death.status.worker} {worker_messages.ending(death)} while "
            f"{activity}, and was replaced. Its generators and the dataset's own state_dict were "
            "restored, so the data is unchanged, unless it depends on other state hidden in the "
            "dataset, which was not. Give such a dataset state_dict() and load_state_dict(). "
            "stats().restarts counts further restarts.",
        )

    def _job_from(self, progress: EpochProgress, careful: int) -> WorkerSpec:
        return dataclasses.replace(
            self._job,
            briefing=briefing_for(progress),
            marks=progress.received.copy(),
            doubts_stream=False,
            careful=careful,
            modes=self._modes,
        )

    def _obstacle(self, death: WorkerExit, progress: EpochProgress) -> str | None:
        recipe, mark = self._job.recipe, progress.received[death.status.worker]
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

    def _difference(self, mark: WorkerState) -> str | None:
        """Why a new worker that began at `mark` would give other data than the old one."""
        if "unsaved" in mark:
            return f"the dataset's own state_dict failed: {mark['unsaved']}"
        if "abandoned" in mark:
            return "its stream's state is from an epoch that was abandoned"
        if changed := self._likeness.difference():
            return f"{changed} has changed since the workers started"
        return None

    def _repetition(self, death: WorkerExit, progress: EpochProgress, activity: str) -> str | None:
        seen = death.status
        self._strikes[seen.task, seen.place] += 1
        strikes = self._strikes[seen.task, seen.place]
        self.streaks[seen.worker] = streak = self.streaks.get(seen.worker, 0) + 1
        if seen.task is not None and seen.place is not None and strikes >= _MAX_DEATHS_A_SAMPLE:
            verdict = "The same sample has killed a worker before."
            fatal = progress.fatal.get(seen.task, {})
            if self._job.recipe.is_stream or len(fatal) >= progress.duty.skips:
                return verdict
            error = worker_messages.death_error(death, activity, verdict)
            progress.fatal[seen.task], self.streaks[seen.worker] = fatal | {seen.place: error}, 0
        elif seen.task is not None and strikes >= _MAX_DEATHS_A_BATCH:
            return f"The same batch has killed {strikes} workers."
        elif streak >= _MAX_DEATHS_IN_A_ROW:
            return f"It has died {streak} times without finishing a batch."
        return None
