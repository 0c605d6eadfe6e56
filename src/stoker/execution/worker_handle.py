"""`WorkerHandle`, the main process's side of one worker process."""

import contextlib
import functools
import multiprocessing.connection
import multiprocessing.process
import os
import pickle
import socket
import weakref
from multiprocessing.process import BaseProcess
from typing import Any

from stoker.execution import lifetime, open_files, os_limits, worker
from stoker.execution.protocol import (
    OpaqueEpochConfig,
    OpaqueOptions,
    Result,
    Task,
    WorkerExit,
    WorkerSpecProtocol,
    WorkerStatus,
)
from stoker.execution.spawn_pickling import PickledSpec
from stoker.execution.status_buffer import StatusBuffer
from stoker.execution.task_queue import NextEpoch, encode_indices
from stoker.execution.tokens import TokenIssuer
from stoker.transport.channel import Channel
from stoker.transport.messages import Payload
from stoker.transport.pickling import dumps
from stoker.transport.receiver import Receiver, SpareDescriptors
from stoker.transport.segments import Segment


class WorkerHandle:
    """Starts one worker process, sends it tasks, reads its results and ends it."""

    def __init__(
        self,
        number: int,
        inherited: list[Segment],
        spare_descriptors: SpareDescriptors,
        prefetch: int,
    ) -> None:
        self.number = number
        ours, self._theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        self.receiver = Receiver(self.channel, inherited, spare_descriptors, prefetch)
        self.tokens: TokenIssuer | None = None
        self.pid = 0
        self._inherited = inherited
        #: Whether a worker that is not forked has yet to say that it has imported the main script.
        self._is_importing = False
        self.process: BaseProcess | None = None
        #: The sockets, pipes and files that `close` closes.
        self._held: list[Any] = [ours]

    def start(
        self, context: Any, spec: WorkerSpecProtocol, *, named_segments: bool, withdrawable: bool
    ) -> None:
        """Starts the process. With `withdrawable`, tasks can be taken back from it."""
        method = context.get_start_method()
        # joblib's processes do not import the main script.
        pickled_spec = PickledSpec(spec, imports_main=method != "loky")
        inherited = self._inherited
        self._inherited = []
        # A forked worker closes all that we hold, so it is given handles of its own.
        with contextlib.ExitStack() as theirs:

            def passed_on(handle: Any) -> Any:
                return handle and theirs.enter_context(handle)

            end = passed_on(self._theirs)
            lifeline, ours = multiprocessing.Pipe(duplex=False)
            self._held.append(ours)
            passed_on(lifeline)
            self._status_buffer = StatusBuffer()
            self._held.append(self._status_buffer)
            if withdrawable:
                self.tokens = TokenIssuer()
                self._held.append(self.tokens)
            start = worker.WorkerStartArgs(
                worker=self.number,
                end=end,
                lifeline=lifeline,
                status=passed_on(self._status_buffer.handle()),
                tokens=passed_on(self.tokens and self.tokens.handle()),
                spec=spec if method == "fork" else pickled_spec,
                inherited=inherited,
                files=open_files.list_open_files() if method == "fork" else [],
                named_segments=named_segments,
            )
            name = f"stoker-worker-{self.number}"
            self.process = context.Process(
                target=worker.main, args=(start,), name=name, daemon=True
            )
            lifetime.start(self.process, method)
        self.pid = self.process.pid or 0
        self.channel.peer_exit = os_limits.exit_descriptor(self.pid)
        self.channel.has_peer_exited = functools.partial(_has_exited, weakref.ref(self.process))
        if method != "fork":
            self._is_importing = True
            self._send(pickled_spec.pickled)

    def submit(self, task: Task) -> None:
        """Sends a task, without blocking."""
        self.send_task(task.number, encode_indices(task.indices, dumps), task.options)

    def send_task(self, number: int, indices: list[int] | bytes, options: OpaqueOptions) -> None:
        """Sends a task whose indices have been through `encode_indices`."""
        message = number, indices, options, self.receiver.take_returns()  # A `TaskMessage`.
        if self.tokens is not None:
            self.tokens.issue(number)
        self.receiver.expected += 1
        self._send(pickle.dumps(message))

    def withdraw(self) -> int | None:
        """Takes back the oldest task that the worker has not begun, and returns its number."""
        if self.tokens is None or (number := self.tokens.withdraw()) is None:
            return None
        self.receiver.expected -= 1
        return number

    def next_epoch(self, epoch_config: OpaqueEpochConfig) -> None:
        self._send(pickle.dumps(NextEpoch(epoch_config)))

    def flush(self) -> None:
        """Writes as much of the unsent messages as the socket takes."""
        try:
            self.channel.flush()
        except ConnectionError:
            # `read` reports the death, after the batches that came before it.
            self.channel.backlog.clear()

    def read(self, events: list[Result | WorkerExit], *, exited: bool) -> bool:
        """Adds what has arrived to `events`, and returns whether the worker is still there."""
        try:
            if self._is_importing:
                self._is_importing = self.channel.receive() is None
            while not self._is_importing and (payload := self.receiver.receive()) is not None:
                events.append(self._result(payload))
        except ConnectionError:
            exited = True
        self.receiver.enforce_limit()
        if exited:
            assert self.process is not None
            self.reap(1)
            status = self._status_buffer.read(self.number, self.pid)
            worker_exit = WorkerExit(
                status, self.process.exitcode, self._status_buffer.is_exiting()
            )
            worker_exit.import_failed = self._is_importing and (worker_exit.exit_code or 0) >= 0
            events.append(worker_exit)
        return not exited

    def status(self) -> WorkerStatus:
        """Returns what the worker is doing, with its stack."""
        if self.process is not None and self.process.exitcode is None:
            self._status_buffer.request_stack(self.pid)
        return self._status_buffer.read(self.number, self.pid)

    def await_exit(self, timeout: float) -> None:
        """Waits for the process to end. This changes nothing, so it is safe to interrupt."""
        if (process := self.process) is not None and process.pid:
            multiprocessing.connection.wait([self.channel.peer_exit or process.sentinel], timeout)

    def reap(self, grace: float) -> None:
        """Waits for the process to end, and kills it after `grace` seconds."""
        if (process := self.process) is None or not process.pid or process.exitcode is not None:
            return
        try:
            self.await_exit(grace)
        finally:
            process.kill()
            process.join()

    def close(self) -> None:
        """Frees the descriptors. In the process that started the worker, `reap` first."""
        for handle in self._held:
            handle.close()
        if (descriptor := self.channel.peer_exit) is not None:
            self.channel.peer_exit = None
            os.close(descriptor)

    def untrack(self) -> None:
        """Stops multiprocessing from ending the worker when this process, or a fork, exits."""
        vars(multiprocessing.process)["_children"].discard(self.process)

    def forget_process(self) -> None:
        """Drops the reaped process. It is not closed, as a user of `_workers` may still hold it."""
        self.untrack()
        self.process = None

    def _result(self, payload: Payload) -> Result:
        return worker.read_result(payload.task, self.number, self.receiver.open, payload)

    def _send(self, message: bytes) -> None:
        self.channel.queue(message)
        self.flush()


def _has_exited(reference: weakref.ref[Any]) -> bool:
    return (process := reference()) is None or process.exitcode is not None
