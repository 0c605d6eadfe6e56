"""`EpochProgress`: how far one epoch has got. It advances when a batch is delivered, not made.

An interrupt can fall at any call. So a batch source only stages a `Delivery`, and `commit`, which
calls nothing, is the last thing that `next()` does. Until then the progress is that before the
batch, and a source that was interrupted can be started again from it.
"""

import traceback
from collections import deque
from collections.abc import Callable

from stoker._types import Batch, Index, Indices
from stoker.diagnostics.data_warnings import WarnOnce
from stoker.diagnostics.errors import StateError, add_note
from stoker.diagnostics.stats import StatsAccumulator
from stoker.fetching import error_context, worker_state
from stoker.fetching.config import EpochConfig, TaskOptions
from stoker.fetching.report import BASICS_ONLY, WorkerReport
from stoker.fetching.worker_state import WorkerState
from stoker.randomness.generators import GeneratorStates
from stoker.sampling.cursor import Cursor, CursorState, EndlessCursor, IndexArray, IndexBatch
from stoker.sampling.sampler_cursor import detached
from stoker.sampling.sampler_info import SamplerInfo
from stoker.transport.remote_errors import RemoteError


class Delivery:
    """One task's outcome, on its way to the training loop."""

    #: Raised instead of returning a batch.
    error: BaseException | None = None
    #: The worker's state after the task, if it has changed.
    worker_state: WorkerState | None = None
    #: How many samples were left out, and their indices with the reasons.
    skip_count = 0
    skipped: list[tuple[Index, str]]

    def __init__(self, number: int, worker: int, size: int | None, batch: Batch) -> None:
        self.number = number
        self.worker = worker
        #: How many samples the batch has, or None if there is no batch.
        self.size = size
        self.batch = batch

    def fail(self, error: BaseException) -> None:
        """Replaces the batch with an error."""
        self.error = error
        self.size = None
        self.batch = None


class EpochProgress:
    """One epoch's delivered and pending batches, with each worker's state."""

    def __init__(
        self,
        epoch: int,
        config: EpochConfig,
        cursor: Cursor,
        sampler_info: SamplerInfo,
        warner: WarnOnce,
        *,
        batched: bool,
    ) -> None:
        """`cursor` must not have been opened yet."""
        self.epoch = epoch
        self.config = config
        self.cursor = cursor
        self.sampler_info = sampler_info
        self.stats = StatsAccumulator()
        self._warner = warner
        self._batched = batched
        self._unopened_cursor = vars(cursor).copy()
        #: Whether torch would call `iter()` on the sampler again, once new workers have started.
        self.reopens_sampler = False
        #: In a resumed epoch, the checksum that the dataset's split must have at the first batch.
        self.saved_selection: int | None = None

        #: The batches that were pulled and not delivered, by number, oldest first.
        self.pending: dict[int, IndexBatch] = {}
        #: Those of them that have yet to be given to a worker.
        self.backlog: deque[IndexBatch] = deque()
        #: The next outcome, once it is ready.
        self.staged: Delivery | None = None
        self.delivered = 0
        self.skipped = 0
        #: The worker after the one whose batch was delivered last.
        self.next_worker = 0
        #: Whether the epoch has run out, and whether its iterator is gone.
        self.finished = False
        self.is_closed = False

        #: Each worker's state after its last delivered batch, and after its last received one.
        self.delivered_states: list[WorkerState] = []
        self.received_states: list[WorkerState] = []
        #: With no workers: calls the `state_dict` of a stream and of its iterator.
        self.read_stream_state: Callable[[], WorkerState] | None = None
        #: Whether the dataset has been seen to draw random numbers.
        self.has_drawn = False
        #: The errors of the samples that have killed workers, by task and by position.
        self.fatal_samples: dict[int, dict[int, Exception]] = {}

        #: Whether the batch source is in the middle of a change, and so useless if it stops there.
        self.is_source_changing = False
        #: With no workers, while a batch is being made: the generators' states from before it.
        self.before_batch: GeneratorStates | None = None
        #: With no workers: words for what else a batch may change, which cannot be undone.
        self.irreversible: str | None = None

    def worker_config(self) -> EpochConfig:
        """Returns the configuration for workers that start now."""
        return self.config._replace(is_mid_epoch=True) if self.delivered else self.config

    def pull(self) -> IndexBatch:
        """Returns the next batch to be made, from the backlog or else from the sampler."""
        return self.backlog.popleft() if self.backlog else self.cursor.pull(self.pending)

    def skip(self) -> IndexBatch:
        """Pulls a batch that is never to be delivered."""
        return self.pending.pop(self.pull().number)

    def pull_ahead(self) -> None:
        """Adds the sampler's next batch to the backlog."""
        index_batch = self.cursor.pull(self.pending)
        if not self.cursor.is_builtin:
            index_batch = detached(index_batch)
            self.pending[index_batch.number] = index_batch
        self.backlog.append(index_batch)

    def task_options(self, index_batch: IndexBatch) -> TaskOptions | None:
        """Returns what a worker needs for a batch beside its indices, if anything."""
        if (keys := self.config.seed_keys) is None and not self.fatal_samples:
            return None
        first, step = self.sampler_info.stride
        first += self.cursor.start + index_batch.offset * step
        return {
            "seeds": None if keys is None else (keys.own, first, step),
            "fatal_positions": tuple(self.fatal_samples.get(index_batch.number, ())),
        }

    def receive(self, worker: int, report: WorkerReport) -> None:
        """Applies a report's state changes as it arrives, and adds the whole state to it."""
        if "state_changes" in report:
            state = worker_state.merged(self.received_states[worker], report["state_changes"])
            self.received_states[worker] = state
            report["state"] = state

    def prepare(
        self,
        index_batch: IndexBatch,
        worker: int,
        report: WorkerReport | None,
        batch: Batch,
        error: BaseException | None = None,
    ) -> Delivery:
        """Returns the delivery of a task's batch or error, for the caller to stage."""
        delivery = Delivery(index_batch.number, worker, index_batch.size, batch)
        if report is not None:
            stats = self.stats
            stats.fetch_seconds += report["seconds"]
            stats.collate_seconds += report["collate_seconds"]
            stats.compiled_batches += report["is_compiled"] and error is None
            if len(report) > BASICS_ONLY:
                self._apply_report(delivery, index_batch, report)
        if error is not None and delivery.error is None:
            delivery.fail(error)
        return delivery

    def commit(self, delivery: Delivery) -> bool:
        """Counts the staged delivery. Returns False if another thread has taken it.

        Python handles signals and switches threads only at calls and loops, so this has neither.
        """
        if self.staged is not delivery:
            return False
        self.staged = None
        self.before_batch = None
        del self.pending[delivery.number]
        self.delivered += 1
        self.next_worker = delivery.worker + 1
        if delivery.worker_state is not None:
            self.delivered_states[delivery.worker] = delivery.worker_state
        stats = self.stats
        if delivery.skip_count:
            self.skipped += delivery.skip_count
            stats.skipped += delivery.skipped
        if delivery.size is not None:
            stats.batches += 1
            stats.samples += delivery.size
        return True

    def finish(self) -> None:
        """Commits the end of the epoch. Like `commit`, this calls nothing."""
        self.delivered_states = self.received_states[:]
        self.finished = True
        self.before_batch = None

    def close(self) -> None:
        """Drops the user's iterators, whose `finally` blocks torch would run now."""
        if not self.finished:
            self.delivered_states = self.current_states()
        self.read_stream_state = None
        self.is_closed = True
        self.cursor.close()

    def current_states(self) -> list[WorkerState]:
        """Returns each worker's state after the last delivered batch, for saving."""
        if self.read_stream_state is None or self.before_batch is not None:
            return self.delivered_states.copy()
        return [worker_state.merged(self.delivered_states[0], self.read_stream_state())]

    def save_cursor(self) -> CursorState:
        """Returns the cursor's state, as it was before any unfinished pull."""
        cursor = self.cursor
        if cursor.before_pull is not None:
            cursor = cursor.with_attributes(cursor.before_pull.attributes)
            if cursor.uses_state_dict():
                raise StateError(
                    "the sampler was interrupted inside its own code, so its state_dict() is of "
                    "no use. In a signal handler, set a flag, and save from the training loop."
                )
        return cursor.save(list(self.pending.values()))

    def rewound(self, states: GeneratorStates) -> GeneratorStates:
        """Returns the generators' `states` as they were before an unfinished pull or batch."""
        earlier = self.before_batch or {}
        if (before_pull := self.cursor.before_pull) is not None:
            earlier = earlier | before_pull.generators
        moved = [(states[name], earlier[name]) for name in earlier.keys() & states.keys()]
        # By state and not by name, as the sampler's generator may be the loader's too.
        return {
            name: earlier.get(name, next((old for new, old in moved if new == state), state))
            for name, state in states.items()
        }

    def resume(self, index_batches: list[IndexBatch]) -> None:
        """Makes these the pending batches, none of which has been given to a worker."""
        self.pending = {each.number: each for each in index_batches}
        self.backlog = deque(index_batches)

    def roll_back(self) -> None:
        """After an interrupt, forgets whatever has happened since the last delivery."""
        cursor = self.cursor
        index_batches = [] if isinstance(cursor, EndlessCursor) else list(self.pending.values())
        if cursor.before_pull is not None:
            saved = self.save_cursor()
            cursor.generators.write(cursor.before_pull.generators)
            reopened = cursor.with_attributes(self._unopened_cursor)
            try:
                index_batches = reopened.restore(saved)
            except StateError as error:
                add_note(error, "The sampler was iterated anew, as an interrupt fell inside it.")
                raise
            cursor.close()
            self.pending = {each.number: each for each in index_batches}
            self.cursor = reopened
            self.fatal_samples = {}
        self.resume(index_batches)
        self.received_states = self.delivered_states.copy()
        if cursor.before_pull is not None and not cursor.is_builtin and not cursor.batches:
            self._warner.warn(
                "interrupted-sampler",
                "An interrupt fell inside the sampler before its first batch, so it is iterated "
                "anew. If it counts its own passes, the order differs from an unbroken run's.",
            )

    def set_worker_states(self, states: list[WorkerState]) -> None:
        """Sets the state at which each worker begins."""
        self.delivered_states = states
        self.received_states = states.copy()

    def index_at(self, indices: Indices, position: int) -> Index:
        """Returns the index at a position in a batch, or None if it can no longer be told."""
        if type(indices) is IndexArray:
            return int(indices.array[position])
        if not self._batched:
            return indices
        try:
            return indices[position] if type(indices) in (list, range) else list(indices)[position]
        except (IndexError, TypeError):  # An iterator that has been used up, perhaps.
            return None

    def _apply_report(
        self, delivery: Delivery, index_batch: IndexBatch, report: WorkerReport
    ) -> None:
        indices = report.get("indices", index_batch.indices)
        stats = self.stats
        if "state" in report:
            delivery.worker_state = report["state"]
            self.has_drawn |= "drew" in report["state"]
        if "slow" in report:
            slow = [(self.index_at(indices, at), seconds) for at, seconds in report["slow"]]
            stats.add_slow_samples(slow)
        if reason := report.get("fallback"):
            stats.fallbacks[reason] = stats.fallbacks.get(reason, 0) + 1
        if "cache_use" in report:
            stats.add_cache_use(report["cache_use"])
        delivery.size = len(indices) if "indices" in report and self._batched else index_batch.size
        if "skipped" not in report:
            return
        delivery.size = None if report["is_empty"] else delivery.size - len(report["skipped"])
        self._skip_samples(delivery, indices, report)
        if report["is_empty"] and self.sampler_info.world_size > 1 and delivery.error is None:
            self._warner.warn(
                "empty-batch",
                "skip_errors left out a whole batch, so this rank has one batch fewer than the "
                "others, which may wait for it. Mend the samples in stats().skipped, or train "
                "under torch.distributed.algorithms.Join.",
            )

    def _skip_samples(self, delivery: Delivery, indices: Indices, report: WorkerReport) -> None:
        """Leaves the failed samples out, or fails the delivery at the first one over the limit."""
        delivery.skipped = []
        limit = self.config.skip_errors
        for position, reported in report["skipped"]:
            error = reported.rebuild() if isinstance(reported, RemoteError) else reported
            if error is None:
                error = self.fatal_samples[delivery.number][position]
            if self.skipped + delivery.skip_count >= limit:
                earlier = [index for index, _ in self.stats.skipped + delivery.skipped]
                listed = error_context.show_many(earlier)
                add_note(error, f"skip_errors={limit} is used up in this epoch, by: {listed}.")
                delivery.fail(error)
                return
            reason = traceback.format_exception_only(error)[0].strip()
            delivery.skipped.append((self.index_at(indices, position), reason))
            delivery.skip_count += 1
