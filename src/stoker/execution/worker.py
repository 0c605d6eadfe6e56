"""The life of a worker process: set up, then answer tasks until the channel closes."""

import atexit
import contextlib
import gc
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from stoker import _torch
from stoker.diagnostics.errors import add_note
from stoker.execution import lifetime, open_files, os_limits, spawn_pickling, status_buffer
from stoker.execution.protocol import (
    Failure,
    Outcome,
    ProducerProtocol,
    Result,
    StreamEnd,
    Success,
    WorkerSpecProtocol,
    attempt,
)
from stoker.execution.task_queue import NextEpoch, PrefetchingTaskQueue, TaskMessage, TaskQueue
from stoker.execution.tokens import TokenClaimer
from stoker.forking import thread_pools
from stoker.transport.channel import Channel
from stoker.transport.local_classes import mark_inherited
from stoker.transport.pickling import unsendable_field
from stoker.transport.remote_errors import RemoteError
from stoker.transport.segments import Segment
from stoker.transport.sender import OutgoingPayload, Sender

T = TypeVar("T")


@dataclass
class WorkerStartArgs:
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


def main(start: WorkerStartArgs) -> None:
    lifetime.leave_signals_to_the_trainer()
    mark_inherited()
    open_files.reopen(start.files)
    if start.job is None:
        atexit.register(gc.unfreeze)  # Or modules' globals, such as open files, are not finalised.
    with contextlib.closing(_Worker(start)) as worker, contextlib.suppress(ConnectionError):
        worker.serve()


class _Worker:
    def __init__(self, start: WorkerStartArgs) -> None:
        self._start = start
        self._channel = Channel(start.end, blocking=True)
        self._sender = Sender(self._channel, start.inherited, named=start.named_segments)
        self._board = status_buffer.attach(start.board)
        self._claims = None if start.tokens is None else TokenClaimer(start.tokens)
        self._job: WorkerSpecProtocol = start.job
        self._shift: ProducerProtocol
        #: Once set, the answer to every task: for good after `set_up`, or else for the epoch.
        self._standing: StreamEnd | Failure | None = None
        self._broken = False
        self._inbox = TaskQueue(self._channel)

    def serve(self) -> None:
        try:
            self._set_up()
            while True:
                self._obey(self._inbox.take())
        except (SystemExit, KeyboardInterrupt):
            self._board[status_buffer.EXITING] = 1
            raise

    def close(self) -> None:
        """Drop the user's objects, which finalises them now, as at the end of torch's worker."""
        self._sender.close()
        _torch.replace_worker_info(None)
        self._standing = None
        vars(self).pop("_shift", None)
        del self._job

    def _obey(self, message: TaskMessage | NextEpoch) -> None:
        if isinstance(message, NextEpoch):
            self._begin_epoch(message.briefing)
            return
        number, indices, terms, settlement = message
        if settlement is not None:
            self._sender.settle(settlement)
        if self._claims is None or self._claims.claim():
            self._board[status_buffer.TASK] = number
            answer = self._answer(indices, terms)
            _flush_output()
            self._sender.send(number, answer)
            self._board[status_buffer.TASK] = status_buffer.NONE

    def _set_up(self) -> None:
        pickled = None
        if self._job is None:
            self._channel.send(b"")  # The main script has been imported.
            pickled = self._channel.receive()
        # What a worker prints before it is killed is often why.
        with contextlib.suppress(Exception):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        try:
            lifetime.exit_with_parent(self._start.lifeline)
            if pickled is not None:
                self._job = spawn_pickling.unpack(pickled)
            thread_pools.limit_process()
            os_limits.keep_freed_memory()
            self._job.set_up(self._start.worker, self._sender, self._board)
            if self._job.looks_ahead:
                self._inbox = PrefetchingTaskQueue(self._channel)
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

    def _answer(self, indices: Any, terms: Any) -> OutgoingPayload:
        """Beside its report, a batch goes as a 1-tuple, an end as None, an error packed."""
        outcome, report = self._make(indices, terms)
        self._board[status_buffer.POSITION] = status_buffer.NONE
        if isinstance(outcome, StreamEnd):
            self._standing = outcome
            return self._sender.pack((None, report))
        if isinstance(outcome, Success):
            try:
                return self._sender.pack(((outcome.value,), report))
            except Exception as error:
                field = unsendable_field(outcome.value)
                add_note(error, f"The batch could not be pickled to leave its worker: {field}.")
                outcome = Failure(error)
        return self._sender.pack((RemoteError.capture(outcome.error, self._start.worker), report))

    def _make(self, indices: Any, terms: Any) -> tuple[Outcome, Any]:
        if self._standing is not None:
            return self._standing, None
        if type(indices) is Failure:
            return indices, None
        try:
            if type(self._inbox) is PrefetchingTaskQueue:
                with self._inbox.showing(self._shift):
                    outcome = attempt(self._shift, indices, terms)
            else:
                outcome = attempt(self._shift, indices, terms)
        except SystemExit:
            raise
        except BaseException as error:
            outcome = Failure(error)
        return outcome, self._shift.report()


def read_result(number: int, worker: int, unpickle: Callable[[T], Any], message: T) -> Result:
    """In the trainer: what `_answer` made."""
    try:
        answer, report = unpickle(message)
    except Exception as error:
        add_note(error, f"The batch of worker {worker} could not be unpickled.")
        # The traceback's frames lead to the callers', which will hold the result: a cycle.
        add_note(error, "".join(traceback.format_tb(error.__traceback__)).rstrip())
        return Result(number, worker, Failure(error.with_traceback(None)))
    if isinstance(answer, RemoteError):
        return Result(number, worker, Failure(answer.rebuild()), report)
    return Result(number, worker, StreamEnd() if answer is None else Success(answer[0]), report)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (this runs for every batch)
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
