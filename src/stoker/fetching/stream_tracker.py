"""Tracking a stream's `WorkerState`, and resuming the stream from one.

A stream with a state of its own is saved before a batch now and then. Resuming loads that snapshot
and replays the batches since; any other stream is replayed from its start. Either way at least one
batch is made again, and its checksums show whether the stream has really come back to its position.
"""

import contextlib
from dataclasses import dataclass
from time import perf_counter
from typing import cast

from stoker._types import Batch, Indices, UserDataset
from stoker.diagnostics.errors import StateError
from stoker.fetching import digests, worker_state
from stoker.fetching.config import TaskOptions
from stoker.fetching.report import Divergence
from stoker.fetching.sample_loop import SampleLoop
from stoker.fetching.schedule import Schedule
from stoker.fetching.state_tracker import EARLY_SNAPSHOTS, GeneratorChanges
from stoker.fetching.streams import StreamFetcher
from stoker.fetching.worker_state import WorkerState
from stoker.objects.serialization import is_same
from stoker.objects.stateful import is_stateful, stateful_datasets
from stoker.randomness.discovered import MAX_CHEAP_GENERATORS, DiscoveredGenerators
from stoker.randomness.generators import Generators, GeneratorStates

# How many replayed batches are compared with each other, to find a field that tells them apart.
_MAX_COMPARED = 32


@dataclass
class _Replay:
    """How a replay compared with the batches that were first given."""

    begins_alike: bool = True
    is_alike: bool = True
    #: Whether a field that differs from batch to batch, such as a key, was as before.
    has_same_order: bool = False
    #: Whether the training loop has drawn from a generator that the stream draws from too.
    shares_generators: bool = False


class StreamStateTracker:
    """Tracks the state of one pass over one worker's copy of a stream."""

    is_needed = True

    def __init__(
        self,
        dataset: UserDataset,
        stream: StreamFetcher,
        loop: SampleLoop,
        generators: Generators,
        *,
        is_main_thread: bool,
        is_persistent: bool,
    ) -> None:
        self._dataset = dataset
        self._stream = stream
        self._loop = loop
        self._generators = generators
        self._is_main_thread = is_main_thread
        self._is_persistent = is_persistent
        self._parts = stateful_datasets(dataset)
        self._generator_changes: GeneratorChanges | None = None
        self._snapshots: Schedule | None = None
        #: A snapshot that has yet to be reported, and the checksums since the latest one.
        self._snapshot: WorkerState | None = None
        self._digest: list[int] = []
        #: A state that was loaded in mid-pass, which is the snapshot of the next batch.
        self._loaded: WorkerState = {}
        self._failure: WorkerState = {}
        self._reported_start_states: list[GeneratorStates] | None = None
        self._seconds = 0.0
        #: How a resumed stream differed from the saved one, for the main process to warn of.
        self.divergence: Divergence | None = None

    def begin(self, state: WorkerState, batch_size: int, unrestored: GeneratorStates) -> None:
        """Opens the stream at `state`, which has no position at the start of an epoch.

        `unrestored` has the saved states of generators that may be made only at first use.
        """
        stream = self._stream
        generators = self._generators
        generators.write(state.get("generators", {}))
        if "batches" in state:
            self._resume_with_generators(state, batch_size, unrestored)
        else:
            with generators.preserved() if state else contextlib.nullcontext():
                worker_state.load_datasets(self._dataset, state)
            # Some streams have no state before their first pass.
            own_states = worker_state.of_dataset(self._dataset)
            stream.open()
            if self._parts or is_stateful(stream.iterator):
                self._snapshot = {"batches": 0, **_own_state(own_states)}
        if self._parts or is_stateful(stream.iterator):
            self._snapshots = Schedule(EARLY_SNAPSHOTS)
        if stream.seeding is None and not self._is_main_thread:
            self._generator_changes = GeneratorChanges(generators)

    def before_batch(self, indices: Indices, options: TaskOptions | None) -> None:
        """Takes a snapshot of the stream's own state, if one is due."""
        if self._loaded:
            self._note_snapshot(self._loaded)
            self._loaded = {}
        schedule = self._snapshots
        # Until a generator function is first pulled, its state says nothing of this pass.
        if schedule is None or self._snapshot is not None or not self._seconds:
            return
        if not schedule.is_due(self._seconds) or self._stream.ended:
            return
        start = perf_counter()
        own_states = worker_state.read_own_states(
            self._parts, self._stream.iterator, schedule.allowance
        )
        if own_states is None or "unsaved" in own_states:
            self._failure = own_states or {}
            schedule.note_too_costly(perf_counter() - start)
        else:
            self._note_snapshot(own_states)
            schedule.note_done(perf_counter() - start)

    def after_batch(self, batch: Batch) -> None:
        """Adds the batch to the checksums since the snapshot."""
        self._digest = digests.extended(self._digest, digests.of_batch(batch))

    def take_changes(self, seconds: float) -> WorkerState:
        """Returns what has changed with the latest batch, which took `seconds`."""
        stream = self._stream
        is_first = not self._seconds
        self._seconds = seconds
        state = stream.progress() | self._failure
        state["digest"] = self._digest
        if self._snapshot is not None:
            state["snapshot"] = {**self._snapshot, "digest": self._digest}
            self._snapshot = None
        if stream.start_states is not self._reported_start_states:
            self._reported_start_states = stream.start_states
            state["origins"] = self._reported_start_states
        goes_on = stream.ended and self._is_persistent
        if goes_on:
            state |= self.own_states()
        if self._generator_changes is not None:
            # A replay brings many generators back too.
            is_read = is_first or goes_on or len(self._generators) <= MAX_CHEAP_GENERATORS
            if is_read:
                state |= self._generator_changes.take_changes(seconds)
            else:
                state["drew"] = True
        return state

    def initial_state(self) -> WorkerState:
        """Returns the state of a pass that has just been opened, in the main process."""
        state = self._stream.progress()
        state["origins"] = self._stream.start_states
        state["digest"] = []
        if self._snapshot is not None:
            state["snapshot"] = self._snapshot
        return state

    def own_states(self) -> WorkerState:
        """Returns what the stream's and its iterator's `state_dict` give now."""
        return worker_state.read_own_states(self._parts, self._stream.iterator) or {}

    def _note_snapshot(self, own_states: WorkerState) -> None:
        self._snapshot = self._stream.progress() | own_states
        if self._stream.seeding is None:
            self._snapshot["generators"] = self._generators.read()
        self._digest = []
        self._failure = {}

    def _resume_with_generators(
        self, state: WorkerState, batch_size: int, unrestored: GeneratorStates
    ) -> None:
        """Resumes the stream, and leaves each generator as it was when the state was taken."""
        stream = self._stream
        generators = self._generators
        current = generators.read()
        try:
            is_replayed = self._resume(state, batch_size, current)
            if is_replayed and not self._is_main_thread and len(generators) > MAX_CHEAP_GENERATORS:
                return  # With so many generators, only the replay has their latest states.
        except BaseException:
            generators.write(current)
            raise
        own = {} if stream.seeding is None else stream.seeding.own
        generators.write({name: state for name, state in current.items() if name not in own})
        if is_replayed and unrestored and type(generators) is DiscoveredGenerators:
            made = [name for name in generators.refresh() if name in unrestored]
            generators.write({name: unrestored.pop(name) for name in made})

    def _resume(self, state: WorkerState, batch_size: int, current: GeneratorStates) -> bool:
        """Brings the stream to `state`, and returns whether that was done by a replay."""
        stream = self._stream
        at_start: WorkerState = {"batches": 0}
        snapshot = state.get("snapshot", at_start)
        latest = _own_state(state)
        if not state["batches"] and worker_state.has_own_state(state):
            self._snapshot = state.get("snapshot", snapshot | latest)
        can_replay = "snapshot" in state and state["batches"] > snapshot["batches"]
        if state["ended"] or (latest and not can_replay):
            self._load(state)
            self._loaded = latest if state["batches"] else {}
            return False
        replay = self._replay_from(snapshot, state, batch_size, current)
        is_short = stream.ended and stream.samples < state.get("samples", 0)
        if is_short and not (latest and replay.shares_generators):
            raise StateError(
                f"{type(self._dataset).__name__} ended after {stream.samples:,} samples, and the "
                f"state was saved after {state['samples']:,}. Resume with the data that it had "
                "then. If it has a state_dict(), that must include any samples that it buffers."
            )
        if latest:  # With no workers, the stream's own state was also read on saving.
            if not replay.begins_alike:
                self.divergence = "restored"
            if not (replay.is_alike and is_same(self.own_states(), latest)):
                self._load(state)
                self._loaded = latest
                return False
        elif not (replay.is_alike or (replay.shares_generators and replay.has_same_order)):
            kind: Divergence = "restored" if "snapshot" in state else "replayed"
            self.divergence = "shared" if replay.shares_generators else kind
        self._digest = state.get("digest", self._digest)
        return True

    def _load(self, state: WorkerState) -> None:
        self._stream.close()
        worker_state.load_datasets(self._dataset, state)
        self._stream.resume(state)

    def _replay_from(
        self, snapshot: WorkerState, state: WorkerState, batch_size: int, current: GeneratorStates
    ) -> _Replay:
        stream = self._stream
        if snapshot["batches"]:
            self._load({**snapshot, "origins": state["origins"]})
            self._generators.write(snapshot.get("generators", {}))
            return self._replay(snapshot, state, batch_size, current, "datasets" in state)
        fresh = _own_state(worker_state.of_dataset(self._dataset))
        must_load = "datasets" in snapshot and not is_same(fresh, _own_state(snapshot))
        if must_load:
            worker_state.load_datasets(self._dataset, snapshot, is_checked=True)
            stream.rewind(state["origins"], was_loaded=True)
            replay = self._replay(snapshot, state, batch_size, current, bool(fresh))
            if replay.begins_alike or not fresh:
                return replay
            # That state was left by an abandoned pass, and this stream begins each pass anew.
            stream.close()
            worker_state.load_datasets(self._dataset, fresh)
        stream.rewind(state["origins"], was_loaded=must_load)
        return self._replay(snapshot, state, batch_size, current, "datasets" in state)

    def _replay(
        self,
        snapshot: WorkerState,
        state: WorkerState,
        batch_size: int,
        current: GeneratorStates,
        may_give_up: bool,
    ) -> _Replay:
        """Makes and drops the batches before `state`. A `collate_fn` may draw, so it runs too."""
        stream = self._stream
        replay = _Replay()
        before = self._generators.read()
        firsts: list[digests.Leaves] = []
        self._digest = []
        for number in range(state["batches"] - stream.batches):
            self._loop.begin(None, None)
            try:
                leaves = digests.of_batch(stream.fetch(range(batch_size)))
            except StopIteration:
                break
            except Exception:
                pass  # Any error was delivered the first time.
            else:
                self._digest = digests.extended(self._digest, leaves)
                if number < _MAX_COMPARED:
                    firsts.append(leaves)
            finally:
                if self._loop.seeder is not None:
                    self._loop.seeder.restore()
            if number == 0 and snapshot.get("digest", self._digest) != self._digest:
                replay.begins_alike = False
                if may_give_up:
                    break
        if snapshot.get("digest") and not firsts:
            replay.begins_alike = False
        wanted = state.get("digest", self._digest)
        samples = state.get("samples", stream.samples)
        replay.is_alike = (wanted, samples) == (self._digest, stream.samples)
        fields = zip(wanted, self._digest, zip(*firsts, strict=False), strict=False)
        replay.has_same_order = any(
            saved == replayed and len(set(values)) == len(values) > 1
            for saved, replayed, values in fields
        )
        if self._is_main_thread and stream.seeding is None and len(firsts) > 1:
            reached = self._generators.read()
            replay.shares_generators = any(
                before[name] != reached[name] != current[name] for name in before
            )
        return replay


def _own_state(state: WorkerState) -> WorkerState:
    """Returns only what the user's own `state_dict` methods gave."""
    return cast(WorkerState, {k: v for k, v in state.items() if k in ("datasets", "iterator")})
