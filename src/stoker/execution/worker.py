"""The life of a worker process: set up, then answer tasks until the channel closes."""

import contextlib
import pickle
import socket
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.execution import host, shipping
from stoker.execution.protocol import Batch, End, Failure, Fetch, Job, Outcome, attempt
from stoker.execution.remote_errors import RemoteError
from stoker.forking import thread_pools
from stoker.transport.channel import Channel
from stoker.transport.definitions import mark_inherited
from stoker.transport.messages import Settlement
from stoker.transport.segments import Segment
from stoker.transport.sender import Packed, Sender


@dataclass
class Start:
    worker: int
    end: socket.socket
    #: None if it follows on the channel.
    job: Any
    inherited: list[Segment]
    named_segments: bool


#: A task's number, its indices and a settlement. Indices other than a list of ints are pickled
#: apart, so that if they cannot be unpickled only their own task fails.
Order = tuple[int, bytes | list[int], Settlement | None]


class NextEpoch(NamedTuple):
    shared_seed: int | None


def main(start: Start) -> None:
    host.reset_signals()
    mark_inherited()
    with contextlib.suppress(ConnectionError), contextlib.closing(_Worker(start)) as worker:
        worker.serve()


class _Worker:
    def __init__(self, start: Start) -> None:
        self._number = start.worker
        self._channel = Channel(start.end, blocking=True)
        self._sender = Sender(self._channel, start.inherited, named=start.named_segments)
        self._job: Job = start.job
        self._fetch: Fetch
        #: Once set, the answer to every task: for good after `set_up`, or else for the epoch.
        self._standing: End | Failure | None = None
        self._broken = False

    def serve(self) -> None:
        self._set_up()
        while True:
            message: Order | NextEpoch = pickle.loads(self._receive())
            if isinstance(message, NextEpoch):
                self._begin_epoch(message)
                continue
            number, indices, settlement = message
            if settlement is not None:
                self._sender.settle(settlement)
            self._sender.send(number, self._answer(indices))

    def close(self) -> None:
        self._sender.close()

    def _receive(self) -> bytes | bytearray:
        message = self._channel.receive()
        assert message is not None  # This end blocks.
        return message

    def _set_up(self) -> None:
        pickled = self._receive() if self._job is None else None
        try:
            host.exit_with_parent()
            if pickled is not None:
                self._job = shipping.unpack(pickled)
            thread_pools.limit_process()
            host.keep_freed_memory()
            self._job.set_up(self._number, self._sender)
        except Exception as error:
            self._standing, self._broken = Failure(error), True
        self._begin_epoch(None)

    def _begin_epoch(self, message: NextEpoch | None) -> None:
        if self._broken:
            return
        self._standing = None
        try:
            if message is not None:
                self._job.reseed(message.shared_seed)
            self._fetch = self._job.fetcher(self._sender)
        except Exception as error:
            self._standing = Failure(error)

    def _answer(self, indices: bytes | list[int]) -> Packed:
        """A batch goes as a 1-tuple, a stream's end as None, an error as a `RemoteError`."""
        outcome: Outcome = self._standing or attempt(self._unpickle_and_fetch, indices)
        if isinstance(outcome, End):
            self._standing = outcome
            return self._sender.pack(None)
        if isinstance(outcome, Batch):
            try:
                return self._sender.pack((outcome.value,))
            except Exception as error:
                error.add_note("The batch could not be pickled to leave its worker process.")
                outcome = Failure(error)
        return self._sender.pack(RemoteError.capture(outcome.error, self._number))

    def _unpickle_and_fetch(self, indices: bytes | list[int]) -> Any:
        return self._fetch(pickle.loads(indices) if isinstance(indices, bytes) else indices)


def read_answer(answer: tuple[Any] | RemoteError | None) -> Outcome:
    if answer is None:
        return End()
    return Failure(answer.rebuild()) if isinstance(answer, RemoteError) else Batch(answer[0])
