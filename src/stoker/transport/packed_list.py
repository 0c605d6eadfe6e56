"""`PackedList`, a list that worker processes share without copying it."""

import array
import io
import multiprocessing.context
import operator
import os
import pickle
import sys
import weakref
from collections.abc import Iterable, Sequence
from multiprocessing import reduction
from typing import Any, TypeVar, overload

import torch

from stoker._types import Reduction, UserObject
from stoker.diagnostics.errors import add_note
from stoker.transport import segments

T_co = TypeVar("T_co", covariant=True)

_OWN_FIELDS = ("_descriptor", "_memory", "_edges")


class _Pickler(pickle.Pickler):
    """A pickler that saves a view of a tensor without the rest of its storage."""

    def reducer_override(self, obj: UserObject) -> Reduction:
        # A row of a tensor would take the whole tensor along.
        is_plain = type(obj) is torch.Tensor and obj.layout is torch.strided and not obj.is_nested
        if is_plain and obj.untyped_storage().nbytes() > obj.nbytes and not obj.requires_grad:
            return obj.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _dumps(item: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(item)
    return file.getvalue()


class PackedList(Sequence[T_co]):
    """A read-only sequence whose items lie pickled in one shared buffer.

    Reading a Python list changes its items' reference counts, so each worker ends up with a copy
    of it. Workers copy nothing of this, however they are started. Each read gives a new object.
    The list holds one file descriptor. On Windows, each worker gets a copy of the buffer.

    Args:
        items: Any iterable of picklable objects. If one is not, pickle's error gets a note that
            says which.

    Example:
        >>> files = PackedList({"path": f"{n}.jpg", "label": n % 2} for n in range(3))
        >>> len(files), files[2]
        (3, {'path': '2.jpg', 'label': 0})
    """

    __module__ = "stoker"

    def __init__(self, items: Iterable[T_co] = ()) -> None:
        # The buffer has the items, then where each begins and the last ends, then their number.
        data = bytearray()
        edges = array.array("Q", [0])
        for position, item in enumerate(items):
            try:
                data += _dumps(item)
            except Exception as error:
                add_note(error, f"Item {position} cannot be pickled into a PackedList.")
                raise
            edges.append(len(data))
        edges.append(len(edges) - 1)
        data += bytes(-len(data) % edges.itemsize)
        data += edges
        self._hold(data)

    def __len__(self) -> int:
        return len(self._edges) - 1

    @overload
    def __getitem__(self, index: int) -> T_co: ...

    @overload
    def __getitem__(self, index: slice) -> list[T_co]: ...

    def __getitem__(self, index: int | slice) -> Any:
        positions = range(len(self))
        if isinstance(index, slice):
            return [self[position] for position in positions[index]]
        try:
            position = positions[operator.index(index)]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} items") from None
        return pickle.loads(self._memory[self._edges[position] : self._edges[position + 1]])

    def __repr__(self) -> str:
        return f"<PackedList of {len(self):,} items in {len(self._memory):,} bytes>"

    def __getstate__(self) -> Any:
        others = {name: value for name, value in vars(self).items() if name not in _OWN_FIELDS}
        if self._descriptor is not None and multiprocessing.context.get_spawning_popen():
            return (reduction.DupFd(self._descriptor), len(self._memory)), others
        return bytes(self._memory), others

    def __setstate__(self, state: Any) -> None:
        buffer, others = state
        vars(self).update(others)
        if isinstance(buffer, bytes):
            self._hold(buffer)
        else:
            duplicate, size = buffer
            self._map(duplicate.detach(), size)

    def _hold(self, data: bytes | bytearray) -> None:
        self._descriptor: int | None = None
        if sys.platform == "win32":
            self._read(memoryview(data))
            return
        descriptor = segments.new_file(len(data))
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        self._map(descriptor, len(data))

    def _map(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        segment = segments.map_descriptor(descriptor, size)
        self._read(segments.View(segment.address, size, segment).bytes().data)

    def _read(self, memory: memoryview) -> None:
        words = memory.cast("Q")
        self._memory = memory
        self._edges = words[-words[-1] - 2 : -1]
