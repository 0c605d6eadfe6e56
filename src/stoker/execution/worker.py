"""The life of a worker process: set up, then answer tasks until the channel closes."""

import contextlib
import pickle
import socket
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from stoker.diagnostics.errors import add_note
from stoker.execution import board, host, lifetime, open_files, shipping
from stoker.execution.protocol import Batch, End, Failure, Job, Outcome, Shift, attempt
from stoker.execution.tokens import Claims
from stoker.forking import thread_pools
from stoker.transport.channel import Channel
from stoker.transport.definitions import mark_inherited
from stoker.transport.messages import Settlement
from stoker.transport.pickling import unsendable_field
from stoker.transport.remote_errors import RemoteError
from stoker.transport.segments import Segment
from stoker.transport.sender import Packed, Sender


@dataclass
class Start:
    worker: int
    end: socket.socket
    lifeline: Connection
    board: Connection | None
    #: If tasks can be withdrawn.
    tokens: Connection | None
    #: None if it follows on the channel.
    job: Any
    inherited: list[Segment]
    files: list[open_files.OpenFile]
    named_segments: bool


#: A task's number, its indices, its terms and a settlement. Indices other than a list of ints are
#: pickled apart, so that if they cannot be unpickled only their own task fails.
Order = tuple[int, bytes | list[int], Any, Settlement | None]


class NextEpoch(NamedTuple):
    briefing: Any


def main(start: Start) -> None:
    lifetime.leave_signals_to_the_trainer()
    mark_inherited()
    open_files.reopen(start.files)
    with contextlib.suppress(ConnectionError), contextlib.closing(_Worker(start)) as worker:
        worker.serve()


class _Worker:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._channel = Channel(start.end, blocking=True)
        self._sender = Sender(self._channel, start.inherited, named=start.named_segments)
        self._board = board.mount(start.board)
        self._claims = None if start.tokens is None else Claims(start.tokens)
        self._job: Job = start.job
        self._shift: Shift
        #: Once set, the answer to every task: for good after `set_up`, or else for the epoch.
        self._standing: End | Failure | None = None
        self._broken = False

    def serve(self) -> None:
        try:
            self._set_up()
            while True:
                self._obey(pickle.loads(self._receive()))
        except (SystemExit, KeyboardInterrupt):
            self._board[board.EXITING] = 1
            raise

    def close(self) -> None:
        self._sender.close()

    def _obey(self, message: Order | NextEpoch) -> None:
        if isinstance(message, NextEpoch):
            self._begin_epoch(message.briefing)
            return
        number, indices, terms, settlement = message
        if settlement is not None:
            self._sender.settle(settlement)
        if self._claims is None or self._claims.claim():
            self._board[board.TASK] = number
            answer = self._answer(indices, terms)
            _flush_output()
            self._sender.send(number, answer)
            self._board[board.TASK] = board.NONE

    def _receive(self) -> bytes | bytearray:
        message = self._channel.receive()
        assert message is not None  # This end blocks.
        return message

    def _set_up(self) -> None:
        pickled = self._receive() if self._job is None else None
        # What a worker prints before it is killed is often why.
        with contextlib.suppress(Exception):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        try:
            lifetime.exit_with_parent(self._start.lifeline)
            if pickled is not None:
                self._job = shipping.unpack(pickled)
            thread_pools.limit_process()
            host.keep_freed_memory()
            self._job.set_up(self._start.worker, self._sender, self._board)
        except Exception as error:
            self._standing, self._broken = Failure(error), True
        self._begin_epoch(None)

    def _begin_epoch(self, briefing: Any) -> None:
        if self._broken:
            return
        self._standing = None
        try:
            self._shift = self._job.shift(briefing)
        except Exception as error:
            self._standing = Failure(error)

    def _answer(self, indices: bytes | list[int], terms: Any) -> Packed:
        """Beside its report, a batch goes as a 1-tuple, an end as None, an error packed."""
        outcome, report = self._make(indices, terms)
        self._board[board.PLACE] = board.NONE
        if isinstance(outcome, End):
            self._standing = outcome
            return self._sender.pack((None, report))
        if isinstance(outcome, Batch):
            try:
                return self._sender.pack(((outcome.value,), report))
            except Exception as error:
                field = unsendable_field(outcome.value)
                add_note(error, f"The batch could not be pickled to leave its worker: {field}.")
                outcome = Failure(error)
        return self._sender.pack((RemoteError.capture(outcome.error, self._start.worker), report))

    def _make(self, indices: bytes | list[int], terms: Any) -> tuple[Outcome, Any]:
        if self._standing is not None:
            return self._standing, None
        try:
            indices = pickle.loads(indices) if isinstance(indices, bytes) else indices
        except Exception as error:
            return Failure(error), None
        return attempt(self._shift, indices, terms), self._shift.report()


def read_answer(answer: tuple[Any] | RemoteError | None) -> Outcome:
    if answer is None:
        return End()
    return Failure(answer.rebuild()) if isinstance(answer, RemoteError) else Batch(answer[0])


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (this runs for every batch)
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
