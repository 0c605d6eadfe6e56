"""Taking a worker's marks, at a cost that a run which never saves does not feel.

A few generators are read after every batch. A dataset's own state, or many generators, are read
only now and then, and a mark then lists the tasks that have to be done again after those.
"""

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import Any

from stoker.fetching import digests, worker_state
from stoker.fetching.sample_loop import TaskOptions
from stoker.fetching.schedule import Schedule
from stoker.fetching.worker_state import WorkerState
from stoker.objects.serialization import from_plain, is_same, to_plain
from stoker.objects.stateful import stateful_datasets
from stoker.randomness.discovered import MAX_CHEAP_GENERATORS, DiscoveredGenerators
from stoker.randomness.generators import Generators, States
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
        #: What the trainer knows. A `worker_init_fn` may seed from the clock, so at first nothing.
        self._reported: States = {}
        self._before = generators.read()

    def unreported(self) -> WorkerState:
        """The states as they were last read, if the trainer has yet to hear of them."""
        if self._reported is self._before:
            return {}
        self._reported = self._before
        return {"generators": self._before}

    def assume_reported(self) -> None:
        self._reported = self._before

    def take(self, seconds: float) -> WorkerState:
        """`seconds` have been spent on batches since the last call."""
        if type(self._generators) is DiscoveredGenerators and self._searches.is_due(seconds):
            start = perf_counter()
            self._generators.refresh()
            self._searches.note_done(perf_counter() - start)
        before, reported = self._before, self._reported
        self._before = self._reported = states = self._generators.read()
        changed = {name: state for name, state in states.items() if state != reported.get(name)}
        if not changed:
            return {}
        return {"generators": changed} | ({} if states == before else {"drew": True})


class WorkerStateTracker:
    """Takes the marks of one worker's copy of a map-style dataset, in all of its epochs."""

    def __init__(self, dataset: Any, generators: Generators, mark: WorkerState) -> None:
        """`generators` are those to follow. They and the dataset are as `mark` has them."""
        self._parts = stateful_datasets(dataset)
        self._changes = GeneratorChanges(generators)
        if "steps" in mark:
            self._changes.assume_reported()
        self.is_needed = bool(self._parts or generators)
        self._is_costly = bool(self._parts) or len(generators) > MAX_CHEAP_GENERATORS
        self._snapshots = Schedule(EARLY_SNAPSHOTS)
        self._states = mark.get("datasets")
        self._is_constant: bool = mark.get("constant", True)
        #: The latest task's indices and terms, and the checksums of its batch.
        self._step: Any = None
        self._digest: digests.Leaves | None = None
        self._seconds = 0.0

    def before_batch(self, indices: Any, terms: TaskOptions | None) -> None:
        if self._is_costly:
            self._step = to_plain((to_user_indices(indices), terms))
            self._digest = None

    def after_batch(self, batch: Any) -> None:
        if self._is_costly:
            self._digest = digests.of_batch(batch)

    def take(self, seconds: float) -> WorkerState:
        """What has changed with the latest batch, which took `seconds`."""
        if not self._is_costly:
            return self._changes.take(seconds)
        self._seconds += seconds
        failure: WorkerState = {}
        if self._snapshots.is_due(seconds):
            start = perf_counter()
            answers = worker_state.own_states(self._parts, seconds=self._snapshots.allowance)
            if answers is None or "unsaved" in answers:
                self._snapshots.note_too_costly(perf_counter() - start)
                failure = answers or {}
            else:
                mark = self._snapshot(answers)
                self._snapshots.note_done(perf_counter() - start)
                return mark
        return self._changes.unreported() | failure | {"step": (self._step, self._digest)}

    def _snapshot(self, answers: WorkerState) -> WorkerState:
        mark: WorkerState = answers | self._changes.take(self._seconds) | {"steps": []}
        self._seconds = 0.0
        if self._parts:
            if self._states is not None and self._is_constant:
                mark["constant"] = self._is_constant = is_same(self._states, answers["datasets"])
            self._states = answers["datasets"]
        return mark


def redo_steps(mark: WorkerState, fetch: Callable[[Any, TaskOptions | None], Any]) -> bool:
    """Make and drop the batches that came after the states in `mark`.

    Returns whether they were as the first time.
    """
    are_alike = True
    for step, digest in mark.get("steps", ()):
        with contextlib.suppress(Exception):  # Any error was delivered the first time.
            batch = fetch(*from_plain(step))
            are_alike &= digest is None or digests.of_batch(batch) == digest
    return are_alike
