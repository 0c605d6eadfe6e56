"""Allocating and mapping memory, private or shared. A mapped segment costs no file descriptor."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _linux

Bytes = NDArray[np.uint8]

# Whole pages, which also covers torch's own 64, on which BLAS's rounding depends.
_ALIGNMENT = mmap.PAGESIZE
_MADV_POPULATE_READ = 22

_mapped: set[int] = set()


class Segment:
    """A block of `size` bytes at `address`, which stays valid while this object lives."""

    __slots__ = (
        "__weakref__",
        "address",
        "idle_order",
        "idle_since",
        "key",
        "owner",
        "size",
    )

    def __init__(self, address: int, size: int, owner: object = None) -> None:
        self.address = address
        self.size = size
        self.owner = owner
        #: The number by which a worker and the main process refer to a shared segment.
        self.key = -1
        #: When it last became idle: by its pool's count of batches, and among all segments.
        self.idle_since = 0
        self.idle_order = 0


class View:
    """Exposes memory to NumPy. Every array made from it keeps it, and so `owner`, alive."""

    __slots__ = ("__array_interface__", "__weakref__", "owner")

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }

    def bytes(self) -> Bytes:
        return np.asarray(self)


def private_segment(size: int) -> Segment:
    """Allocates a page-aligned segment that only this process uses."""
    # NumPy asks the kernel for huge pages, which makes the first write cheaper too.
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return Segment(memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT, size, memory)


@functools.cache
def has_memfd() -> bool:
    """Returns whether shared memory can be had outside `/dev/shm`, which containers keep small."""
    try:
        os.close(_linux.memfd_create("stoker"))
    except OSError:
        return False
    return True


def create_anonymous(size: int) -> tuple[Segment, int]:
    """Creates a shared segment, and a descriptor for the caller to pass on and close."""
    descriptor = _linux.memfd_create("stoker")
    try:
        os.ftruncate(descriptor, size)
        return map_descriptor(descriptor, size, populate=True), descriptor
    except BaseException:
        os.close(descriptor)
        raise


def new_file(size: int) -> int:
    """Creates a sparse file with no name, in memory if possible, and returns its descriptor."""
    if has_memfd():
        descriptor = _linux.memfd_create("stoker-shared")
    else:
        descriptor, path = tempfile.mkstemp(prefix="stoker-shared")
        os.unlink(path)
    try:
        os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def prepare_names() -> None:
    """Starts the tracker of named segments, so that forked workers share this process's."""
    if sys.platform != "win32":
        resource_tracker.ensure_running()


def create_named(size: int) -> tuple[Segment, SharedMemory]:
    """Creates a shared segment for `attach_named`, and returns it with its name's handle."""
    block = SharedMemory(create=True, size=size)
    try:
        if hasattr(os, "posix_fallocate"):
            # Running out of space is an error here, and a SIGBUS later.
            os.posix_fallocate(_descriptor(block), 0, size)
        return _map_block(block, size), block
    except BaseException:
        block.unlink()
        raise


def attach_named(name: str, size: int) -> Segment:
    """Maps a segment that another process has created, and removes its name."""
    block = SharedMemory(name)
    unlink(block)
    return _map_block(block, size)


def unlink(block: SharedMemory) -> None:
    """Removes a segment's name, if the other process has not."""
    with contextlib.suppress(FileNotFoundError):
        block.unlink()


def map_descriptor(descriptor: int, size: int, *, populate: bool = False) -> Segment:
    """Maps a file as a shared segment. The descriptor may be closed afterwards."""
    # Not Python's mmap, which keeps a descriptor open for each mapping.
    libc = _libc()
    flags = mmap.MAP_SHARED | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    segment = Segment(address, size)
    _mapped.add(address)
    weakref.finalize(segment, _unmap, address, size).atexit = False
    return segment


def mapped_count() -> int:
    """Returns how many segments this process has mapped."""
    return len(_mapped)


def prefault(segment: Segment) -> None:
    """Fills the page table of a segment inherited by fork in one call, not a fault a page."""
    if _linux.IS_AVAILABLE:
        _libc().madvise(segment.address, segment.size, _MADV_POPULATE_READ)


def discard_pages(segment: Segment) -> None:
    """Frees a shared segment's memory now, although another process still has it mapped."""
    if _linux.IS_AVAILABLE:
        _libc().madvise(segment.address, segment.size, mmap.MADV_REMOVE)


def _unmap(address: int, size: int) -> None:
    _mapped.discard(address)
    _libc().munmap(address, size)


def _descriptor(block: Any) -> int:
    return int(block._fd)


def _map_block(block: Any, size: int) -> Segment:
    if sys.platform == "win32":
        return Segment(np.frombuffer(block.buf, np.uint8).ctypes.data, size, block)
    with contextlib.closing(block):
        return map_descriptor(_descriptor(block), size)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    flag = ctypes.c_int
    libc.mmap.argtypes = (pointer, size, flag, flag, flag, ctypes.c_long)
    libc.mmap.restype = pointer
    libc.munmap.argtypes = (pointer, size)
    libc.madvise.argtypes = (pointer, size, flag)
    return libc
