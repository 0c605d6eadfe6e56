"""The training process's hold on one worker process."""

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

from stoker.execution import host, lifetime, open_files, worker
from stoker.execution.board import Board
from stoker.execution.inbox import NextEpoch, Order, for_order
from stoker.execution.protocol import Death, Job, Result, Sighting, Task
from stoker.execution.shipping import Shipment
from stoker.execution.tokens import Tokens
from stoker.transport.channel import Channel
from stoker.transport.messages import Parcel
from stoker.transport.pickling import dumps
from stoker.transport.receiver import Headroom, Receiver
from stoker.transport.segments import Segment


class Link:
    def __init__(
        self, number: int, inherited: list[Segment], headroom: Headroom, prefetch: int
    ) -> None:
        self.number = number
        ours, self._theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        self.receiver = Receiver(self.channel, inherited, headroom, prefetch)
        self.tokens: Tokens | None = None
        self.pid = 0
        self._inherited = inherited
        #: Whether a worker that is not forked has yet to say that it has imported the main script.
        self._is_importing = False
        self.process: BaseProcess | None = None
        #: What `close` closes.
        self._held: list[Any] = [ours]

    def start(self, context: Any, job: Job, *, named_segments: bool, withdrawable: bool) -> None:
        method = context.get_start_method()
        # joblib's processes do not import the main script.
        shipment = Shipment(job, imports_main=method != "loky")
        inherited, self._inherited = self._inherited, []
        # A forked worker closes all that we hold, so it is given handles of its own.
        with contextlib.ExitStack() as theirs:

            def given(handle: Any) -> Any:
                return handle and theirs.enter_context(handle)

            end = given(self._theirs)
            lifeline, ours = multiprocessing.Pipe(duplex=False)
            self._held.append(ours)
            given(lifeline)
            self._board = Board()
            self._held.append(self._board)
            if withdrawable:
                self.tokens = Tokens()
                self._held.append(self.tokens)
            start = worker.Start(
                worker=self.number,
                end=end,
                lifeline=lifeline,
                board=given(self._board.handle()),
                tokens=given(self.tokens and self.tokens.handle()),
                job=job if method == "fork" else shipment,
                inherited=inherited,
                files=open_files.survey() if method == "fork" else [],
                named_segments=named_segments,
            )
            name = f"stoker-worker-{self.number}"
            self.process = context.Process(
                target=worker.main, args=(start,), name=name, daemon=True
            )
            lifetime.start(self.process, method)
        self.pid = self.process.pid or 0
        self.channel.peer_exit = host.exit_descriptor(self.pid)
        self.channel.has_peer_exited = functools.partial(_has_exited, weakref.ref(self.process))
        if method != "fork":
            self._is_importing = True
            self._send(shipment.pickled)

    def submit(self, task: Task) -> None:
        self.order(task.number, for_order(task.indices, dumps), task.terms)

    def order(self, number: int, indices: list[int] | bytes, terms: Any) -> None:
        order: Order = number, indices, terms, self.receiver.settle()
        if self.tokens is not None:
            self.tokens.issue(number)
        self.receiver.expected += 1
        self._send(pickle.dumps(order))

    def withdraw(self) -> int | None:
        """Take back the oldest task that the worker has not begun, and return its number."""
        if self.tokens is None or (number := self.tokens.withdraw()) is None:
            return None
        self.receiver.expected -= 1
        return number

    def next_epoch(self, briefing: Any) -> None:
        self._send(pickle.dumps(NextEpoch(briefing)))

    def flush(self) -> None:
        try:
            self.channel.flush()
        except ConnectionError:
            # `read` reports the death, after the batches that came before it.
            self.channel.backlog.clear()

    def read(self, news: list[Result | Death], *, exited: bool) -> bool:
        """Add what has arrived to `news`. False once the worker is gone."""
        try:
            if self._is_importing:
                self._is_importing = self.channel.receive() is None
            while not self._is_importing and (parcel := self.receiver.receive()) is not None:
                news.append(self._result(parcel))
        except ConnectionError:
            exited = True
        self.receiver.enforce_limit()
        if exited:
            assert self.process is not None
            self.reap(1)
            last_seen = self._board.read(self.number, self.pid)
            death = Death(last_seen, self.process.exitcode, self._board.is_exiting())
            death.import_failed = self._is_importing and (death.exit_code or 0) >= 0
            news.append(death)
        return not exited

    def look(self) -> Sighting:
        if self.process is not None and self.process.exitcode is None:
            self._board.ask_for_stack(self.pid)
        return self._board.read(self.number, self.pid)

    def await_exit(self, timeout: float) -> None:
        """Wait for the process to end. This changes nothing, so it is safe to interrupt."""
        if (process := self.process) is not None and process.pid:
            multiprocessing.connection.wait([self.channel.peer_exit or process.sentinel], timeout)

    def reap(self, grace: float) -> None:
        """Wait for the process to end, and kill it after `grace` seconds."""
        if (process := self.process) is None or not process.pid or process.exitcode is not None:
            return
        try:
            self.await_exit(grace)
        finally:
            process.kill()
            process.join()

    def close(self) -> None:
        """Free the descriptors. In the process that started the worker, `reap` first."""
        for handle in self._held:
            handle.close()
        if (descriptor := self.channel.peer_exit) is not None:
            self.channel.peer_exit = None
            os.close(descriptor)

    def disinherit(self) -> None:
        """Stop multiprocessing from ending the worker at the exit of this process, or a fork."""
        vars(multiprocessing.process)["_children"].discard(self.process)

    def forget_process(self) -> None:
        """After `reap`. It is not closed, as whoever took it from `_workers` may still use it."""
        self.disinherit()
        self.process = None

    def _result(self, parcel: Parcel) -> Result:
        return worker.read_result(parcel.label, self.number, self.receiver.open, parcel)

    def _send(self, message: bytes) -> None:
        self.channel.queue(message)
        self.flush()


def _has_exited(reference: weakref.ref[Any]) -> bool:
    return (process := reference()) is None or process.exitcode is not None
