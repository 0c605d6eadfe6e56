"""Taking a task back from a worker process that has not begun it, without asking that worker.

Each task that is sent has a token in a pipe, from which both processes read. Whoever reads the
token has the task: the worker makes the batch, or the main process gives it to another.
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
    """Returns whether tokens work on this system, for a worker with `prefetch` tasks."""
    return sys.platform != "win32" and prefetch < _MAX_TOKENS


class TokenIssuer:
    """The main process's side of one worker's token pipe."""

    def __init__(self) -> None:
        self.pipe, self._writer = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self.pipe.fileno(), False)
        self._issued = 0
        #: Task numbers by token, for as long as they may be unread.
        self._tasks: dict[int, int] = {}

    def issue(self, task: int) -> None:
        """Writes a task's token. This must come before the task is sent."""
        self._tasks[self._issued] = task
        self._tasks.pop(self._issued - _MAX_TOKENS, None)
        os.write(self._writer.fileno(), _TOKEN.pack(self._issued))
        self._issued += 1

    def withdraw(self) -> int | None:
        """Takes the oldest unread token, and returns its task's number."""
        return None if (token := _take(self.pipe)) is None else self._tasks[token]

    def handle(self) -> Connection:
        """Returns the worker's end of the pipe."""
        return Connection(os.dup(self.pipe.fileno()))

    def close(self) -> None:
        self.pipe.close()
        self._writer.close()


class TokenClaimer:
    """The worker's side of its token pipe."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._seen = 0
        self._held: int | None = None

    def claim(self) -> bool:
        """Returns whether the task that has just arrived is still this worker's."""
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
