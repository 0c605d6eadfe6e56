"""One store for all of a job's ranks on a machine.

The store is a `memfd` whose name tells the job. A rank looks for it among the open files of its
user's other processes. It has no path and no server, so it ends with the last process that has it.
"""

import contextlib
import glob
import hashlib
import itertools
import os
import socket
import time
import weakref
from collections.abc import Iterator

from stoker import _linux, _torch
from stoker.planning.caching.store import Store
from stoker.transport.segments import has_memfd, new_file

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_LOCK_SECONDS = 10

_open_stores: "weakref.WeakValueDictionary[str, Store]" = weakref.WeakValueDictionary()


def open_store(size: int, keys: int, purpose: str) -> Store:
    """Returns the store of the other ranks' loaders with this size and purpose, or a new one."""
    if not has_memfd() or (job := _job()) is None:
        return Store(new_file(size), keys)
    digest = hashlib.sha256(repr((os.getuid(), job, size, purpose)).encode()).hexdigest()
    # Two loaders of one rank each have a budget of their own.
    names = (f"stoker-cache-{digest[:32]}-{number}" for number in itertools.count())
    name = next(name for name in names if name not in _open_stores)
    with _one_rank_at_a_time(name):
        store = Store(_find(name) or _create(name, size), keys)
    _open_stores[name] = store
    return store


def _job() -> object:
    """Returns what all of a job's ranks have in common, or None if this process is alone."""
    if "MASTER_PORT" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        return [os.environ.get(name) for name in _JOB_VARIABLES]
    return _torch.process_group_token()


def _find(name: str) -> int | None:
    for path in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # The process may have ended, or be another user's.
            if os.readlink(path) == (target := f"/memfd:{name} (deleted)"):
                descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
                # Entries are unpickled, so nobody else may have written them.
                is_ours = os.fstat(descriptor).st_uid == os.geteuid()
                if is_ours and os.readlink(f"/proc/self/fd/{descriptor}") == target:
                    return descriptor
                os.close(descriptor)
    return None


def _create(name: str, size: int) -> int:
    descriptor = _linux.memfd_create(name)
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, size)
    return descriptor


@contextlib.contextmanager
def _one_rank_at_a_time(name: str) -> Iterator[None]:
    """Holds an abstract socket address, which the kernel frees when its holder dies."""
    deadline = time.monotonic() + _LOCK_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                lock.bind(f"\0{name}")
                break
            time.sleep(0.005)
        yield
