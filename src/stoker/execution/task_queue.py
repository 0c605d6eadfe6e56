"""The messages that a worker process receives, and the queues that read them."""

import contextlib
import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stoker._types import Indices
from stoker.execution.protocol import Failure, OpaqueEpochConfig, OpaqueOptions, ProducerProtocol
from stoker.transport.channel import Channel
from stoker.transport.messages import SegmentReturns


class TaskMessage(NamedTuple):
    """A task as a worker receives it. It travels as a plain tuple, which pickles faster."""

    number: int
    indices: Indices
    options: OpaqueOptions
    returns: SegmentReturns | None


def encode_indices(indices: Indices, dumps: Callable[[Indices], bytes]) -> list[int] | bytes:
    """Pickles indices other than ints apart, so that if unpickling fails only their task does."""
    return indices if type(indices) is list and set(map(type, indices)) == {int} else dumps(indices)


class NextEpoch(NamedTuple):
    """Tells a persistent worker to begin another epoch."""

    epoch_config: OpaqueEpochConfig


class TaskQueue:
    """Reads a worker's messages from its channel, one at a time."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def take(self) -> TaskMessage | NextEpoch:
        """Waits for the next message. Indices that could not be unpickled come as a `Failure`."""
        raw = self._channel.receive()
        assert raw is not None  # This end blocks.
        message = pickle.loads(raw)
        if isinstance(message, NextEpoch):
            return message
        task = tuple.__new__(TaskMessage, message)
        if not isinstance(task.indices, bytes):
            return task
        try:
            return task._replace(indices=pickle.loads(task.indices))
        except Exception as error:
            return task._replace(indices=Failure(error))


class PrefetchingTaskQueue(TaskQueue):
    """A queue that reads on a thread, so that a task is seen during an earlier one."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._messages: queue.SimpleQueue[TaskMessage | NextEpoch | Exception] = queue.SimpleQueue()
        self._unannounced: deque[TaskMessage] = deque()
        self._producer: ProducerProtocol | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, name="stoker-inbox", daemon=True).start()

    def take(self) -> TaskMessage | NextEpoch:
        message = self._messages.get()
        if isinstance(message, Exception):
            raise message
        with self._lock:
            if self._unannounced and self._unannounced[0] is message:
                self._unannounced.popleft()
        return message

    @contextlib.contextmanager
    def announcing_to(self, producer: ProducerProtocol) -> Iterator[None]:
        """Passes waiting and arriving tasks to `producer.prefetch` during the block."""
        with self._lock:
            self._producer = producer
            self._announce()
        try:
            yield
        finally:
            with self._lock:
                self._producer = None

    def _listen(self) -> None:
        try:
            while True:
                message = TaskQueue.take(self)
                with self._lock:
                    if not isinstance(message, NextEpoch):
                        self._unannounced.append(message)
                    self._messages.put(message)
                    self._announce()
        except Exception as error:
            self._messages.put(error)

    def _announce(self) -> None:
        while self._producer is not None and self._unannounced:
            task = self._unannounced.popleft()
            if type(task.indices) is not Failure:
                self._producer.prefetch(task.indices, task.options)
