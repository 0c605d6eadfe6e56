"""The training process's hold on one worker process."""

import contextlib
import multiprocessing.connection
import os
import pickle
import socket
from multiprocessing.process import BaseProcess
from typing import Any

from stoker.diagnostics.errors import death_error
from stoker.execution import host, worker
from stoker.execution.protocol import Death, Failure, Job, Outcome, Result, Task
from stoker.execution.shipping import Shipment
from stoker.transport.channel import Channel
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
        self._inherited = inherited
        self._process: BaseProcess | None = None

    def start(self, context: Any, job: Job, *, forked: bool, named_segments: bool) -> None:
        shipment = Shipment(job)
        inherited, self._inherited = self._inherited, []
        start = worker.Start(
            self.number, self._theirs, job if forked else shipment, inherited, named_segments
        )
        process = context.Process(
            target=worker.main, args=(start,), name=f"stoker-worker-{self.number}", daemon=True
        )
        with self._theirs:
            process.start()
        self._process = process
        self.channel.peer_exit = host.exit_descriptor(process.pid)
        if not forked:
            self._send(shipment.pickled)

    def submit(self, task: Task) -> None:
        indices = task.indices
        if type(indices) is not list or set(map(type, indices)) != {int}:
            indices = dumps(indices)
        order: worker.Order = task.number, indices, self.receiver.settle()
        self._send(pickle.dumps(order))

    def next_epoch(self, shared_seed: int | None) -> None:
        self._send(pickle.dumps(worker.NextEpoch(shared_seed)))

    def flush(self) -> None:
        try:
            self.channel.flush()
        except ConnectionError:
            self.channel.backlog.clear()

    def read(self, news: list[Result | Death], *, exited: bool) -> bool:
        """Add what has arrived to `news`. False once the worker is gone."""
        try:
            while (parcel := self.receiver.receive()) is not None:
                outcome: Outcome
                try:
                    outcome = worker.read_answer(self.receiver.open(parcel))
                except Exception as error:
                    error.add_note(f"The batch of worker {self.number} could not be unpickled.")
                    outcome = Failure(error)
                news.append(Result(parcel.label, outcome))
        except ConnectionError:
            exited = True
        if exited:
            assert self._process is not None
            self.reap(1)
            pid, code = self._process.pid or 0, self._process.exitcode
            news.append(Death(self.number, death_error(self.number, pid, code)))
        return not exited

    def reap(self, grace: float) -> None:
        """Wait for the process to end, and kill it after `grace` seconds."""
        if (process := self._process) is None or process.exitcode is not None:
            return
        sign = self.channel.peer_exit
        try:
            multiprocessing.connection.wait([sign or process.sentinel], grace)
        finally:
            process.kill()
            process.join()

    def close(self) -> None:
        """Free the descriptors. In the process that started the worker, `reap` first."""
        self.channel.socket.close()
        if self.channel.peer_exit is not None:
            os.close(self.channel.peer_exit)
            self.channel.peer_exit = None

    def forget_process(self) -> None:
        if self._process is not None:
            # Another thread's multiprocessing call may have collected the exit status first.
            with contextlib.suppress(ValueError):
                self._process.close()
            self._process = None

    def _send(self, message: bytes) -> None:
        try:
            self.channel.send(message)
        except ConnectionError:
            # `read` reports the death, after the batches that came before it.
            self.channel.backlog.clear()
