"""The buffer in which a worker shows what it is doing, so that this is known if it hangs or dies.

It is a file with no name. The worker maps its first words and writes to them as it goes.
`faulthandler` appends the worker's stack at a crash, or when the main process asks with a signal.
Neither needs the GIL.
"""

import contextlib
import faulthandler
import mmap
import os
import signal
import struct
import sys
import time
from collections.abc import MutableSequence
from multiprocessing.connection import Connection
from typing import Any

from stoker.execution.protocol import WorkerStatus
from stoker.transport.segments import new_file

#: The words: the current sample's position, its task, and whether `SystemExit` was raised.
POSITION, TASK, EXITING = range(3)
NONE = -1
_WORDS = struct.Struct("=qqq")
_BLANK = NONE, NONE, 0
_MAX_STACK_BYTES = 64 << 10
_SECONDS_TO_ANSWER = 1.0


class StatusBuffer:
    """The main process's side of a worker's buffer. On Windows it is always blank."""

    def __init__(self) -> None:
        self._descriptor = None if sys.platform == "win32" else new_file(0)
        if self._descriptor is not None:
            os.write(self._descriptor, _WORDS.pack(*_BLANK))
        self._read_to = _WORDS.size

    def handle(self) -> Connection | None:
        """Returns the argument for `attach`, in a wrapper that any start method can pass on."""
        return None if self._descriptor is None else Connection(os.dup(self._descriptor))

    def is_exiting(self) -> bool:
        """Returns whether the worker's own code has raised `SystemExit`."""
        return bool(self._words()[EXITING])

    def read(self, worker: int, pid: int) -> WorkerStatus:
        """Returns the worker's status, with any stack that was written since the last call."""
        position, task, _ = self._words()
        has_task = task != NONE
        has_sample = task != NONE and position != NONE
        return WorkerStatus(
            worker,
            pid,
            task if has_task else None,
            position if has_sample else None,
            self._stack(),
        )

    def request_stack(self, pid: int) -> None:
        """Signals the worker to write its stack, and waits briefly for it."""
        if self._descriptor is None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGURG)
        # A signal handler cannot say when it is done, so wait until the file has stopped growing.
        size = self._read_to
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while time.monotonic() < deadline:
            time.sleep(0.02)
            before = size
            size = os.fstat(self._descriptor).st_size
            if before == size > self._read_to:
                return

    def close(self) -> None:
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            os.close(descriptor)

    def _words(self) -> tuple[int, ...]:
        if self._descriptor is None:
            return _BLANK
        return _WORDS.unpack(os.pread(self._descriptor, _WORDS.size, 0))

    def _stack(self) -> str:
        if self._descriptor is None:
            return ""
        dump = os.pread(self._descriptor, _MAX_STACK_BYTES, self._read_to)
        self._read_to = os.fstat(self._descriptor).st_size
        return _tidied(dump.decode(errors="replace"))


def attach(handle: Connection | None) -> MutableSequence[int]:
    """Maps the buffer in the worker, points `faulthandler` at it, and returns its words."""
    if handle is None:
        return list(_BLANK)
    faulthandler.enable(handle.fileno())
    # A signal that is ignored by default, as it may come before this.
    faulthandler.register(signal.SIGURG, handle.fileno())
    words: Any = memoryview(mmap.mmap(handle.fileno(), _WORDS.size)).cast("q")
    return words  # type: ignore[no-any-return]


def _tidied(dump: str) -> str:
    """Returns each thread's frames, outermost first, less those inherited from the main process."""
    threads = []
    for thread in dump.split("\n\n"):
        frames = [line for line in thread.splitlines() if line.startswith("  File ")]
        ours = [n for n, frame in enumerate(frames) if os.path.dirname(__file__) in frame]
        frames = frames[: ours[0]] if ours else frames
        if (
            any(f"{os.sep}threading.py" not in frame for frame in frames)
            and "in watch" not in thread
        ):
            threads.append("\n".join(reversed(frames)))
    return "\n  and on another thread:\n".join(reversed(threads))
