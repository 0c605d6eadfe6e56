"""What worker processes need from the operating system."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading

import psutil

from stoker.diagnostics.errors import start_error

_DESCRIPTORS_A_WORKER = 4
# Low estimates of a worker's private memory, so that only a hopeless number is refused.
_BYTES_A_FORKED_WORKER = 4 << 20
_BYTES_A_SPAWNED_WORKER = 100 << 20

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_capacity(workers: int, *, forked: bool) -> None:
    """Refuse a number that cannot work, before trying it exhausts the machine."""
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
    """Becomes readable when the process ends. Unlike a pipe, no child of it can hold that back."""
    if hasattr(os, "pidfd_open"):
        with contextlib.suppress(OSError):
            return os.pidfd_open(pid)
    return None


def exit_with_parent() -> None:
    """End this process when the training process ends, even in the middle of a sample."""
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None  # noqa: PT018
    signs = [sign for sign in (parent.sentinel, exit_descriptor(parent.pid)) if sign is not None]

    def watch() -> None:
        multiprocessing.connection.wait(signs)
        os._exit(1)

    threading.Thread(target=watch, name="stoker-watchdog", daemon=True).start()


def reset_signals() -> None:
    """Leave Ctrl-C to the trainer, and do not run the handlers that a fork copied from it."""
    signal.set_wakeup_fd(-1)
    # Not SIG_IGN, which the programs that a dataset starts would inherit.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    if sys.platform != "win32":
        signal.siginterrupt(signal.SIGINT, False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def keep_freed_memory() -> None:
    """Stop glibc from giving each batch's samples back to the kernel, to fault them in again."""
    if sys.platform != "linux" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
