"""Telling whether a file has changed."""

import os
import re
import stat
from typing import Any

from stoker import _linux

#: What changes whenever a file does. Its second number is the inode.
FileVersion = tuple[int, ...]


def file_version(file: Any) -> FileVersion | None:
    """Returns the version of a path or a descriptor: empty if absent, and None for a device."""
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except (OSError, ValueError, TypeError):
        return None
    # The files under /proc have no size, and their times do not change.
    if not (stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size)):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def mapped_for_writing() -> frozenset[int]:
    """Returns the inodes that this process can write through memory, which changes no version."""
    if not _linux.IS_AVAILABLE:
        return frozenset()
    with open("/proc/self/maps", "rb") as maps:
        return frozenset(map(int, re.findall(rb" rw-s \S+ \S+ (\d+)", maps.read())))
