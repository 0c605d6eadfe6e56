"""`Recovery`, which replaces a dead worker by resuming it from its last received state."""

import dataclasses
from collections import Counter

from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.data_warnings import WarnOnce
from stoker.diagnostics.errors import IMPORT_FAILED, WorkerError
from stoker.execution.protocol import Executor, WorkerExit
from stoker.fetching.worker_state import WorkerState, has_own_state
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.objects.stateful import is_stateful
from stoker.runtime import worker_messages
from stoker.runtime.torch_modes import TorchModes
from stoker.runtime.worker_spec import WorkerSpec

# A kill from outside can fall twice on one batch, but hardly twice on one sample.
_MAX_DEATHS_A_SAMPLE = 2
_MAX_DEATHS_A_BATCH = 4
_MAX_DEATHS_IN_A_ROW = 8


class Recovery:
    """Starts workers in place of those that died, if they would give the same data."""

    def __init__(self, spec: WorkerSpec, fingerprint: DatasetFingerprint, warner: WarnOnce) -> None:
        self._spec = spec
        self._fingerprint = fingerprint
        self._warner = warner
        #: How many workers have died on each task and position.
        self._deaths: Counter[tuple[int | None, int | None]] = Counter()
        #: How often each worker has died since it last answered a task.
        self.deaths_in_a_row: dict[int, int] = {}
        self._torch_modes = TorchModes()
        #: Tasks that are being redone, one sample at a time.
        self._isolated_tasks: set[int] = set()

    def next_epoch(self) -> None:
        """Forgets the deaths of the last epoch's tasks."""
        self._deaths.clear()
        self._isolated_tasks.clear()

    def replace(
        self, worker_exit: WorkerExit, tasks: list[int], progress: EpochProgress, executor: Executor
    ) -> WorkerError | None:
        """Starts a worker for a dead one's `tasks`, or returns the error that says why not."""
        worker = worker_exit.status.worker
        dataset = self._spec.fetch_spec.dataset
        if self._spec.concurrency > 1 and worker_exit.status.task not in self._isolated_tasks:
            worker_exit.status.position = None  # Any of the samples in flight may be to blame.
        self._isolated_tasks.update(tasks)
        activity = worker_messages.activity_of(worker_exit.status, progress, dataset)
        refusal = self._obstacle(worker_exit, progress) or self._repetition(
            worker_exit, progress, activity
        )
        if refusal:
            return worker_messages.death_error(worker_exit, activity, refusal)
        is_repeated = any(self._deaths[task, None] > 1 for task in tasks)
        isolated_batches = len(tasks) if self._spec.concurrency > 1 or is_repeated else 0
        executor.replace(worker, self._spec_from(progress, isolated_batches))
        progress.stats.restarts += 1
        return None

    def spec_after_interrupt(self, progress: EpochProgress) -> WorkerSpec:
        """Returns the spec for all new workers, or raises if they would give other data."""
        self.next_epoch()
        for state in progress.delivered_states:
            if (reason := self._difference(state)) is not None:
                raise RuntimeError(
                    f"This epoch was ended by an interrupt. Its workers are not started again, as "
                    f"{reason}. Call iter() on the loader to start a new epoch."
                )
        return self._spec_from(progress, isolated_batches=0)

    def warn_replaced(self, worker_exit: WorkerExit, progress: EpochProgress) -> None:
        """Warns that a worker has been replaced."""
        activity = worker_messages.activity_of(
            worker_exit.status, progress, self._spec.fetch_spec.dataset
        )
        ending = worker_messages.how_it_ended(worker_exit)
        self._warner.warn(
            "worker-replaced",
            f"DataLoader worker {worker_exit.status.worker} {ending} while "
            f"{activity}, and was replaced. Its generators and the dataset's own state_dict were "
            "restored, so the data is unchanged, unless it depends on other state hidden in the "
            "dataset, which was not. Give such a dataset state_dict() and load_state_dict(). "
            "stats().restarts counts further restarts.",
        )

    def _spec_from(self, progress: EpochProgress, isolated_batches: int) -> WorkerSpec:
        return dataclasses.replace(
            self._spec,
            epoch=progress.worker_config(),
            states=progress.received_states.copy(),
            checks_stream=False,
            isolated_batches=isolated_batches,
            torch_modes=self._torch_modes,
        )

    def _obstacle(self, worker_exit: WorkerExit, progress: EpochProgress) -> str | None:
        """Returns why this worker cannot be replaced at all, if so."""
        fetch_spec = self._spec.fetch_spec
        state = progress.received_states[worker_exit.status.worker]
        if worker_exit.import_failed:
            return IMPORT_FAILED
        if worker_exit.is_deliberate:
            return "A worker that exits on purpose is not replaced."
        if fetch_spec.is_stream and not (is_stateful(fetch_spec.dataset) or has_own_state(state)):
            return (
                "It is not replaced, as replaying a stream could lose or repeat samples. "
                "Give the stream state_dict() and load_state_dict()."
            )
        reason = self._difference(state)
        return None if reason is None else f"It is not replaced, as {reason}."

    def _difference(self, state: WorkerState) -> str | None:
        """Returns why a new worker at `state` would give other data than the old one, if so."""
        if "unsaved" in state:
            return f"the dataset's own state_dict failed: {state['unsaved']}"
        if "abandoned" in state:
            return "its stream's state is from an epoch that was abandoned"
        if changed := self._fingerprint.difference():
            return f"{changed} has changed since the workers started"
        return None

    def _repetition(
        self, worker_exit: WorkerExit, progress: EpochProgress, activity: str
    ) -> str | None:
        """Counts a death, and returns a reason to give up if it keeps happening."""
        status = worker_exit.status
        self._deaths[status.task, status.position] += 1
        deaths = self._deaths[status.task, status.position]
        in_a_row = self.deaths_in_a_row.get(status.worker, 0) + 1
        self.deaths_in_a_row[status.worker] = in_a_row
        if (
            status.task is not None
            and status.position is not None
            and deaths >= _MAX_DEATHS_A_SAMPLE
        ):
            verdict = "The same sample has killed a worker before."
            fatal_samples = progress.fatal_samples.get(status.task, {})
            if self._spec.fetch_spec.is_stream or len(fatal_samples) >= progress.config.skip_errors:
                return verdict
            error = worker_messages.death_error(worker_exit, activity, verdict)
            progress.fatal_samples[status.task] = fatal_samples | {status.position: error}
            self.deaths_in_a_row[status.worker] = 0
        elif status.task is not None and deaths >= _MAX_DEATHS_A_BATCH:
            return f"The same batch has killed {deaths} workers."
        elif in_a_row >= _MAX_DEATHS_IN_A_ROW:
            return f"It has died {in_a_row} times without finishing a batch."
        return None
