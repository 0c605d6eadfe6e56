"""Random draws for fused stages. torch makes every real number, so no rounding is imitated."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from stoker.kernels import twister
from stoker.randomness.seeds import Words
from stoker.transport.pool import memory_of

# Where the words of a generator's state begin, and how many it gives before it makes new ones.
_FIRST_WORD = 24
_WORDS_A_STATE = 623
_DRAWING = ("rand", "randint", "randperm", "uniform_", "normal_")


class RandomSource(Protocol):
    """Each method uses one word of the generator for each image."""

    def below(self, limit: int) -> Any:
        """`torch.randint(0, limit)`."""

    def uniform(self, low: float, high: float) -> Any:
        """`torch.empty(1).uniform_(low, high)`."""


class OneAtATime:
    """Makes each draw when it is asked for, with one call of torch."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        with torch.inference_mode(False):  # They are written to outside the caller's mode too.
            self._int = torch.empty(1, dtype=torch.int64, device="cpu")
            self._float = torch.empty(1, dtype=torch.float32, device="cpu")
        # These are read in a third of the time of `item`.
        self._int_value = memory_of(self._int).data.cast("q")
        self._float_value = memory_of(self._float).data.cast("f")
        #: How many draws have been taken.
        self.taken = 0

    def below(self, limit: int) -> Any:
        self.taken += 1
        self._int.random_(0, limit, generator=self._generator)
        return self._int_value[0]

    def uniform(self, low: float, high: float) -> Any:
        self.taken += 1
        self._float.uniform_(low, high, generator=self._generator)
        return self._float_value[0]

    def log_uniform(self, low: float, high: float) -> float:
        """Returns `torch.exp` of a uniform draw."""
        self._float_value[0] = self.uniform(low, high)
        self._float.exp_()
        return self._float_value[0]

    def synchronised(self) -> torch.Generator:
        """Returns the generator, in the state after the draws so far, for other code to use."""
        return self._generator

    def position(self) -> Any:
        """Returns what `rewind` takes to undo any later draws."""
        return self._generator.get_state()

    def rewind(self, position: Any) -> None:
        self._generator.set_state(position)


class ReadAhead(OneAtATime):
    """Makes many draws in a row. Call `synchronised` before anything else uses the generator.

    torch turns the generator's coming words into one table for each distribution that is asked
    for, and a draw reads the next place of its table.
    """

    def __init__(self, generator: torch.Generator, expected_draws: int) -> None:
        super().__init__(generator)
        self._length = expected_draws + expected_draws % 2
        #: The state before the `taken` draws. None while there are none.
        self._start: torch.Tensor | None = None
        self._tables: dict[tuple[float, ...], Any] = {}

    def below(self, limit: int) -> Any:
        return self._next(()) % limit

    def uniform(self, low: float, high: float) -> Any:
        return self._next((low, high))

    def synchronised(self) -> torch.Generator:
        if self._start is not None:
            self._table((0, 1), self.taken)
            self.rewind((None, 0))
        return self._generator

    def position(self) -> Any:
        return self._starting_state(), self.taken

    def rewind(self, position: Any) -> None:
        self._start, self.taken = position
        self._tables.clear()

    def _starting_state(self) -> torch.Tensor:
        if self._start is None:
            self._start = self._generator.get_state()
        return self._start

    def _next(self, limits: tuple[float, ...]) -> Any:
        place = self.taken
        self.taken = place + 1
        if place == self._length:
            self._length *= 2
            self._tables.clear()
        if (table := self._tables.get(limits)) is None:
            table = self._tables[limits] = self._table(limits, self._length).data
        return table[place]

    def _table(self, limits: tuple[float, ...], length: int) -> NDArray[Any]:
        """Returns uniform draws, or with no limits the words themselves."""
        generator = self._generator.set_state(self._starting_state())
        if limits:
            table = torch.empty(length, dtype=torch.float32, device="cpu")
            return table.uniform_(*limits, generator=generator).numpy()
        pairs = torch.empty(length // 2, dtype=torch.int64, device="cpu")
        pairs.random_(-(2**63), None, generator=generator)  # The first word is the high one.
        return pairs.numpy().view(np.uint32).reshape(-1, 2)[:, ::-1].ravel()


@contextlib.contextmanager
def drawing_in_turn(generator: torch.Generator, count: int, *, alone: bool) -> Iterator[OneAtATime]:
    """Gives a source for `count` images. With `alone`, nothing else draws or seeds meanwhile."""
    rng = ReadAhead(generator, 8 * count) if alone and count >= 8 else OneAtATime(generator)
    try:
        yield rng
    finally:
        rng.synchronised()


class WholeBatch:
    """For `count` images that each take `draws` draws, one image after another.

    The batch's words form a table with a column a draw. Each call replays the whole table in its
    own distribution and keeps its column, so the generator ends where torch would leave it.
    """

    def __init__(self, generator: torch.Generator, count: int, draws: int) -> None:
        self._generator = generator
        self._shape = count, draws
        self._start = generator.get_state() if draws > 1 else None
        self._column = -1
        self._tables: dict[tuple[float, ...], Any] = {}

    def below(self, limit: int) -> Any:
        return self._next(torch.Tensor.random_, torch.int64, limit)

    def uniform(self, low: float, high: float) -> Any:
        return self._next(torch.Tensor.uniform_, torch.float32, low, high).astype(float)

    def _next(self, fill: Callable[..., Any], dtype: torch.dtype, *limits: float) -> Any:
        self._column += 1
        if limits not in self._tables:
            table = torch.empty(self._shape, dtype=dtype, device="cpu")
            self._fill(lambda part: fill(part, *limits, generator=self._generator), table)
            self._tables[limits] = table.numpy()
        return self._tables[limits][:, self._column]

    def _fill(self, fill: Callable[[torch.Tensor], object], table: torch.Tensor) -> None:
        if self._tables and self._start is not None:
            self._generator.set_state(self._start)
        fill(table)


class SeededBatch(WholeBatch):
    """The same for images that each have a seed, and so draw the first words of a new generator.

    A kernel works those words out. They are put into a generator's state, for torch to draw.
    """

    def __init__(self, seeds: Words, draws: int) -> None:
        super().__init__(torch.Generator(), len(seeds), draws)
        words = np.empty((draws, len(seeds)), np.uint32)
        twister.first_words(seeds.astype(np.uint32), words, np.empty(len(seeds), np.uint32))
        self._states = []
        in_turn = words.T.ravel()
        for start in range(0, len(in_turn), _WORDS_A_STATE):
            part = in_turn[start : start + _WORDS_A_STATE]
            state = _unspent_state().copy()
            state[_FIRST_WORD : _FIRST_WORD + 8 * len(part)].view(np.uint64)[:] = part
            self._states.append(torch.from_numpy(state))

    @staticmethod
    @functools.cache
    def can_take(draws: int) -> bool:
        """Whether the installed torch's generator is seeded, and keeps its state, as expected."""
        if draws > twister.MOST_WORDS:
            return False
        seeds = np.array([1, 2**63 + 5], np.uint64)
        batch = SeededBatch(seeds, draws)
        singles = [OneAtATime(torch.Generator().manual_seed(seed)) for seed in seeds.tolist()]
        return all(
            batch.below(1 << 20).tolist() == [single.below(1 << 20) for single in singles]
            for _ in range(draws)
        )

    def _fill(self, fill: Callable[[torch.Tensor], object], table: torch.Tensor) -> None:
        parts = table.view(-1).split(_WORDS_A_STATE) if len(self._states) > 1 else [table]
        for state, part in zip(self._states, parts, strict=True):
            self._generator.set_state(state)
            fill(part)


@functools.cache
def _unspent_state() -> NDArray[np.uint8]:
    state = torch.Generator().get_state().numpy()
    # After the seed: how many words are left, whether it is seeded, and which word is next.
    struct.pack_into("=iiQ", state.data, 8, _WORDS_A_STATE + 1, 1, 0)
    return state


class DrawingFrom(TorchFunctionMode):
    """Makes torchvision's own transforms draw from `generator`, in this thread alone."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _DRAWING:
            kwargs = {**(kwargs or {}), "generator": self._generator}
        return func(*args, **(kwargs or {}))
