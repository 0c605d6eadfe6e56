"""One pass over a sampler, which can be saved and taken up again."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker.randomness.generators import Generators, States
from stoker.sampling.orders import Block

Saved = dict[str, Any]


class IndexArray:
    """A batch of indices that torch would give as a list of Python ints."""

    __slots__ = ("array",)

    def __init__(self, array: Block) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)


def to_user_indices(indices: Any) -> Any:
    """What user code may see of a ticket's indices."""
    return indices.array.tolist() if type(indices) is IndexArray else indices


class IndexBatch(NamedTuple):
    """One batch of indices, with the numbers of batches and of samples that came before it."""

    number: int
    offset: int
    size: int
    indices: Any


class Cursor(abc.ABC):
    """By default it is taken up again by replaying the sampler from the same generator states."""

    #: The position over all ranks of the first sample. Only `seed=` can begin later.
    start = 0
    #: Whether it runs none of the user's code.
    is_builtin = True

    def __init__(self, generators: Generators) -> None:
        #: What the order depends on, which may include the sampler's epoch.
        self.generators = generators
        self.batches = self.samples = 0
        self.ended = False
        #: Their states at `iter()` and at the first pull. A sampler may draw at either.
        self.origins: list[States] = []
        #: During a pull, and so after an interrupted one: the attributes and generators before it.
        self.before_pull: tuple[dict[str, Any], States] | None = None

    def open(self) -> None:
        """Stand in for `iter(sampler)`."""
        self.origins = [self.generators.read()]
        self._open()

    def pull(self, pending: dict[int, IndexBatch] | None = None) -> IndexBatch:
        """The next ticket. It is counted and added to `pending` in one step, or not at all."""
        states = self.generators.read()
        self.before_pull = vars(self).copy(), states
        if len(self.origins) == 1:
            self.origins = [*self.origins, states]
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

    def with_attributes(self, attributes: dict[str, Any]) -> "Cursor":
        """A cursor as this one was when `attributes` were copied from it."""
        cursor = object.__new__(type(self))
        vars(cursor).update(attributes)
        return cursor

    def is_asked(self) -> bool:
        """Whether `save` calls the sampler's own `state_dict`, which knows of no earlier moment."""
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of the user's iterator. `save` still works."""

    def save(self, pending: Sequence[IndexBatch]) -> Saved:
        """`pending` have been pulled, and not delivered."""
        return {
            "batches": self.batches,
            "samples": self.samples,
            "ended": self.ended,
            "origins": self.origins,
            "pending": [index_batch[:3] for index_batch in pending],
        }

    def restore(self, saved: Saved) -> list[IndexBatch]:
        """In place of `open`. Returns the pending tickets, and leaves no trace in a generator."""
        first, *second = saved["origins"]
        with self.generators.preserved():
            self.generators.write(first)
            self.open()
            if not second:
                return []
            self.generators.write(second[0])
            self.origins = [*self.origins, self.generators.read()]
            return self._replay(saved)

    def restore_other_rank(self, saved: Saved) -> list[IndexBatch]:
        """Like `restore`, for another rank's cursor: pass over as many batches as it delivered."""
        epoch = {name: state for name, state in saved["origins"][-1].items() if name == "epoch"}
        with self.generators.preserved():
            self.generators.write(epoch)
            self.open()
            try:
                for _ in range(saved["batches"] - len(saved["pending"])):
                    self.pull()
            except StopIteration:
                pass
        return []

    @abc.abstractmethod
    def _open(self) -> None: ...

    @abc.abstractmethod
    def _next(self) -> tuple[Any, int]:
        """Indices, and how many samples they are."""

    @abc.abstractmethod
    def _replay(self, saved: Saved) -> list[IndexBatch]:
        """Go on to where `saved` had got."""


class EndlessCursor(Cursor):
    """For a stream, whose tickets only say how many samples to take."""

    def __init__(self, batcher: Any) -> None:
        super().__init__(Generators())
        self._batcher = batcher

    def save(self, pending: Sequence[IndexBatch]) -> Saved:
        return {"batches": 0, "origins": [{}], "pending": []}

    def _open(self) -> None:
        pass

    def _next(self) -> tuple[Any, int]:
        if self._batcher is None:
            return None, 1
        return range(self._batcher.batch_size), self._batcher.batch_size

    def _replay(self, saved: Saved) -> list[IndexBatch]:
        return []
