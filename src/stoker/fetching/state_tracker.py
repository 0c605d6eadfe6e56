"""Tracking a map-style dataset's `WorkerState`, cheaply enough for runs that never save.

A few generators are read after every batch. A dataset's own state, or many generators, are read
only now and then, and the state then lists the tasks that have to be run again after those.
"""

import contextlib
from collections.abc import Callable
from time import perf_counter

from stoker._types import Batch, Indices, PlainData, UserDataset
from stoker.fetching import digests, worker_state
from stoker.fetching.config import TaskOptions
from stoker.fetching.schedule import Schedule
from stoker.fetching.worker_state import WorkerState
from stoker.objects.serialization import from_plain, is_same, to_plain
from stoker.objects.stateful import stateful_datasets
from stoker.randomness.discovered import MAX_CHEAP_GENERATORS, DiscoveredGenerators
from stoker.randomness.generators import Generators, GeneratorStates
from stoker.sampling.cursor import to_user_indices

#: The batches after which a small state is saved, however quick the batches are.
EARLY_SNAPSHOTS = (1, 2, 4, 8, 16)
#: The batches after which new generators are looked for, however quick the batches are.
EARLY_SEARCHES = range(17)


class GeneratorChanges:
    """Reports the generators that have moved, or been made, since the last report."""

    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self._searches = Schedule(EARLY_SEARCHES)
        #: What the main process knows. A `worker_init_fn` may seed from the clock, so none yet.
        self._reported: GeneratorStates = {}
        self._before = generators.read()

    def unreported(self) -> WorkerState:
        """Returns the states as they were last read, if they have yet to be reported."""
        if self._reported is self._before:
            return {}
        self._reported = self._before
        return {"generators": self._before}

    def assume_reported(self) -> None:
        """Records that the main process already has the current states."""
        self._reported = self._before

    def take_changes(self, seconds: float) -> WorkerState:
        """Returns the changes since the last call, after `seconds` more of making batches."""
        if type(self._generators) is DiscoveredGenerators and self._searches.is_due(seconds):
            start = perf_counter()
            self._generators.refresh()
            self._searches.note_done(perf_counter() - start)
        before = self._before
        reported = self._reported
        states = self._generators.read()
        self._before = states
        self._reported = states
        changed = {name: state for name, state in states.items() if state != reported.get(name)}
        if not changed:
            return {}
        if states == before:
            return {"generators": changed}
        return {"generators": changed, "drew": True}


class WorkerStateTracker:
    """Tracks the state of one worker's copy of a map-style dataset, over all of its epochs."""

    def __init__(self, dataset: UserDataset, generators: Generators, state: WorkerState) -> None:
        """`generators` are those to follow. They and the dataset are as `state` has them."""
        self._parts = stateful_datasets(dataset)
        self._generator_changes = GeneratorChanges(generators)
        if "steps" in state:
            self._generator_changes.assume_reported()
        self.is_needed = bool(self._parts or generators)
        self._is_costly = bool(self._parts) or len(generators) > MAX_CHEAP_GENERATORS
        self._snapshots = Schedule(EARLY_SNAPSHOTS)
        self._own_states = state.get("datasets")
        self._is_constant: bool = state.get("constant", True)
        #: The latest task's indices and options, and the checksums of its batch.
        self._step: PlainData = None
        self._digest: digests.Leaves | None = None
        self._seconds = 0.0

    def before_batch(self, indices: Indices, options: TaskOptions | None) -> None:
        """Notes a task, in case it has to be run again."""
        if self._is_costly:
            self._step = to_plain((to_user_indices(indices), options))
            self._digest = None

    def after_batch(self, batch: Batch) -> None:
        """Notes the task's batch, to compare with the one that running it again gives."""
        if self._is_costly:
            self._digest = digests.of_batch(batch)

    def take_changes(self, seconds: float) -> WorkerState:
        """Returns what has changed with the latest batch, which took `seconds`."""
        if not self._is_costly:
            return self._generator_changes.take_changes(seconds)
        self._seconds += seconds
        failure: WorkerState = {}
        if self._snapshots.is_due(seconds):
            start = perf_counter()
            own_states = worker_state.read_own_states(
                self._parts, seconds=self._snapshots.allowance
            )
            if own_states is None or "unsaved" in own_states:
                self._snapshots.note_too_costly(perf_counter() - start)
                failure = own_states or {}
            else:
                state = self._snapshot(own_states)
                self._snapshots.note_done(perf_counter() - start)
                return state
        return {
            **self._generator_changes.unreported(),
            **failure,
            "step": (self._step, self._digest),
        }

    def _snapshot(self, own_states: WorkerState) -> WorkerState:
        state: WorkerState = {
            **own_states,
            **self._generator_changes.take_changes(self._seconds),
            "steps": [],
        }
        self._seconds = 0.0
        if self._parts:
            if self._own_states is not None and self._is_constant:
                self._is_constant = is_same(self._own_states, own_states["datasets"])
                state["constant"] = self._is_constant
            self._own_states = own_states["datasets"]
        return state


def redo_steps(state: WorkerState, fetch: Callable[[Indices, TaskOptions | None], Batch]) -> bool:
    """Makes and drops the batches in `state["steps"]`, and returns whether they were as before."""
    are_alike = True
    for step, digest in state.get("steps", ()):
        with contextlib.suppress(Exception):  # Any error was delivered the first time.
            batch = fetch(*from_plain(step))
            are_alike &= digest is None or digests.of_batch(batch) == digest
    return are_alike
