"""Storing values so that they come back with the same bits, strides and sharing of memory.

An object that the dataset holds is not stored. It is found again by its place in the trace, so that
the code which goes on has the very object, as it would have had.
"""

import collections
import copyreg
import io
import math
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.fetching.stacking import is_plain
from stoker.planning.attributes import module_of
from stoker.planning.caching.summaries import SIMPLE, is_atom
from stoker.transport.segments import Bytes, View

# BLAS's rounding depends on an address modulo this.
_ALIGNMENT = 64
_CONTAINERS = {list, tuple, dict, set, frozenset}
_PICKLED = (collections.OrderedDict, slice, torch.Size, types.BuiltinFunctionType)
_PICKLED_NAMES = {
    ("PIL", "ImagePalette"),
    ("transformers", "BatchEncoding"),
    ("tokenizers", "Encoding"),
}
# Code tells these from other NaNs with `is`.
_NANS = {id(math.nan): "math", id(np.nan): "numpy"}
# Unpickling a byte takes about as long as copying this many.
_BYTES_A_PICKLED_BYTE = 4


class Unstorable(Exception):
    """A value would not come back as it is."""


class _Block(NamedTuple):
    """Memory that one or more arrays lie in."""

    address: int
    size: int

    def overlaps(self, other: "_Block") -> bool:
        return self.address < sum(other) and other.address < sum(self)


class _Array(NamedTuple):
    """How to make an array or a tensor from a block. Its strides are in its own library's unit."""

    block: int
    offset: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_writable: bool


class Snapshot:
    """Finds out what storing a value takes, without copying any pixels or arrays yet."""

    def __init__(
        self, value: Any, references: Mapping[int, Any], held: list[Any], *, any_object: bool
    ) -> None:
        """Raises `Unstorable`.

        Args:
            value: What to store.
            references: By an object's `id`, what to store in its place.
            held: The dataset's objects. A view of one of its arrays cannot be stored.
            any_object: Whether to accept all that can be pickled, and to copy such views.
        """
        pickler = _Pickler(stream := io.BytesIO(), references, any_object=any_object)
        try:
            pickler.dump(value)
        except Exception as error:
            raise Unstorable(f"{type(error).__name__}: {error}") from error
        self._stream = stream.getvalue()
        self._owners = pickler.arrays
        self._images = pickler.images
        self._blocks, self._arrays = _lay_out(pickler.arrays)
        if not any_object:
            self._check_unshared([_span(each) for each in held if _is_array(each)])
        pixels = sum(len(each.getbands()) * each.width * each.height for each in self._images)
        self.size = len(self._stream) + pixels + sum(block.size for block in self._blocks)
        #: The size of an array that would take as long to load.
        self.weight = self.size + _BYTES_A_PICKLED_BYTE * len(self._stream)

    def frozen(self) -> tuple[Any, list[bytes]]:
        """Returns what `load` needs: a description, and copies of the memory."""
        memory = [
            View(*block, self._owners).bytes().tobytes() for block in self._blocks if block.size
        ]
        pixels = [image.tobytes() for image in self._images]
        blocks = [(block.address % _ALIGNMENT, block.size) for block in self._blocks]
        images = [(im.mode, im.size, len(p)) for im, p in zip(self._images, pixels, strict=True)]
        return (self._stream, blocks, [*map(tuple, self._arrays)], images), memory + pixels

    def _check_unshared(self, held: list[_Block]) -> None:
        for ours in self._blocks:
            if any(map(ours.overlaps, held)):
                raise Unstorable("it is a view of the dataset's memory")
        # `fromarray` gives a read-only image over the array's memory.
        if (held or self._blocks) and any(image.readonly for image in self._images):
            raise Unstorable("an image may be a view of an array")


def load(description: Any, body: memoryview, resolve: Callable[[Any], Any]) -> Any:
    """Returns a new copy of a frozen value. `resolve` gives the object for each reference."""
    stream, blocks, arrays, images = description
    source = np.frombuffer(body, np.uint8)
    at = 0
    loaded = []
    for number, (misalignment, size) in enumerate(blocks):
        members = [(place, _Array(*each)) for place, each in enumerate(arrays) if each[0] == number]
        loaded += _restore(source[at : at + size], misalignment, members)
        at += size
    pictures = []
    for mode, size, length in images:
        pictures.append(sys.modules["PIL.Image"].new(mode, size, None))
        if length:
            pictures[-1].frombytes(body[at : at + length])
        at += length
    by_place = dict(loaded)

    def persistent_load(key: Any) -> Any:
        match key:
            case "array", place:
                return by_place[place]
            case "image", place, info, palette:
                if palette is not None:
                    pictures[place].putpalette(*palette[1:])
                    pictures[place].load()
                    pictures[place].palette = palette[0]
                pictures[place].info = info
                return pictures[place]
            case "nan", module:
                return sys.modules[module].nan
        return resolve(key[1])

    return _Unpickler(stream, persistent_load).load()


class _Unpickler(pickle.Unpickler):
    """Gives each persistent id to a function."""

    def __init__(self, stream: bytes, look_up: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(stream))
        self._look_up = look_up

    def persistent_load(self, key: Any) -> Any:
        return self._look_up(key)


class _Pickler(pickle.Pickler):
    """Leaves references, arrays and images out, and refuses what it does not know."""

    def __init__(
        self, file: io.BytesIO, references: Mapping[int, Any], *, any_object: bool
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._references = references
        self._any_object = any_object
        self.arrays: list[Any] = []
        self.images: list[Any] = []

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in SIMPLE:
            return ("nan", _NANS[id(value)]) if id(value) in _NANS else None
        if id(value) in self._references:
            return "held", self._references[id(value)]
        if kind in (set, frozenset) and len(value) > 1 and not self._any_object:
            raise TypeError("a set would come back in another order")
        if kind in _CONTAINERS:
            return None
        if kind is not np.memmap and _is_array(value):
            return "array", _place(self.arrays, value)
        if _is_plain_image(value):
            return "image", _place(self.images, value), value.info, _palette_of(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        is_known = is_atom(value) or type(value) in _PICKLED or isinstance(value, type)
        is_known |= (module_of(value).partition(".")[0], type(value).__name__) in _PICKLED_NAMES
        if not (is_known or self._any_object or value is copyreg.__newobj__):  # type: ignore[attr-defined]
            raise TypeError(f"a {type(value).__name__} is not stored")
        return NotImplemented


def _place(found: list[Any], value: Any) -> int:
    for place, each in enumerate(found):
        if each is value:
            return place
    found.append(value)
    return len(found) - 1


def _is_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return is_plain(value) and not vars(value)
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


def _is_plain_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    if pillow is None or type(value) is not pillow.Image:
        return False
    fields = {name for name, field in vars(value).items() if field is not None}
    if "palette" in fields and (value.mode != "P" or value.palette.dirty):
        return False
    return fields <= {"_im", "_mode", "_size", "info", "palette", "readonly", "_readonly"}


def _palette_of(image: Any) -> tuple[Any, bytes, str] | None:
    """Returns an image's palette as Python has it, and as Pillow's core has it, with its mode."""
    if image.palette is None:
        return None
    mode = image.im.getpalettemode()
    return image.palette, bytes(image.getpalette(mode)), mode


def overlap(first: Any, second: Any) -> bool:
    """Returns whether two values are arrays over the same memory."""
    return _is_array(first) and _is_array(second) and _span(first).overlaps(_span(second))


def _start(array: Any) -> int:
    return int(array.data_ptr() if type(array) is torch.Tensor else array.ctypes.data)


def _span(array: Any) -> _Block:
    """Returns the memory from an array's lowest byte to its highest."""
    if 0 in array.shape:
        return _Block(0, 0)
    is_tensor = type(array) is torch.Tensor
    strides = [array.itemsize * step for step in array.stride()] if is_tensor else array.strides
    reaches = [(length - 1) * step for length, step in zip(array.shape, strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return _Block(_start(array) + below, sum(map(abs, reaches)) + array.itemsize)


def _lay_out(arrays: list[Any]) -> tuple[list[_Block], list[_Array]]:
    """Joins the arrays that overlap into blocks."""
    blocks: list[_Block] = []
    laid_out = {}
    for span, place in sorted((_span(array), place) for place, array in enumerate(arrays)):
        if blocks and span.address < sum(last := blocks[-1]):
            blocks[-1] = _Block(last.address, max(last.size, sum(span) - last.address))
        else:
            blocks.append(span)
        array = arrays[place]
        is_tensor = type(array) is torch.Tensor
        laid_out[place] = _Array(
            block=len(blocks) - 1,
            offset=_start(array) - blocks[-1].address if span.size else 0,
            dtype=array.dtype,
            shape=tuple(array.shape),
            strides=array.stride() if is_tensor else array.strides,
            is_writable=is_tensor or array.flags.writeable,
        )
    return blocks, [laid_out[place] for place in range(len(arrays))]


def _restore(
    source: Bytes, misalignment: int, members: list[tuple[int, _Array]]
) -> list[tuple[int, Any]]:
    """Returns the arrays of one block, by their places. One that fills it owns its memory."""
    place, first = members[0]
    if len(members) == 1 and isinstance(first.dtype, torch.dtype):
        if not misalignment:
            tensor = torch.empty_strided(
                first.shape, first.strides, dtype=first.dtype, device="cpu"
            )
            if len(source):
                View(tensor.data_ptr(), len(source), tensor).bytes()[:] = source
            return [(place, tensor)]
    elif len(members) == 1 and first.is_writable:
        array = np.empty(first.shape, first.dtype)
        if array.strides == first.strides or not array.size:
            array.reshape(-1).view(np.uint8)[:] = source
            return [(place, array)]
    padded = np.empty(len(source) + _ALIGNMENT, np.uint8)
    start = (misalignment - padded.ctypes.data) % _ALIGNMENT
    memory = padded[start : start + len(source)]
    memory[:] = source
    return [(place, _over(memory, each)) for place, each in members]


def _over(memory: Bytes, array: _Array) -> Any:
    if isinstance(array.dtype, torch.dtype):
        tensor = torch.empty(0, dtype=array.dtype, device="cpu")
        storage = torch.from_numpy(memory[array.offset :]).untyped_storage()
        return tensor.set_(storage, 0, array.shape, array.strides)
    view = np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)
    view.flags.writeable = array.is_writable
    return view
