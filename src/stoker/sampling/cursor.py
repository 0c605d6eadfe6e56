"""`Cursor`, one pass over a sampler that can be saved and resumed, and the batches it gives."""

import abc
import contextlib
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from stoker._types import Indices, PlainData, UserSampler
from stoker.randomness.generators import Generators, GeneratorStates
from stoker.sampling.orders import Block


class IndexArray:
    """A batch of indices as an array. User code is given them as a list of Python ints."""

    __slots__ = ("array",)

    def __init__(self, array: Block) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)


def to_user_indices(indices: Indices) -> Indices:
    """Returns a batch's indices in the form in which torch's sampler would have given them."""
    return indices.array.tolist() if type(indices) is IndexArray else indices


class IndexBatch(NamedTuple):
    """The indices of one batch, and where the batch lies in the epoch."""

    #: How many batches, and how many samples, came before it.
    number: int
    offset: int
    size: int
    indices: Indices


class CursorState(TypedDict, total=False):
    """A saved cursor. The keys are part of the state format, and each class uses some of them."""

    #: How many batches and samples have been pulled, and whether the sampler has run out.
    batches: int
    samples: int
    ended: bool
    #: `Cursor.start_states`.
    origins: list[GeneratorStates]
    #: The number, offset and size of each batch that was pulled and not delivered.
    pending: list[tuple[int, int, int]]

    # For `ArrayCursor`: whether a short batch was pulled, and a checksum of the sampler's weights.
    drained: bool
    weights: int
    # For `StreamingRandomCursor`: the start of the current block, and the pending indices.
    mark: tuple[int, int, GeneratorStates | None]
    blocks: PlainData
    # For `SeekableCursor`: `start`, the number of ranks, and the samples that each has delivered.
    start: int
    ranks: int
    done: int
    # For `SamplerCursor`, if the sampler is replayed: a hash of its indices so far.
    hash: int
    # If it is not: the sampler's and its iterator's own states, the sampler's before the epoch,
    # its private global generators under `seed=`, and the pending indices.
    answers: dict[str, PlainData]
    first: list[PlainData]
    private: GeneratorStates | None
    indices: PlainData


class BeforePull(NamedTuple):
    """What a cursor and its generators were like before a pull that has not finished."""

    attributes: dict[str, object]
    generators: GeneratorStates


class Cursor(abc.ABC):
    """One pass over a sampler.

    Unless a subclass knows a quicker way, it is resumed by replaying the sampler from the generator
    states that it began with.
    """

    #: The position of the first sample, counted over all ranks. Only `seed=` can begin after 0.
    start = 0
    #: Whether the cursor runs none of the user's code.
    is_builtin = True

    def __init__(self, generators: Generators) -> None:
        #: What the order depends on, which may include the sampler's epoch.
        self.generators = generators
        self.batches = 0
        self.samples = 0
        self.ended = False
        #: The generators' states at `iter()` and at the first pull. A sampler may draw at either.
        self.start_states: list[GeneratorStates] = []
        #: Set during a pull, and so still set after one that was interrupted.
        self.before_pull: BeforePull | None = None

    def open(self) -> None:
        """Does what `iter(sampler)` does."""
        self.start_states = [self.generators.read()]
        self._open()

    def pull(self, pending: dict[int, IndexBatch] | None = None) -> IndexBatch:
        """Returns the next batch. It is counted and added to `pending` in one step, or not at all.

        Raises:
            StopIteration: If the sampler has run out.
        """
        states = self.generators.read()
        # Here and below, `tuple.__new__` spares a Python call for each batch.
        self.before_pull = tuple.__new__(BeforePull, (vars(self).copy(), states))
        if len(self.start_states) == 1:
            self.start_states = [*self.start_states, states]
        try:
            indices, size = self._next()
        except Exception as error:
            self.ended |= type(error) is StopIteration
            self.before_pull = None
            raise
        index_batch = tuple.__new__(IndexBatch, (self.batches, self.samples, size, indices))
        if pending is not None:
            pending[self.batches] = index_batch
        self.batches += 1
        self.samples += size
        self.before_pull = None
        return index_batch

    def with_attributes(self, attributes: dict[str, object]) -> "Cursor":
        """Returns a cursor as this one was when `attributes` were copied from it."""
        cursor = object.__new__(type(self))
        vars(cursor).update(attributes)
        return cursor

    def uses_state_dict(self) -> bool:
        """Returns whether `save` calls the sampler's `state_dict`, which cannot look back."""
        return False

    def close(self) -> None:  # noqa: B027
        """Drops the user's iterator. `save` still works."""

    def save(self, pending: Sequence[IndexBatch]) -> CursorState:
        """Returns the cursor's state. The `pending` batches were pulled and not delivered."""
        return {
            "batches": self.batches,
            "samples": self.samples,
            "ended": self.ended,
            "origins": self.start_states,
            "pending": [(each.number, each.offset, each.size) for each in pending],
        }

    def restore(self, saved: CursorState) -> list[IndexBatch]:
        """Opens the cursor at a saved state, and returns the batches that were pending.

        The generators are left as they were.
        """
        at_iter, *at_first_pull = saved["origins"]
        with self.generators.preserved():
            self.generators.write(at_iter)
            self.open()
            if not at_first_pull:
                return []
            self.generators.write(at_first_pull[0])
            self.start_states = [*self.start_states, self.generators.read()]
            return self._replay(saved)

    def restore_other_rank(self, saved: CursorState) -> list[IndexBatch]:
        """Like `restore`, for another rank's state: skips as many batches as that one delivered."""
        epoch = {name: state for name, state in saved["origins"][-1].items() if name == "epoch"}
        with self.generators.preserved():
            self.generators.write(epoch)
            self.open()
            with contextlib.suppress(StopIteration):
                for _ in range(saved["batches"] - len(saved["pending"])):
                    self.pull()
        return []

    @abc.abstractmethod
    def _open(self) -> None:
        """Begins the pass."""

    @abc.abstractmethod
    def _next(self) -> tuple[Indices, int]:
        """Returns the next batch's indices, and how many samples they are."""

    @abc.abstractmethod
    def _replay(self, saved: CursorState) -> list[IndexBatch]:
        """Advances an open cursor to `saved`, and returns the batches that were pending."""


class EndlessCursor(Cursor):
    """The cursor for an `IterableDataset`, whose batches only say how many samples to take."""

    def __init__(self, batch_sampler: UserSampler) -> None:
        super().__init__(Generators())
        self._batch_sampler = batch_sampler

    def save(self, pending: Sequence[IndexBatch]) -> CursorState:
        return {"batches": 0, "origins": [{}], "pending": []}

    def _open(self) -> None:
        pass

    def _next(self) -> tuple[Indices, int]:
        if self._batch_sampler is None:
            return None, 1
        return range(self._batch_sampler.batch_size), self._batch_sampler.batch_size

    def _replay(self, saved: CursorState) -> list[IndexBatch]:
        return []
