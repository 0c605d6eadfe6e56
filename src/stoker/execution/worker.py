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
from stoker._types import Indices
from stoker.diagnostics.errors import add_note
from stoker.execution import lifetime, open_files, os_limits, spawn_pickling, status_buffer
from stoker.execution.protocol import (
    Failure,
    OpaqueEpochConfig,
    OpaqueOptions,
    OpaqueReport,
    Outcome,
    ProducerProtocol,
    Result,
    StreamEnd,
    Success,
    WorkerSpecProtocol,
    run_task,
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
    """What a worker process is started with."""

    worker: int
    #: The worker's end of its channel.
    end: socket.socket
    #: A pipe that closes when the main process ends.
    lifeline: Connection
    status: Connection | None
    #: The token pipe, if tasks can be withdrawn.
    tokens: Connection | None
    #: The spec, or a `PickledSpec`. That arrives as None, and the spec follows on the channel.
    spec: Any
    inherited: list[Segment]
    files: list[open_files.OpenFile]
    named_segments: bool


def main(start: WorkerStartArgs) -> None:
    """Runs a worker process, until the main process closes its channel."""
    lifetime.ignore_stopping_signals()
    mark_inherited()
    open_files.reopen(start.files)
    if start.spec is None:
        atexit.register(gc.unfreeze)  # Or modules' globals, such as open files, are not finalised.
    with contextlib.closing(_Worker(start)) as worker, contextlib.suppress(ConnectionError):
        worker.serve()


class _Worker:
    """A worker process's loop over its messages."""

    def __init__(self, start: WorkerStartArgs) -> None:
        self._start = start
        self._channel = Channel(start.end, blocking=True)
        self._sender = Sender(self._channel, start.inherited, named=start.named_segments)
        self._status = status_buffer.attach(start.status)
        self._claimer = None if start.tokens is None else TokenClaimer(start.tokens)
        self._spec: WorkerSpecProtocol = start.spec
        self._producer: ProducerProtocol
        #: Once set, the answer to every task: for good after `set_up`, or else for the epoch.
        self._fixed_outcome: StreamEnd | Failure | None = None
        self._set_up_failed = False
        self._queue = TaskQueue(self._channel)

    def serve(self) -> None:
        try:
            self._set_up()
            while True:
                self._handle(self._queue.take())
        except (SystemExit, KeyboardInterrupt):
            self._status[status_buffer.EXITING] = 1
            raise

    def close(self) -> None:
        """Drops the user's objects, which finalises them now, as at the end of torch's worker."""
        self._sender.close()
        _torch.replace_worker_info(None)
        self._fixed_outcome = None
        vars(self).pop("_producer", None)
        del self._spec

    def _handle(self, message: TaskMessage | NextEpoch) -> None:
        if isinstance(message, NextEpoch):
            self._begin_epoch(message.epoch_config)
            return
        number, indices, options, returns = message
        if returns is not None:
            self._sender.apply_returns(returns)
        if self._claimer is None or self._claimer.claim():
            self._status[status_buffer.TASK] = number
            answer = self._answer(indices, options)
            _flush_output()
            self._sender.send(number, answer)
            self._status[status_buffer.TASK] = status_buffer.NONE

    def _set_up(self) -> None:
        pickled = None
        if self._spec is None:
            self._channel.send(b"")  # The main script has been imported.
            pickled = self._channel.receive()
        # What a worker prints before it is killed is often why.
        with contextlib.suppress(Exception):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        try:
            lifetime.exit_with_parent(self._start.lifeline)
            if pickled is not None:
                self._spec = spawn_pickling.unpack(pickled)
            thread_pools.limit_process()
            os_limits.keep_freed_memory()
            self._spec.set_up(self._start.worker, self._sender, self._status)
            if self._spec.reads_ahead:
                self._queue = PrefetchingTaskQueue(self._channel)
        except Exception as error:
            self._fixed_outcome = Failure(error)
            self._set_up_failed = True
        self._begin_epoch(None)

    def _begin_epoch(self, epoch_config: OpaqueEpochConfig) -> None:
        if self._set_up_failed:
            return
        self._fixed_outcome = None
        try:
            self._producer = self._spec.begin_epoch(epoch_config)
        except Exception as error:
            self._fixed_outcome = Failure(error)

    def _answer(self, indices: Indices, options: OpaqueOptions) -> OutgoingPayload:
        """Runs a task, and packs its report with `[batch]`, None at the end, or an error."""
        outcome, report = self._make(indices, options)
        self._status[status_buffer.POSITION] = status_buffer.NONE
        if isinstance(outcome, StreamEnd):
            self._fixed_outcome = outcome
            return self._sender.pack((None, report))
        if isinstance(outcome, Success):
            try:
                return self._sender.pack(([outcome.batch], report))
            except Exception as error:
                field = unsendable_field(outcome.batch)
                add_note(error, f"The batch could not be pickled to leave its worker: {field}.")
                outcome = Failure(error)
        return self._sender.pack((RemoteError.capture(outcome.error, self._start.worker), report))

    def _make(self, indices: Indices, options: OpaqueOptions) -> tuple[Outcome, OpaqueReport]:
        if self._fixed_outcome is not None:
            return self._fixed_outcome, None
        if type(indices) is Failure:
            return indices, None
        try:
            if type(self._queue) is PrefetchingTaskQueue:
                with self._queue.announcing_to(self._producer):
                    outcome = run_task(self._producer, indices, options)
            else:
                outcome = run_task(self._producer, indices, options)
        except SystemExit:
            raise
        except BaseException as error:
            outcome = Failure(error)
        return outcome, self._producer.report()


def read_result(number: int, worker: int, unpickle: Callable[[T], Any], message: T) -> Result:
    """Unpickles, in the main process, the answer that a worker has sent for a task."""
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
