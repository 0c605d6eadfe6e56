"""One interface to read, restore and seed every kind of generator, and named sets of them."""

import contextlib
import functools
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import numpy.random  # NumPy would import it lazily, in each worker anew.
import torch

from stoker._types import PlainData, UserObject
from stoker.objects.serialization import from_plain, to_plain
from stoker.randomness import mt19937
from stoker.randomness.seeds import Words, derive, scramble
from stoker.randomness.torch_adapter import TorchAdapter

#: The states of generators, by name.
GeneratorStates = dict[str, PlainData]

GLOBAL_NAMES = ("torch", "numpy", "random")
_PYTHON_GLOBAL: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPY_GLOBAL: Any = np.random.normal.__self__  # type: ignore[attr-defined]


class HasState(Protocol):
    """Something whose state is saved along with the generators, such as a sampler's epoch."""

    def read(self) -> PlainData:
        """Returns the state as plain data."""

    def write(self, state: PlainData) -> None:
        """Restores a state that `read` returned."""


class GeneratorAdapter(HasState, Protocol):
    """The interface that `adapt` gives a generator of torch, NumPy or Python."""

    def seeder(self, seeds: Words) -> Callable[[int], object]:
        """Returns a function of a position, which seeds the generator with `seeds[position]`."""

    def continues(self, before: PlainData, after: PlainData) -> bool:
        """Returns whether draws alone, with no seeding, seem to lead from `before` to `after`."""


class _BitGeneratorAdapter:
    """The adapter for one of NumPy's bit generators."""

    def __init__(self, bits: Any) -> None:
        self._bits = bits

    def read(self) -> PlainData:
        return to_plain(self._bits.state)

    def write(self, state: PlainData) -> None:
        self._bits.state = from_plain(state)

    def seeder(self, seeds: Words) -> Callable[[int], object]:
        bits = self._bits
        kind = type(self._bits)
        numbers = seeds.tolist()
        others = scramble(seeds + np.uint64(1)).tolist()
        state: Any = {"bit_generator": kind.__name__, "has_uint32": 0, "uinteger": 0}

        def seed_pcg(position: int) -> None:
            a = numbers[position]
            b = others[position]
            state["state"] = {"state": a << 64 | b, "inc": b << 64 | a | 1}
            bits.state = state

        def seed(position: int) -> None:
            bits.state = kind(numbers[position]).state

        return seed_pcg if kind in (np.random.PCG64, np.random.PCG64DXSM) else seed

    def continues(self, before: PlainData, after: PlainData) -> bool:
        kind = before["bit_generator"]
        fixed = "inc" if kind.startswith("PCG") else "key" if kind == "Philox" else None
        return fixed is None or before["state"][fixed] == after["state"][fixed]


class _RandomStateAdapter(_BitGeneratorAdapter):
    """The adapter for a `RandomState` over another bit generator than MT19937."""

    def __init__(self, generator: np.random.RandomState) -> None:
        super().__init__(generator._bit_generator)
        self._generator: Any = generator

    def read(self) -> PlainData:
        return to_plain(self._generator.get_state(legacy=False))

    def write(self, state: PlainData) -> None:
        self._generator.set_state(from_plain(state))

    def seeder(self, seeds: Words) -> Callable[[int], object]:
        numbers = seeds.tolist()
        kind = type(self._bits)
        return lambda position: self._generator.set_state(kind(numbers[position]).state)


_NUMPY_TYPES = (np.random.RandomState, np.random.Generator, np.random.BitGenerator)
GENERATOR_TYPES = (torch.Generator, random.Random, *_NUMPY_TYPES)


def state_owner(generator: UserObject) -> UserObject:
    """Returns the object that holds a generator's state, or None if it is global or unseedable."""
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, random.Random) and type(generator).random != random.Random.random:
        return None
    return None if id(generator) in map(id, global_objects()) else generator


def global_objects() -> tuple[object, ...]:
    """Returns the objects that `random.randint`, `numpy.random.rand` and their like draw from."""
    return torch.default_generator, _PYTHON_GLOBAL, _NUMPY_GLOBAL, _NUMPY_GLOBAL._bit_generator


def adapt(owner: UserObject) -> GeneratorAdapter:
    """Returns the adapter for an object that `state_owner` returned."""
    if isinstance(owner, torch.Generator):
        return TorchAdapter(owner)
    if isinstance(owner, random.Random):
        return mt19937.of_python(owner)
    if isinstance(owner, np.random.RandomState):
        is_twister = type(owner._bit_generator) is np.random.MT19937
        return mt19937.of_numpy(owner) if is_twister else _RandomStateAdapter(owner)
    return _BitGeneratorAdapter(owner)


class Generators(dict[str, Any]):
    """A dict of `GeneratorAdapter`s by name. It may also hold any other `HasState`."""

    def read(self) -> GeneratorStates:
        """Returns every generator's state."""
        return {name: generator.read() for name, generator in self.items()}

    def write(self, states: Mapping[str, PlainData]) -> None:
        """Restores the generators that `states` names, and leaves the others alone."""
        for name, generator in self.items():
            if name in states:
                generator.write(states[name])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes every draw that the block takes."""
        states = self.read()
        try:
            yield
        finally:
            self.write(states)

    def seeders(self, seeds: Words) -> list[Callable[[int], object]]:
        """Returns each generator's `seeder`. Seeds depend on the name too, except torch's."""
        return [
            generator.seeder(seeds if name == "torch" else seeds ^ _salt(name))
            for name, generator in self.items()
        ]

    def seed(self, seed: int) -> None:
        """Seeds every generator from one number."""
        for seeder in self.seeders(np.array([seed], np.uint64)):
            seeder(0)


class RepeatedReads:
    """Reads the same generators before every batch. Their memory shows if nothing was drawn."""

    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        views = [getattr(generator, "views", None) for generator in generators.values()]
        is_known = generators.keys() == {*GLOBAL_NAMES} and None not in views
        self._views = [view for own in views for view in own or ()] if is_known else None
        self._latest: tuple[bytes | None, float | None, GeneratorStates] = None, None, {}

    def read(self) -> GeneratorStates:
        """Returns every generator's state. The result must not be changed."""
        if self._views is None:
            return self._generators.read()
        known, normal, states = self._latest
        if (memory := b"".join(self._views)) != known or _PYTHON_GLOBAL.gauss_next is not normal:
            normal = _PYTHON_GLOBAL.gauss_next
            states = self._generators.read()
            # Another thread may have drawn in between.
            self._latest = memory if b"".join(self._views) == memory else None, normal, states
        return states


def global_generators() -> Generators:
    """Returns the global generators of torch, NumPy and `random`."""
    return Generators(_globals(_NUMPY_GLOBAL._bit_generator))


@functools.lru_cache(maxsize=1)
def _globals(numpy_bits: object) -> dict[str, GeneratorAdapter]:
    owners = torch.default_generator, _NUMPY_GLOBAL, _PYTHON_GLOBAL
    return dict(zip(GLOBAL_NAMES, map(adapt, owners), strict=True))


@functools.lru_cache(maxsize=1024)
def _salt(name: str) -> np.uint64:
    return np.uint64(derive(zlib.crc32(name.encode())))
