"""How far one epoch has got. It moves on when a batch is delivered, not when it is made."""

import traceback
from collections import deque
from typing import Any

from stoker.diagnostics.errors import Warner, add_note
from stoker.diagnostics.stats import Tally
from stoker.fetching import blame, marks
from stoker.fetching.marks import Mark, Marker
from stoker.fetching.reader import Terms
from stoker.fetching.shift import Duty, Report
from stoker.sampling.cursor import Cursor, IndexArray, Ticket
from stoker.sampling.layout import Layout
from stoker.sampling.pulled import detached
from stoker.transport.remote_errors import RemoteError


class Progress:
    def __init__(
        self,
        epoch: int,
        cursor: Cursor,
        layout: Layout,
        duty: Duty,
        warner: Warner,
        *,
        batched: bool,
    ) -> None:
        self.epoch, self.cursor, self.layout, self.duty = epoch, cursor, layout, duty
        self._warner, self._batched = warner, batched
        self.tally = Tally()
        self.base_seed = 0
        self.shared_seed: int | None = None
        #: Whether torch would now call `iter()` on the sampler again, if it had workers.
        self.reopens = False
        #: Pulled and not delivered, oldest first. Those in `backlog` have yet to be handed out.
        self.pending: dict[int, Ticket] = {}
        self.backlog: deque[Ticket] = deque()
        #: Each worker's mark after its last delivered batch, and after its last received one.
        self.marks: list[Mark] = []
        self.received: list[Mark] = []
        #: Without workers, a mark is taken only when it is wanted.
        self.marker: Marker | None = None
        #: The worker after the one whose batch came last.
        self.turn = 0
        self.delivered = self.skipped = 0
        #: By task and place, the samples that have killed workers, with the errors that say so.
        self.fatal: dict[int, dict[int, Exception]] = {}
        #: Whether the dataset has been seen to draw.
        self.drew = False
        self.finished = False

    def pull(self) -> Ticket:
        ticket = self.backlog.popleft() if self.backlog else self.cursor.pull()
        self.pending[ticket[0]] = ticket
        return ticket

    def pull_ahead(self) -> None:
        """Add the sampler's next ticket to the backlog."""
        ticket = self.cursor.pull()
        ticket = ticket if self.cursor.is_stock else detached(ticket)
        self.pending[ticket[0]] = ticket
        self.backlog.append(ticket)

    def terms(self, ticket: Ticket) -> Terms | None:
        if (keys := self.duty.keys) is None and not self.fatal:
            return None
        first, step = self.layout.stride
        seeds = keys and (keys[0], self.cursor.start + first + ticket.offset * step, step)
        return seeds, tuple(self.fatal.get(ticket.number, ()))

    def receive(self, worker: int, more: dict[str, Any]) -> None:
        if "mark" in more:
            more["mark"] = self.received[worker] = marks.merged(self.received[worker], more["mark"])

    def deliver(self, number: int, worker: int, report: Report | None, *, failed: bool) -> bool:
        """Whether there is a batch. Raises the error of a sample that may not be skipped."""
        ticket, tally = self.pending.pop(number), self.tally
        self.delivered += 1
        self.turn = worker + 1
        size: int | None = ticket[2]
        if report is not None:
            tally.fetching += report[0]
            tally.collating += report[1]
            if report[2] is not None:
                size = self._read(ticket, worker, report[2])
        if size is None or failed:
            return False
        tally.batches += 1
        tally.samples += size
        return True

    def restaff(self, workers: int) -> None:
        """Go on with another number of workers, who have no state to take over."""
        self.marks, self.marker, self.turn = [{}] * max(workers, 1), None, 0
        self.received = self.marks.copy()

    def finish(self) -> None:
        self.finished, self.marks = True, self.received.copy()

    def close(self) -> None:
        """Let go of the user's iterators, whose `finally` blocks torch would now run."""
        if self.marker is not None and self.marker.is_needed:
            self.marks = self.current_marks()
        self.marker = None
        self.cursor.close()

    def current_marks(self) -> list[Mark]:
        return self.marks.copy() if self.marker is None else [self.marker.take()]

    def index_at(self, indices: Any, place: int) -> Any:
        if type(indices) is IndexArray:
            return int(indices.array[place])
        if not self._batched:
            return indices
        try:
            return indices[place] if type(indices) in (list, range) else list(indices)[place]
        except (IndexError, TypeError):  # An iterator that has been used up, perhaps.
            return None

    def _read(self, ticket: Ticket, worker: int, more: dict[str, Any]) -> int | None:
        """Returns how many samples the batch has, or None if there is no batch."""
        indices, tally = more.get("indices", ticket.indices), self.tally
        if "mark" in more:
            self.marks[worker] = more["mark"]
            self.drew |= "drew" in more["mark"]
        if "slow" in more:
            tally.note_slow([(self.index_at(indices, place), s) for place, s in more["slow"]])
        if "cache" in more:
            tally.cache_hits += more["cache"][0]
            tally.cache_misses += more["cache"][1]
        for place, error in more.get("skipped", ()):
            error = error.rebuild() if type(error) is RemoteError else error
            error = self.fatal[ticket.number][place] if error is None else error
            self._skip(self.index_at(indices, place), error)
        self.fatal.pop(ticket.number, None)
        if not more.get("empty"):
            size = len(indices) if "indices" in more and self._batched else ticket.size
            return size - len(more.get("skipped", ()))
        if self.layout.world > 1:
            self._warner.warn(
                "empty batch",
                "skip_errors left out a whole batch, so this rank has one batch fewer than the "
                "others, which may wait for it. Mend the samples in stats().skipped, or train "
                "under torch.distributed.algorithms.Join.",
            )
        return None

    def _skip(self, index: Any, error: BaseException) -> None:
        if self.skipped >= self.duty.skips:
            earlier = blame.some([index for index, _ in self.tally.skipped])
            add_note(
                error, f"skip_errors={self.duty.skips} is used up in this epoch, by: {earlier}."
            )
            raise error
        self.skipped += 1
        self.tally.skipped.append((index, traceback.format_exception_only(error)[0].strip()))
