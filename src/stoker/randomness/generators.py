"""One way to read, restore and seed every kind of generator, and sets of them by name."""

import contextlib
import ctypes
import functools
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import numpy.random  # NumPy would import it lazily, in each worker anew.
import torch

from stoker.objects.serialization import from_plain, to_plain
from stoker.randomness import mt19937
from stoker.randomness.seeds import Words, derive, scramble

States = dict[str, Any]

GLOBALS = ("torch", "numpy", "random")
_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPYS: Any = np.random.normal.__self__  # type: ignore[attr-defined]


class HasState(Protocol):
    def read(self) -> Any:
        """The state, as plain data."""

    def write(self, state: Any) -> None: ...


class Generator(HasState, Protocol):
    def seeder(self, seeds: Words) -> Callable[[int], object]:
        """A function that seeds this from the seed at a place."""

    def continues(self, before: Any, after: Any) -> bool:
        """Whether draws alone, and no seeding, are seen to lead from one state to the other."""


class _Torch:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        #: Most writes undo what came after the latest read.
        self._latest: tuple[bytes, Any] = b"", None

    def read(self) -> bytes:
        tensor = self._generator.get_state()
        self._latest = latest = ctypes.string_at(tensor.data_ptr(), tensor.nbytes), tensor
        return latest[0]

    def write(self, state: bytes) -> None:
        known, tensor = self._latest
        if state is not known:
            tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        self._generator.set_state(tensor)

    def seeder(self, seeds: Words) -> Callable[[int], object]:
        numbers, seed = seeds.tolist(), self._generator.manual_seed
        return lambda place: seed(numbers[place])

    def continues(self, before: bytes, after: bytes) -> bool:
        return before[:8] == after[:8]  # The seed comes first.


class _Bits:
    """One of NumPy's bit generators."""

    def __init__(self, bits: Any) -> None:
        self._bits = bits

    def read(self) -> Any:
        return to_plain(self._bits.state)

    def write(self, state: Any) -> None:
        self._bits.state = from_plain(state)

    def seeder(self, seeds: Words) -> Callable[[int], object]:
        bits, kind, numbers = self._bits, type(self._bits), seeds.tolist()
        others = scramble(seeds + np.uint64(1)).tolist()
        state: Any = {"bit_generator": kind.__name__, "has_uint32": 0, "uinteger": 0}

        def seed_pcg(place: int) -> None:
            a, b = numbers[place], others[place]
            state["state"] = {"state": a << 64 | b, "inc": b << 64 | a | 1}
            bits.state = state

        def seed(place: int) -> None:
            bits.state = kind(numbers[place]).state

        return seed_pcg if kind in (np.random.PCG64, np.random.PCG64DXSM) else seed

    def continues(self, before: Any, after: Any) -> bool:
        kind = before["bit_generator"]
        fixed = "inc" if kind.startswith("PCG") else "key" if kind == "Philox" else None
        return fixed is None or before["state"][fixed] == after["state"][fixed]


class _Legacy(_Bits):
    """A `RandomState` over another bit generator than the twister."""

    def __init__(self, generator: np.random.RandomState) -> None:
        super().__init__(generator._bit_generator)
        self._generator: Any = generator

    def read(self) -> Any:
        return to_plain(self._generator.get_state(legacy=False))

    def write(self, state: Any) -> None:
        self._generator.set_state(from_plain(state))

    def seeder(self, seeds: Words) -> Callable[[int], object]:
        numbers, kind = seeds.tolist(), type(self._bits)
        return lambda place: self._generator.set_state(kind(numbers[place]).state)


_NUMPY_KINDS = (np.random.RandomState, np.random.Generator, np.random.BitGenerator)
GENERATOR_TYPES = (torch.Generator, random.Random, *_NUMPY_KINDS)


def state_owner(generator: Any) -> Any:
    """The object that has the state. None if that is a global one, or cannot be seeded."""
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, random.Random) and type(generator).random != random.Random.random:
        return None
    return None if any(generator is other for other in global_objects()) else generator


def global_objects() -> tuple[object, ...]:
    """What `random.randint`, `numpy.random.rand` and their like are methods of."""
    return torch.default_generator, _PYTHONS, _NUMPYS, _NUMPYS._bit_generator


def adapt(core: Any) -> Generator:
    if isinstance(core, torch.Generator):
        return _Torch(core)
    if isinstance(core, random.Random):
        return mt19937.of_python(core)
    if isinstance(core, np.random.RandomState):
        is_twister = type(core._bit_generator) is np.random.MT19937
        return mt19937.of_numpy(core) if is_twister else _Legacy(core)
    return _Bits(core)


class Generators(dict[str, Any]):
    """`Generator`s by name. Anything else that is `HasState` can be saved along with them."""

    def read(self) -> States:
        return {name: generator.read() for name, generator in self.items()}

    def write(self, states: Mapping[str, Any]) -> None:
        for name, generator in self.items():
            if name in states:
                generator.write(states[name])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo every draw that the block takes."""
        states = self.read()
        try:
            yield
        finally:
            self.write(states)

    def seeders(self, seeds: Words) -> list[Callable[[int], object]]:
        """Each generator's numbers depend on its name too, except for torch's own."""
        return [
            generator.seeder(seeds if name == "torch" else seeds ^ _salt(name))
            for name, generator in self.items()
        ]

    def seed(self, seed: int) -> None:
        for seeder in self.seeders(np.array([seed], np.uint64)):
            seeder(0)


def global_generators() -> Generators:
    return Generators(_globals(_NUMPYS._bit_generator))


@functools.lru_cache(maxsize=1)
def _globals(numpy_bits: object) -> dict[str, Generator]:
    cores = torch.default_generator, _NUMPYS, _PYTHONS
    return dict(zip(GLOBALS, map(adapt, cores), strict=True))


@functools.lru_cache(maxsize=1024)
def _salt(name: str) -> np.uint64:
    return np.uint64(derive(zlib.crc32(name.encode())))
