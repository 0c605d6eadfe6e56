"""Taking a stream's marks, and going back to one.

A stream with a state of its own is saved before a batch now and then. Resuming loads that snapshot
and replays the batches since; any other stream is replayed from its start. Either way at least one
batch is made again, and its checksums show whether the stream has really come back to its place.
"""

import contextlib
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from stoker.diagnostics.errors import StateError
from stoker.fetching import digests, worker_state
from stoker.fetching.sample_loop import SampleLoop
from stoker.fetching.schedule import Schedule
from stoker.fetching.state_tracker import EARLY_SNAPSHOTS, GeneratorChanges
from stoker.fetching.streams import StreamFetcher
from stoker.fetching.worker_state import WorkerState
from stoker.objects.serialization import is_same
from stoker.objects.stateful import is_stateful, stateful_datasets
from stoker.randomness.discovered import MAX_CHEAP_GENERATORS, DiscoveredGenerators
from stoker.randomness.generators import Generators, States

_OWN_STATE = ("datasets", "iterator")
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
    """Takes the marks of one pass over one worker's copy of a stream."""

    is_needed = True

    def __init__(
        self,
        dataset: Any,
        stream: StreamFetcher,
        reader: SampleLoop,
        generators: Generators,
        *,
        is_trainer: bool,
        is_persistent: bool,
    ) -> None:
        self._dataset = dataset
        self._stream = stream
        self._reader = reader
        self._generators = generators
        self._is_trainer = is_trainer
        self._is_persistent = is_persistent
        self._parts = stateful_datasets(dataset)
        self._changes: GeneratorChanges | None = None
        self._snapshots: Schedule | None = None
        #: A snapshot that has yet to be reported, and the checksums since the latest one.
        self._snapshot: WorkerState | None = None
        self._digest: list[int] = []
        #: A state that was loaded in mid-pass, which is the snapshot of the next batch.
        self._loaded: WorkerState = {}
        self._failure: WorkerState = {}
        self._origins: list[States] | None = None
        self._seconds = 0.0
        #: For the trainer to warn of: how a resumed stream differed from the saved one.
        self.divergence: str | None = None

    def begin(self, mark: WorkerState, batch_size: int, unrestored: States) -> None:
        """Go to `mark`, which has no place at the start of an epoch.

        `unrestored` has the saved states of generators that may be made only at first use.
        """
        stream, generators = self._stream, self._generators
        generators.write(mark.get("generators", {}))
        if "batches" in mark:
            self._resume_with_generators(mark, batch_size, unrestored)
        else:
            with generators.preserved() if mark else contextlib.nullcontext():
                worker_state.load_datasets(self._dataset, mark)
            # Some streams have no state before their first pass.
            answers = worker_state.of_dataset(self._dataset)
            stream.open()
            if self._parts or is_stateful(stream.iterator):
                self._snapshot = {"batches": 0} | _own_state(answers)
        if self._parts or is_stateful(stream.iterator):
            self._snapshots = Schedule(EARLY_SNAPSHOTS)
        if stream.seeding is None and not self._is_trainer:
            self._changes = GeneratorChanges(generators)

    def before_batch(self, indices: Any, terms: Any) -> None:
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
        answers = worker_state.own_states(self._parts, self._stream.iterator, schedule.allowance)
        if answers is None or "unsaved" in answers:
            self._failure = answers or {}
            schedule.note_too_costly(perf_counter() - start)
        else:
            self._note_snapshot(answers)
            schedule.note_done(perf_counter() - start)

    def after_batch(self, batch: Any) -> None:
        self._digest = digests.extended(self._digest, digests.of_batch(batch))

    def take(self, seconds: float) -> WorkerState:
        """What has changed with the latest batch, which took `seconds`."""
        stream = self._stream
        is_first = not self._seconds
        self._seconds = seconds
        mark = stream.place() | self._failure
        mark["digest"] = self._digest
        if self._snapshot is not None:
            mark["snapshot"] = self._snapshot | {"digest": self._digest}
            self._snapshot = None
        if stream.origins is not self._origins:
            mark["origins"] = self._origins = stream.origins
        goes_on = stream.ended and self._is_persistent
        if goes_on:
            mark |= self.own_states()
        if self._changes is not None:
            # A replay brings many generators back too.
            is_read = is_first or goes_on or len(self._generators) <= MAX_CHEAP_GENERATORS
            mark |= self._changes.take(seconds) if is_read else {"drew": True}
        return mark

    def start_mark(self) -> WorkerState:
        """The mark of a pass that has just been opened, in the training process."""
        mark = self._stream.place() | {"origins": self._stream.origins, "digest": []}
        return mark if self._snapshot is None else mark | {"snapshot": self._snapshot}

    def own_states(self) -> WorkerState:
        """What the stream's and its iterator's `state_dict` answer now."""
        return worker_state.own_states(self._parts, self._stream.iterator) or {}

    def _note_snapshot(self, answers: WorkerState) -> None:
        self._snapshot = self._stream.place() | answers
        if self._stream.seeding is None:
            self._snapshot["generators"] = self._generators.read()
        self._digest = []
        self._failure = {}

    def _resume_with_generators(
        self, mark: WorkerState, batch_size: int, unrestored: States
    ) -> None:
        """Resume, and leave each generator as it was when the mark was taken."""
        stream, generators = self._stream, self._generators
        current = generators.read()
        try:
            is_replayed = self._resume(mark, batch_size, current)
            if is_replayed and not self._is_trainer and len(generators) > MAX_CHEAP_GENERATORS:
                return  # The mark does not have their latest states.
        except BaseException:
            generators.write(current)
            raise
        own = {} if stream.seeding is None else stream.seeding.own
        generators.write({name: state for name, state in current.items() if name not in own})
        if is_replayed and unrestored and type(generators) is DiscoveredGenerators:
            made = [name for name in generators.refresh() if name in unrestored]
            generators.write({name: unrestored.pop(name) for name in made})

    def _resume(self, mark: WorkerState, batch_size: int, current: States) -> bool:
        """Returns whether the stream has come to its place by a replay."""
        stream = self._stream
        snapshot = mark.get("snapshot", {"batches": 0})
        latest = _own_state(mark)
        if not mark["batches"] and worker_state.has_own_state(mark):
            self._snapshot = mark.get("snapshot", snapshot | latest)
        can_replay = "snapshot" in mark and mark["batches"] > snapshot["batches"]
        if mark["ended"] or (latest and not can_replay):
            self._load(mark)
            self._loaded = latest if mark["batches"] else {}
            return False
        replay = self._replay_from(snapshot, mark, batch_size, current)
        is_short = stream.ended and stream.samples < mark.get("samples", 0)
        if is_short and not (latest and replay.shares_generators):
            raise StateError(
                f"{type(self._dataset).__name__} ended after {stream.samples:,} samples, and the "
                f"state was saved after {mark['samples']:,}. Resume with the data that it had "
                "then. If it has a state_dict(), that must include any samples that it buffers."
            )
        if latest:  # The training process's own stream was also asked when the state was saved.
            if not replay.begins_alike:
                self.divergence = "restored"
            if not (replay.is_alike and is_same(self.own_states(), latest)):
                self._load(mark)
                self._loaded = latest
                return False
        elif not (replay.is_alike or (replay.shares_generators and replay.has_same_order)):
            kind = "restored" if "snapshot" in mark else "replayed"
            self.divergence = "shared" if replay.shares_generators else kind
        self._digest = mark.get("digest", self._digest)
        return True

    def _load(self, mark: WorkerState) -> None:
        self._stream.close()
        worker_state.load_datasets(self._dataset, mark)
        self._stream.resume(mark)

    def _replay_from(
        self, snapshot: WorkerState, mark: WorkerState, batch_size: int, current: States
    ) -> _Replay:
        stream = self._stream
        if snapshot["batches"]:
            self._load(snapshot | {"origins": mark["origins"]})
            self._generators.write(snapshot.get("generators", {}))
            return self._replay(snapshot, mark, batch_size, current, "datasets" in mark)
        fresh = _own_state(worker_state.of_dataset(self._dataset))
        must_load = "datasets" in snapshot and not is_same(fresh, _own_state(snapshot))
        if must_load:
            worker_state.load_datasets(self._dataset, snapshot, is_checked=True)
            stream.rewind(mark["origins"], was_told=True)
            replay = self._replay(snapshot, mark, batch_size, current, bool(fresh))
            if replay.begins_alike or not fresh:
                return replay
            # That state was left by an abandoned pass, and this stream begins each pass anew.
            stream.close()
            worker_state.load_datasets(self._dataset, fresh)
        stream.rewind(mark["origins"], was_told=must_load)
        return self._replay(snapshot, mark, batch_size, current, "datasets" in mark)

    def _replay(
        self,
        snapshot: WorkerState,
        mark: WorkerState,
        batch_size: int,
        current: States,
        may_give_up: bool,
    ) -> _Replay:
        """Make and drop the batches before `mark`. A `collate_fn` may draw, so it runs too."""
        stream, replay = self._stream, _Replay()
        before = self._generators.read()
        firsts: list[digests.Leaves] = []
        self._digest = []
        for number in range(mark["batches"] - stream.batches):
            self._reader.begin(None, None)
            try:
                leaves = digests.of_batch(stream.fetch(range(batch_size)))
            except StopIteration:
                break
            except Exception:
                pass  # Any error was delivered the first time.
            else:
                self._digest = digests.extended(self._digest, leaves)
                firsts += [leaves] if number < _MAX_COMPARED else []
            finally:
                if self._reader.seeder is not None:
                    self._reader.seeder.give_back()
            if number == 0 and snapshot.get("digest", self._digest) != self._digest:
                replay.begins_alike = False
                if may_give_up:
                    break
        if snapshot.get("digest") and not firsts:
            replay.begins_alike = False
        wanted = mark.get("digest", self._digest)
        samples = mark.get("samples", stream.samples)
        replay.is_alike = (wanted, samples) == (self._digest, stream.samples)
        fields = zip(wanted, self._digest, zip(*firsts, strict=False), strict=False)
        replay.has_same_order = any(
            saved == replayed and len(set(values)) == len(values) > 1
            for saved, replayed, values in fields
        )
        if self._is_trainer and stream.seeding is None and len(firsts) > 1:
            reached = self._generators.read()
            replay.shares_generators = any(
                before[name] != reached[name] != current[name] for name in before
            )
        return replay


def _own_state(mark: WorkerState) -> WorkerState:
    return {key: mark[key] for key in _OWN_STATE if key in mark}
