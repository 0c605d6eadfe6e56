"""`TorchAdapter`, which reads, restores and seeds a `torch.Generator`.

With no workers a generator is read before every batch, and `get_state` costs as much as a small
batch does. Mostly nothing has been drawn since the last read, which the generator's memory shows.
That memory is only read, and only where a trial has found every part of the state in it.
"""

import ctypes
import functools
from collections.abc import Callable

import torch

from stoker import _torch
from stoker.randomness.seeds import Words

# The seed, the Mersenne Twister, and a normal draw of each precision that may be left over.
_STATE_BYTES = 2544
# The state begins within this many bytes of the C++ object's start.
_MAX_OFFSET = 256
# Values to look for, by their places in `get_state`'s format.
_MARKERS = {
    0: b"the seed",
    5008: b"word",  # The twister's last.
    5024: b"a double",
    5040: b"\1",  # The double is left over.
    5048: b"real\1",  # So is this float.
}


class TorchAdapter:
    """The `GeneratorAdapter` for a `torch.Generator`."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        offset = state_offset() if generator.device.type == "cpu" else None
        self._memory = None if offset is None else _memory_at(generator, offset)
        #: Memory that changes whenever the state does, if that is known.
        self.views = None if self._memory is None else [memoryview(self._memory).cast("B")]
        #: The latest state that was read, the generator's memory then, and the state as a tensor.
        self._latest: tuple[bytes, bytes | None, torch.Tensor | None] = b"", None, None

    def read(self) -> bytes:
        state, known, _ = self._latest
        memory = None if self._memory is None else self._memory.raw
        if memory is not None and memory == known:
            return state
        tensor = self._generator.get_state()
        state = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        if self._memory is not None and self._memory.raw != memory:  # Another thread has drawn.
            memory = None
        self._latest = state, memory, tensor
        return state

    def write(self, state: bytes) -> None:
        known, _, tensor = self._latest
        if state is not known or tensor is None:
            tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        self._generator.set_state(tensor)

    def seeder(self, seeds: Words) -> Callable[[int], object]:
        numbers = seeds.tolist()
        seed = self._generator.manual_seed
        return lambda position: seed(numbers[position])

    def continues(self, before: bytes, after: bytes) -> bool:
        return before[:8] == after[:8]  # The seed comes first.


@functools.cache
def state_offset() -> int | None:
    """Returns where a CPU generator's state lies in its memory, or None if that is not certain."""
    scratch = torch.Generator()
    state = bytearray(scratch.get_state().tolist())
    for place, marker in _MARKERS.items():
        state[place : place + len(marker)] = marker
    try:
        scratch.set_state(torch.frombuffer(state, dtype=torch.uint8))
    except RuntimeError:
        return None
    offset = ctypes.string_at(_torch.generator_address(scratch), _MAX_OFFSET).find(_MARKERS[0])
    if offset < 0:
        return None
    memory = _memory_at(scratch, offset).raw
    return offset if all(marker in memory for marker in _MARKERS.values()) else None


def _memory_at(generator: torch.Generator, offset: int) -> "ctypes.Array[ctypes.c_char]":
    address = _torch.generator_address(generator) + offset
    return (ctypes.c_char * _STATE_BYTES).from_address(address)
