"""Taking a task back from a worker process that has not begun it, without asking that worker.

Each task that is sent has a token in a pipe, from which both processes read. Whoever reads the
token has the task: the worker makes the batch, or the trainer gives it to another.
"""

import multiprocessing
import os
import struct
import sys
from multiprocessing.connection import Connection

_TOKEN = struct.Struct("=q")
# Any pipe holds this many without blocking.
_MAX_TOKENS = 512


def can_withdraw(prefetch: int) -> bool:
    return sys.platform != "win32" and prefetch < _MAX_TOKENS


class TokenIssuer:
    """The trainer's side."""

    def __init__(self) -> None:
        self.pipe, self._writer = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self.pipe.fileno(), False)
        self._issued = 0
        #: Task numbers by token, for as long as they may be unread.
        self._tasks: dict[int, int] = {}

    def issue(self, task: int) -> None:
        """Before the task is sent."""
        self._tasks[self._issued] = task
        self._tasks.pop(self._issued - _MAX_TOKENS, None)
        os.write(self._writer.fileno(), _TOKEN.pack(self._issued))
        self._issued += 1

    def withdraw(self) -> int | None:
        return None if (token := _take(self.pipe)) is None else self._tasks[token]

    def handle(self) -> Connection:
        return Connection(os.dup(self.pipe.fileno()))

    def close(self) -> None:
        self.pipe.close()
        self._writer.close()


class TokenClaimer:
    """The worker's side."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._seen = 0
        self._held: int | None = None

    def claim(self) -> bool:
        """Whether the task that has just arrived is still this worker's."""
        if self._held is None:
            self._held = _take(self._pipe)
        is_ours = self._held == self._seen
        self._seen += 1
        if is_ours:
            self._held = None
        return is_ours


def _take(pipe: Connection) -> int | None:
    try:
        token = os.read(pipe.fileno(), _TOKEN.size)
    except BlockingIOError:
        return None
    return _TOKEN.unpack(token)[0] if token else None
