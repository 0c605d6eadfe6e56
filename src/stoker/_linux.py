"""System calls that only Linux has.

They are made by number. The Pythons of conda and uv are built for old systems, so their `os` module
lacks these calls even where the kernel has them.
"""

import ctypes
import errno
import functools
import os
import platform
import sys

#: Whether anything that only Linux has may be used. Tests set the variable, to run the other paths.
IS_AVAILABLE = sys.platform == "linux" and not os.environ.get("STOKER_WITHOUT_LINUX")

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    """Creates a file in memory and returns its descriptor, or raises `OSError`."""
    return _call(_MEMFD_CREATE.get(platform.machine()), name.encode(), ctypes.c_long(_MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Returns a descriptor that refers to a process, or raises `OSError`."""
    number = _PIDFD_OPEN if platform.machine() in _MEMFD_CREATE else None
    return _call(number, ctypes.c_long(pid), ctypes.c_long(0))


def _call(number: int | None, *arguments: object) -> int:
    if not IS_AVAILABLE or number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    result: int = _libc().syscall(ctypes.c_long(number), *arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
