"""Giving a forked worker its own offset in each file that it inherits read-only.

A fork shares offsets, so one worker's `seek` would move another's `read`. Linux alone can open a
descriptor anew.
"""

import contextlib
import os
import stat
from typing import NamedTuple

from stoker import _linux

_DESCRIPTORS = "/proc/self/fd"


class OpenFile(NamedTuple):
    """A regular file that is open for reading. `identity` is its device and inode."""

    descriptor: int
    identity: tuple[int, int]
    flags: int
    offset: int


def list_open_files() -> list[OpenFile]:
    """Lists the read-only files before a fork, after which the parent may move their offsets."""
    if not _linux.IS_AVAILABLE:
        return []
    import fcntl

    found = []
    names = []
    with contextlib.suppress(OSError):
        names = os.listdir(_DESCRIPTORS)
    for descriptor in map(int, names):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor > 2 and flags & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY:
                status = os.fstat(descriptor)
                if stat.S_ISREG(status.st_mode):
                    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                    found.append(
                        OpenFile(descriptor, (status.st_dev, status.st_ino), flags, offset)
                    )
    return found


def reopen(files: list[OpenFile]) -> None:
    """Gives each of the files a new offset of its own, under the same descriptor."""
    for descriptor, identity, flags, offset in files:
        # A file that can no longer be opened stays shared, as under torch.
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if (status.st_dev, status.st_ino) == identity:
                own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags & ~os.O_NOFOLLOW)
                try:
                    os.lseek(own, offset, os.SEEK_SET)
                    os.dup2(own, descriptor, os.get_inheritable(descriptor))
                finally:
                    os.close(own)
