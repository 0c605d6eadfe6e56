"""The operating system's limits on worker processes, and what it can tell about them."""

import ctypes
import os
import sys

import psutil

from stoker import _linux
from stoker.diagnostics.errors import start_error

_MAX_WORKERS = 1 << 16
_DESCRIPTORS_A_WORKER = 6
# Low estimates of a worker's private memory, so that only a hopeless number is refused.
_BYTES_A_FORKED_WORKER = 4 << 20
_BYTES_A_SPAWNED_WORKER = 100 << 20

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def usable_cores() -> int:
    """Returns how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if _linux.IS_AVAILABLE else os.cpu_count() or 1


def check_number(workers: int) -> None:
    """Raises `WorkerError` for a number of workers that no machine could run."""
    if workers > _MAX_WORKERS:
        raise start_error(workers, "they need more than any machine has")


def check_capacity(workers: int, *, forked: bool) -> None:
    """Raises `WorkerError` if this machine lacks the files or the memory for so many processes."""
    if sys.platform != "win32":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if 0 <= limit < (needed := workers * _DESCRIPTORS_A_WORKER):
            raise start_error(workers, f"they need {needed} open files, and ulimit -n is {limit}")
    needed = workers * (_BYTES_A_FORKED_WORKER if forked else _BYTES_A_SPAWNED_WORKER)
    if workers > usable_cores() and needed > (free := psutil.virtual_memory().available):
        raise start_error(
            workers, f"they need over {needed >> 20} MiB of memory, and {free >> 20} MiB is free"
        )


def exit_descriptor(pid: int) -> int | None:
    """Returns a descriptor that becomes readable when the process ends, or None."""
    try:
        return _linux.pidfd_open(pid)
    except OSError:
        return None


def private_memory(pid: int) -> int:
    """Returns the bytes that would be freed if the process ended; 0 if that cannot be told."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except (psutil.Error, OSError):
        return 0


def keep_freed_memory() -> None:
    """Stops glibc from giving each batch's samples back to the kernel, to fault them in again."""
    if not _linux.IS_AVAILABLE or any(name.startswith("MALLOC_") for name in os.environ):
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
