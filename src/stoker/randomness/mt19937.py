"""The Mersenne Twisters of `random` and `numpy.random`, read and written as bytes.

Their own methods take 10 to 50 µs, which is too much for every sample. So a twister's memory is
used directly, where a trial on a scratch generator has shown it to be laid out as expected.
Otherwise the same bytes go through those methods.
"""

import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.randomness.seeds import GAMMA, Words, scramble

_WORDS = 624
_SIZE = 4 * _WORDS
# After the words: the position of the next one, and a normal draw that may be left over.
_TAIL = struct.Struct("=iid")
_FRESH = _TAIL.pack(0, 0, 0.0)
# Each pair of a seeded state's words is a hash of the seed, with a multiplier of its own.
_FACTORS = scramble(np.arange(_WORDS // 2, dtype=np.uint64) + np.uint64(GAMMA)) | np.uint64(1)
_MAX_REFILLS = 4096


class _Twister:
    """The `GeneratorAdapter` for a Mersenne Twister. Subclasses read and write the state."""

    #: Memory that changes whenever the state does, apart from `random`'s `gauss_next`.
    views: list[memoryview] | None = None

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def read(self) -> bytes:
        raise NotImplementedError

    def write(self, state: bytes) -> None:
        raise NotImplementedError

    def seeder(self, seeds: Words) -> Callable[[int], None]:
        words = seeds[:, None] * _FACTORS
        words ^= words >> np.uint64(32)
        table = words.tobytes()
        begin = self._begin
        return lambda position: begin(table[position * _SIZE : position * _SIZE + _SIZE])

    def continues(self, before: bytes, after: bytes) -> bool:
        scratch = np.random.RandomState(0)
        twister = of_numpy(scratch)
        twister.write(before)
        for _ in range(_MAX_REFILLS):
            if twister.read()[:_SIZE] == after[:_SIZE]:
                return True
            scratch.random_sample(_WORDS // 2)
        return False

    def _begin(self, words: bytes) -> None:
        self.write(words + _FRESH)


class _PublicPython(_Twister):
    """Reaches a `random.Random`'s state through `getstate` and `setstate`."""

    def read(self) -> bytes:
        _, (*words, position), normal = self._generator.getstate()
        tail = _TAIL.pack(position, normal is not None, normal or 0.0)
        return struct.pack(f"={_WORDS}I", *words) + tail

    def write(self, state: bytes) -> None:
        position, has_normal, normal = _TAIL.unpack_from(state, _SIZE)
        words = struct.unpack_from(f"={_WORDS}I", state)
        self._generator.setstate((3, (*words, position), normal if has_normal else None))


class _PublicNumPy(_Twister):
    """Reaches a `RandomState`'s state through `get_state` and `set_state`."""

    def read(self) -> bytes:
        _, words, position, has_normal, normal = self._generator.get_state()
        return bytes(words.tobytes() + _TAIL.pack(position, has_normal, normal))

    def write(self, state: bytes) -> None:
        words = np.frombuffer(state, np.uint32, _WORDS)
        self._generator.set_state(("MT19937", words, *_TAIL.unpack_from(state, _SIZE)))


class _DirectPython(_Twister):
    """Reaches a `random.Random`'s state in its memory."""

    def __init__(self, generator: random.Random) -> None:
        super().__init__(generator)
        memory = _memory(id(generator) + object.__basicsize__, 4 + _SIZE)
        self._position = memory[:4].cast("i")
        self._words: memoryview = memory[4:]
        self.views = [memory]

    def read(self) -> bytes:
        normal = self._generator.gauss_next
        return self._words.tobytes() + _TAIL.pack(
            self._position[0], normal is not None, normal or 0.0
        )

    def write(self, state: bytes) -> None:
        position, has_normal, normal = _TAIL.unpack_from(state, _SIZE)
        self._position[0] = _checked(position)
        self._words[:] = state[:_SIZE]
        self._generator.gauss_next = normal if has_normal else None

    def _begin(self, words: bytes) -> None:
        self._words[:] = words
        self._position[0] = 0
        self._generator.gauss_next = None


class _DirectNumPy(_Twister):
    """Reaches a `RandomState`'s state in its memory."""

    def __init__(self, generator: np.random.RandomState) -> None:
        super().__init__(generator)
        self._bits: Any = generator._bit_generator
        memory = _memory(self._bits.ctypes.state_address, _SIZE + 4)
        self._words: memoryview = memory[:_SIZE]
        self._position = memory[_SIZE:].cast("i")
        self.views = [memory]
        memory = _memory(id(generator) + _normal_offset() - 8, 16)
        self._has_normal = memory[:4].cast("i")
        self._normal = memory[8:].cast("d")
        self.views.append(memory)

    def read(self) -> bytes:
        has_normal = self._has_normal[0]
        tail = _TAIL.pack(self._position[0], has_normal, self._normal[0] if has_normal else 0.0)
        return self._words.tobytes() + tail

    def write(self, state: bytes) -> None:
        position, self._has_normal[0], self._normal[0] = _TAIL.unpack_from(state, _SIZE)
        self._position[0] = _checked(position)
        self._words[:] = state[:_SIZE]

    def _begin(self, words: bytes) -> None:
        self._words[:] = words
        self._position[0] = 0
        self._has_normal[0] = 0


def of_python(generator: random.Random) -> _Twister:
    """Returns the quickest adapter that works for a `random.Random`."""
    return (_DirectPython if is_direct() else _PublicPython)(generator)


def of_numpy(generator: np.random.RandomState) -> _Twister:
    """Returns the quickest adapter that works for a `RandomState` over MT19937."""
    return (_DirectNumPy if is_direct() else _PublicNumPy)(generator)


@functools.cache
def is_direct() -> bool:
    """Returns whether the twisters' memory is laid out as expected. This only reads it."""
    is_large = random.Random.__basicsize__ >= object.__basicsize__ + 4 + _SIZE
    if sys.implementation.name != "cpython" or not is_large or _normal_offset() < 8:
        return False
    python = random.Random(1)
    numpy = np.random.RandomState(1)
    try:
        pairs = (
            (_DirectPython(python), _PublicPython(python)),
            (_DirectNumPy(numpy), _PublicNumPy(numpy)),
        )
    except AttributeError:
        return False
    for _ in range(3):
        python.gauss(0, 1), numpy.normal()
        if any(direct.read() != public.read() for direct, public in pairs):
            return False
    return True


@functools.cache
def _normal_offset() -> int:
    scratch: Any = np.random.RandomState(1)
    scratch.normal()
    memory = ctypes.string_at(id(scratch), np.random.RandomState.__basicsize__)
    return memory.find(struct.pack("=d", scratch.get_state()[4]))


def _memory(address: int, size: int) -> Any:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _checked(position: int) -> int:
    if not 0 <= position <= _WORDS:
        raise ValueError(f"{position} is not a place in a generator's state")
    return position
