"""A worker's messages, and showing its shift the tasks that are waiting."""

import contextlib
import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stoker.execution.protocol import Failure, ProducerProtocol
from stoker.transport.channel import Channel
from stoker.transport.messages import SegmentReturns

#: A task's number, its indices, its terms and a settlement. Indices other than a list of ints are
#: pickled apart, so that if they cannot be unpickled only their own task fails.
TaskMessage = tuple[int, Any, Any, SegmentReturns | None]


def encode_indices(indices: Any, dumps: Callable[[Any], bytes]) -> list[int] | bytes:
    return indices if type(indices) is list and set(map(type, indices)) == {int} else dumps(indices)


class NextEpoch(NamedTuple):
    briefing: Any


class TaskQueue:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def take(self) -> TaskMessage | NextEpoch:
        """Indices that could not be unpickled come as a `Failure`."""
        raw = self._channel.receive()
        assert raw is not None  # This end blocks.
        message: TaskMessage | NextEpoch = pickle.loads(raw)
        if isinstance(message, NextEpoch) or not isinstance(message[1], bytes):
            return message
        try:
            indices = pickle.loads(message[1])
        except Exception as error:
            indices = Failure(error)
        return message[0], indices, message[2], message[3]


class PrefetchingTaskQueue(TaskQueue):
    """Reads on a thread, so that a task is seen while the worker waits inside an earlier one."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._unseen: deque[TaskMessage] = deque()
        self._shift: ProducerProtocol | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, name="stoker-inbox", daemon=True).start()

    def take(self) -> TaskMessage | NextEpoch:
        message: TaskMessage | NextEpoch | Exception = self._messages.get()
        if isinstance(message, Exception):
            raise message
        with self._lock:
            if self._unseen and self._unseen[0] is message:
                self._unseen.popleft()
        return message

    @contextlib.contextmanager
    def showing(self, shift: ProducerProtocol) -> Iterator[None]:
        with self._lock:
            self._shift = shift
            self._show()
        try:
            yield
        finally:
            with self._lock:
                self._shift = None

    def _listen(self) -> None:
        try:
            while True:
                message = TaskQueue.take(self)
                with self._lock:
                    if not isinstance(message, NextEpoch):
                        self._unseen.append(message)
                    self._messages.put(message)
                    self._show()
        except Exception as error:
            self._messages.put(error)

    def _show(self) -> None:
        while self._shift is not None and self._unseen:
            _, indices, terms, _ = self._unseen.popleft()
            if type(indices) is not Failure:
                self._shift.prefetch(indices, terms)
