"""Leaving the call that fills a batch's memory to another thread than the one that prepared it."""

from collections.abc import Callable
from contextvars import ContextVar

Write = Callable[[], object]

#: Writing a smaller batch takes less time than handing it to a thread and back.
MIN_BYTES_FOR_THREADS = 512 << 10

#: Set while a task is prepared. Its batch is delivered only after these have run.
PENDING: ContextVar[list[Write] | None] = ContextVar("late_writes", default=None)


def write_now_or_later(write: Write, size: int) -> None:
    """Runs a write of `size` bytes, or leaves it to the executor. Do not read the batch after."""
    if (pending := PENDING.get()) is None or size < MIN_BYTES_FOR_THREADS:
        write()
    else:
        pending.append(write)
