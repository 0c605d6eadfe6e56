"""How far one epoch has got. It moves on when a batch is delivered, not when it is made.

An interrupt can fall at any call. So a feed only stages a `Delivery`, and `commit`, which calls
nothing, is the last thing that `next()` does. Until then the progress is that before the batch,
and a feed that was interrupted can be started again from it.
"""

import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from stoker.diagnostics.errors import StateError, WarnOnce, add_note
from stoker.diagnostics.stats import StatsAccumulator
from stoker.fetching import error_context, worker_state
from stoker.fetching.producer import Duty, Report
from stoker.fetching.sample_loop import TaskOptions
from stoker.fetching.worker_state import WorkerState
from stoker.randomness.generators import States
from stoker.sampling.cursor import Cursor, EndlessCursor, IndexArray, IndexBatch, Saved
from stoker.sampling.sampler_cursor import detached
from stoker.sampling.sampler_info import SamplerInfo
from stoker.transport.remote_errors import RemoteError


class Delivery:
    """One task's outcome, on its way to the training loop."""

    #: Raised in place of the batch.
    error: BaseException | None = None
    #: The worker's mark after it, if that has changed.
    mark: WorkerState | None = None
    #: How many samples were left out, and their indices with the reasons.
    skips = 0
    skipped: list[tuple[Any, str]]

    def __init__(self, number: int, worker: int, size: int | None, batch: Any) -> None:
        self.number = number
        self.worker = worker
        #: How many samples the batch has, or None if there is no batch.
        self.size = size
        self.batch = batch

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.size = self.batch = None


class EpochProgress:
    """An epoch's delivered and pending batches, with the workers' marks."""

    def __init__(
        self,
        epoch: int,
        cursor: Cursor,
        sampler_info: SamplerInfo,
        duty: Duty,
        warner: WarnOnce,
        *,
        batched: bool,
    ) -> None:
        """`cursor` has yet to be opened."""
        self.epoch, self.cursor, self.sampler_info, self.duty = epoch, cursor, sampler_info, duty
        self._warner, self._batched = warner, batched
        self._unopened = vars(cursor).copy()
        self.stats = StatsAccumulator()
        self.base_seed = 0
        self.shared_seed: int | None = None
        #: Whether torch would now call `iter()` on the sampler again, if it had workers.
        self.reopens = False
        #: Pulled and not delivered, oldest first. Those in `backlog` have yet to be handed out.
        self.pending: dict[int, IndexBatch] = {}
        self.backlog: deque[IndexBatch] = deque()
        #: Each worker's mark after its last delivered batch, and after its last received one.
        self.marks: list[WorkerState] = []
        self.received: list[WorkerState] = []
        #: Without workers: calls the `state_dict` of a stream, and of its iterator.
        self.ask_stream: Callable[[], WorkerState] | None = None
        #: The worker after the one whose batch came last.
        self.turn = 0
        self.delivered = self.skipped = 0
        #: By task and place, the samples that have killed workers, with the errors that say so.
        self.fatal: dict[int, dict[int, Exception]] = {}
        #: In a resumed epoch, the checksum that the dataset's split must have at the first batch.
        self.saved_selection: int | None = None
        #: Whether the dataset has been seen to draw.
        self.drew = False
        #: Whether it has run out, and whether its iterator is gone.
        self.finished = self.is_closed = False
        #: The next outcome, once it is ready.
        self.staged: Delivery | None = None
        #: Whether the feed is in the middle of a change, and so of no use if it stops there.
        self.is_feed_changing = False
        #: Without workers, while a batch is in hand: the generators' states from before it.
        self.before_batch: States | None = None
        #: Without workers: what a batch may change beyond those, and so cannot be undone.
        self.irreversible: str | None = None

    def pull(self) -> IndexBatch:
        return self.backlog.popleft() if self.backlog else self.cursor.pull(self.pending)

    def skip(self) -> IndexBatch:
        """Pull a ticket that is never to be delivered."""
        return self.pending.pop(self.pull().number)

    def pull_ahead(self) -> None:
        """Add the sampler's next ticket to the backlog."""
        index_batch = self.cursor.pull(self.pending)
        if not self.cursor.is_builtin:
            index_batch = self.pending[index_batch.number] = detached(index_batch)
        self.backlog.append(index_batch)

    def terms(self, index_batch: IndexBatch) -> TaskOptions | None:
        if (keys := self.duty.keys) is None and not self.fatal:
            return None
        first, step = self.sampler_info.stride
        seeds = keys and (keys[0], self.cursor.start + first + index_batch.offset * step, step)
        return seeds, tuple(self.fatal.get(index_batch.number, ()))

    def receive(self, worker: int, more: dict[str, Any]) -> None:
        if "mark" in more:
            more["mark"] = self.received[worker] = worker_state.merged(
                self.received[worker], more["mark"]
            )

    def prepare(
        self,
        index_batch: IndexBatch,
        worker: int,
        report: Report | None,
        batch: Any,
        error: BaseException | None = None,
    ) -> Delivery:
        """What delivering a task's batch or error would do."""
        delivery = Delivery(index_batch[0], worker, index_batch[2], batch)
        if report is not None:
            stats = self.stats
            stats.fetching += report[0]
            stats.collating += report[1]
            if report[2] is not None:
                self._read(delivery, index_batch, report[2])
        if error is not None and delivery.error is None:
            delivery.fail(error)
        return delivery

    def commit(self, delivery: Delivery) -> bool:
        """Count the staged delivery, unless another thread has taken it.

        Python handles signals and switches threads only at calls and loops, so this has neither.
        """
        if self.staged is not delivery:
            return False
        self.staged = self.before_batch = None
        del self.pending[delivery.number]
        self.delivered += 1
        self.turn = delivery.worker + 1
        if delivery.mark is not None:
            self.marks[delivery.worker] = delivery.mark
        stats = self.stats
        if delivery.skips:
            self.skipped += delivery.skips
            stats.skipped += delivery.skipped
        if delivery.size is not None:
            stats.batches += 1
            stats.samples += delivery.size
        return True

    def save_cursor(self) -> Saved:
        """The cursor's state, which an unfinished pull has no part in."""
        cursor = self.cursor
        if cursor.before_pull is not None:
            cursor = cursor.with_attributes(cursor.before_pull[0])
            if cursor.is_asked():
                raise StateError(
                    "the sampler was interrupted inside its own code, so its state_dict() is of "
                    "no use. In a signal handler, set a flag, and save from the training loop."
                )
        return cursor.save(list(self.pending.values()))

    def rewound(self, states: States) -> States:
        """The generators' `states`, as they were before an unfinished pull or batch."""
        before_pull = self.cursor.before_pull
        earlier = (self.before_batch or {}) | ({} if before_pull is None else before_pull[1])
        moved = [(states[name], earlier[name]) for name in earlier.keys() & states.keys()]
        # By state and not by name, as the sampler's generator may be the loader's too.
        return {
            name: earlier.get(name, next((old for new, old in moved if new == state), state))
            for name, state in states.items()
        }

    def resume(self, index_batches: list[IndexBatch]) -> None:
        """Make these the pending tickets, none of which has been handed out."""
        self.pending = {index_batch.number: index_batch for index_batch in index_batches}
        self.backlog = deque(index_batches)

    def roll_back(self) -> None:
        """After an interrupt, forget whatever has happened since the last delivery."""
        cursor = self.cursor
        index_batches = [] if isinstance(cursor, EndlessCursor) else list(self.pending.values())
        if cursor.before_pull is not None:
            saved = self.save_cursor()
            cursor.generators.write(cursor.before_pull[1])
            reopened = cursor.with_attributes(self._unopened)
            try:
                index_batches = reopened.restore(saved)
            except StateError as error:
                add_note(error, "The sampler was iterated anew, as an interrupt fell inside it.")
                raise
            cursor.close()
            self.pending = {index_batch.number: index_batch for index_batch in index_batches}
            self.cursor, self.fatal = reopened, {}
        self.resume(index_batches)
        self.received = self.marks.copy()
        if cursor.before_pull is not None and not cursor.is_builtin and not cursor.batches:
            self._warner.warn(
                "sampler interrupted",
                "An interrupt fell inside the sampler before its first batch, so it is iterated "
                "anew. If it counts its own passes, the order differs from an unbroken run's.",
            )

    def restaff(self, workers: int) -> None:
        """Go on with another number of workers, who have no state to take over."""
        self.marks, self.turn = [{}] * max(workers, 1), 0
        self.received = self.marks.copy()

    def finish(self) -> None:
        """Commit the end of the epoch. Like `commit`, this calls nothing."""
        self.marks = self.received[:]
        self.finished = True
        self.before_batch = None

    def close(self) -> None:
        """Let go of the user's iterators, whose `finally` blocks torch would now run."""
        if not self.finished:
            self.marks = self.current_marks()
        self.ask_stream = None
        self.is_closed = True
        self.cursor.close()

    def current_marks(self) -> list[WorkerState]:
        if self.ask_stream is None or self.before_batch is not None:
            return self.marks.copy()
        return [worker_state.merged(self.marks[0], self.ask_stream())]

    def index_at(self, indices: Any, place: int) -> Any:
        if type(indices) is IndexArray:
            return int(indices.array[place])
        if not self._batched:
            return indices
        try:
            return indices[place] if type(indices) in (list, range) else list(indices)[place]
        except (IndexError, TypeError):  # An iterator that has been used up, perhaps.
            return None

    def _read(self, delivery: Delivery, index_batch: IndexBatch, more: dict[str, Any]) -> None:
        indices, stats = more.get("indices", index_batch.indices), self.stats
        if "mark" in more:
            delivery.mark = more["mark"]
            self.drew |= "drew" in more["mark"]
        if "slow" in more:
            stats.note_slow([(self.index_at(indices, place), s) for place, s in more["slow"]])
        if "cache" in more:
            stats.cache_hits += more["cache"][0]
            stats.cache_misses += more["cache"][1]
        size = len(indices) if "indices" in more and self._batched else index_batch.size
        delivery.size = None if more.get("empty") else size - len(more.get("skipped", ()))
        if "skipped" in more:
            self._skip(delivery, indices, more["skipped"])
        if more.get("empty") and self.sampler_info.world > 1 and delivery.error is None:
            self._warner.warn(
                "empty batch",
                "skip_errors left out a whole batch, so this rank has one batch fewer than the "
                "others, which may wait for it. Mend the samples in stats().skipped, or train "
                "under torch.distributed.algorithms.Join.",
            )

    def _skip(self, delivery: Delivery, indices: Any, failed: list[tuple[int, Any]]) -> None:
        """Leave the failed samples out, or fail the delivery at the first that may not be."""
        delivery.skipped = []
        for place, error in failed:
            error = error.rebuild() if type(error) is RemoteError else error
            error = self.fatal[delivery.number][place] if error is None else error
            if self.skipped + delivery.skips >= self.duty.skips:
                earlier = error_context.show_many(
                    [index for index, _ in self.stats.skipped + delivery.skipped]
                )
                add_note(
                    error, f"skip_errors={self.duty.skips} is used up in this epoch, by: {earlier}."
                )
                delivery.fail(error)
                return
            reason = traceback.format_exception_only(error)[0].strip()
            delivery.skipped.append((self.index_at(indices, place), reason))
            delivery.skips += 1
