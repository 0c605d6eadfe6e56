"""`SamplerCursor`, for a sampler that has to be iterated as torch iterates it."""

import array
import contextlib
import copy
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Sequence, Sized
from pathlib import PurePath

import numpy as np
import torch

from stoker import _torch
from stoker._types import Index, Indices, PlainData, UserSampler
from stoker.diagnostics.errors import StateError
from stoker.objects.serialization import from_plain, to_plain
from stoker.objects.stateful import get_state, is_stateful, set_exhausted_state, set_state
from stoker.randomness.generators import Generators, GeneratorStates, global_generators
from stoker.sampling import builtin, samplers
from stoker.sampling.cursor import Cursor, CursorState, IndexBatch
from stoker.sampling.sampler_info import SamplerInfo

# What `state_dict` gave for the "sampler" and for its "iterator".
_OwnStates = dict[str, PlainData]


class SamplerCursor(Cursor):
    """The cursor for any sampler that is not one of torch's own.

    If the sampler or its iterator has a `state_dict`, that is saved. Otherwise the sampler is
    replayed on resume, and checked against a hash of its indices.
    """

    is_builtin = False

    def __init__(
        self,
        sampler_info: SamplerInfo,
        sampler: UserSampler,
        generators: Generators,
        *,
        batched: bool,
        seed: int | None,
    ) -> None:
        """With a `seed`, the sampler gets private states of the global generators."""
        super().__init__(generators)
        self._batch_sampler = builtin.split(sampler_info.sampler).batch_sampler
        self._has_other_ranks = sampler_info.world_size > 1
        self._sampler = sampler
        self._batched = batched
        self._seed = seed
        #: The sampler's own state before the epoch, from which another rank can replay it.
        self._initial_state: list[PlainData] = []
        self._batches: Iterator[Indices] = iter(())
        self._iterator: Iterator[Indices] | None = None
        self._hash = 0
        #: Whether the sampler has run out inside a short batch.
        self._is_drained = False
        self._private_states: GeneratorStates | None = None
        #: The sampler's and its iterator's own states, while `state_dict` cannot be called on them.
        self._frozen_states: _OwnStates | Exception | None = None

    def close(self) -> None:
        try:
            self._frozen_states = self._own_states()
        except Exception as error:
            self._frozen_states = error.with_traceback(None)
        self._batches = iter(())
        self._iterator = None

    def uses_state_dict(self) -> bool:
        return is_stateful(self._sampler) or is_stateful(self._iterator)

    def save(self, pending: Sequence[IndexBatch]) -> CursorState:
        saved = super().save(pending)
        if not (own_states := self._own_states()):
            saved["hash"] = self._hash
            return saved
        saved["answers"] = own_states
        saved["first"] = self._initial_state
        saved["private"] = self._private_states
        saved["indices"] = to_plain([index_batch.indices for index_batch in pending])
        saved["ended"] = self.ended or self._is_drained
        return saved

    def restore_other_rank(self, saved: CursorState) -> list[IndexBatch]:
        with self.generators.preserved():
            for state in saved.get("first", ()):
                set_exhausted_state(self._sampler, state)
        return super().restore_other_rank(saved)

    def restore(self, saved: CursorState) -> list[IndexBatch]:
        if "answers" not in saved:
            return super().restore(saved)
        own_states = saved["answers"]
        if "sampler" in own_states and not is_stateful(self._sampler):
            raise StateError(f"the state has a sampler's own, and {self._name} takes none")
        # Until a generator function is first pulled, its state is that of the end of its last pass.
        may_be_spent = saved["ended"] or len(saved["origins"]) == 1
        with self.generators.preserved(), self._own_generators():
            if "sampler" in own_states:
                (set_exhausted_state if may_be_spent else set_state)(
                    self._sampler, own_states["sampler"]
                )
            if not saved["ended"]:
                self._resume_iterator(own_states, saved["origins"])
        # A generator function takes its state up only at the next pull.
        self._frozen_states = own_states
        self._private_states = saved["private"]
        self.start_states = [*saved["origins"]]
        self.batches = saved["batches"]
        self.samples = saved["samples"]
        self.ended = saved["ended"]
        self._initial_state = saved["first"]
        pairs = zip(saved["pending"], from_plain(saved["indices"]), strict=True)
        return [
            IndexBatch(number, offset, size, indices) for (number, offset, size), indices in pairs
        ]

    def _resume_iterator(self, own_states: _OwnStates, start_states: list[GeneratorStates]) -> None:
        """Opens the sampler with its original draws, as loading its state may replay it."""
        self.generators.write(start_states[0 if self._batch_sampler is None else -1])
        self._iterate(at_once=len(start_states) > 1)
        self.generators.write(start_states[-1])
        if "iterator" in own_states:
            set_state(self._iterator, own_states["iterator"])
        elif self._iterator is self._sampler:  # Its `__iter__` may have rewound it.
            set_state(self._iterator, own_states["sampler"])

    @property
    def _name(self) -> str:
        return type(self._sampler).__name__

    def _own_states(self) -> _OwnStates:
        if isinstance(self._frozen_states, Exception):
            raise self._frozen_states
        if self._frozen_states is not None:
            return self._frozen_states
        candidates = {"sampler": self._sampler, "iterator": self._iterator}
        if self._iterator is self._sampler:
            del candidates["iterator"]
        return {name: get_state(obj) for name, obj in candidates.items() if is_stateful(obj)}

    def _open(self) -> None:
        if self._has_other_ranks and is_stateful(self._sampler):
            with contextlib.suppress(Exception):  # A run that never saves must not fail for this.
                self._initial_state = [get_state(self._sampler)]
        with self._own_generators():
            self._iterate(at_once=False)

    def _iterate(self, *, at_once: bool) -> None:
        self._iterator = None
        if self._batch_sampler is None:
            self._batches = self._open_sampler()
        else:
            # Once it has been given its state, no further iter() may rewind it.
            self._batches = self._batches_of(
                map(next, itertools.repeat(self._open_sampler())) if at_once else None
            )

    def _open_sampler(self) -> Iterator[Indices]:
        is_subset = builtin.is_subset(self._sampler)
        self._iterator = (samplers.shuffled_subset if is_subset else iter)(self._sampler)
        return self._iterator

    def _batches_of(self, indices: Iterator[Indices] | None) -> Iterator[list[Index]]:
        batch_sampler = self._batch_sampler
        indices = self._open_sampler() if indices is None else indices
        if not _torch.SLICES_BATCHES:
            indices = map(next, itertools.repeat(indices))
            while not self._is_drained:
                batch = list(itertools.islice(indices, size := batch_sampler.batch_size))
                self._is_drained = len(batch) < size
                if batch and not (self._is_drained and batch_sampler.drop_last):
                    yield batch
        elif batch_sampler.drop_last:
            # Not islice, whose iter() for each batch restarts a sampler that is its own iterator.
            yield from map(list, zip(*[indices] * batch_sampler.batch_size, strict=False))
        else:
            while batch := list(itertools.islice(indices, batch_sampler.batch_size)):
                self._is_drained = len(batch) < batch_sampler.batch_size
                yield batch

    def _next(self) -> tuple[Indices, int]:
        if self._seed is None:
            indices = next(self._batches)
        else:
            with self._own_generators():
                indices = next(self._batches)
                if self._batched and isinstance(indices, Iterator):
                    indices = list(indices)
        self._frozen_states = None
        with contextlib.suppress(Exception):  # An index may be any object.
            self._hash = _hash(indices if self._batched else [indices], self._hash)
        return indices, len(indices) if self._batched and isinstance(indices, Sized) else 1

    def _replay(self, saved: CursorState) -> list[IndexBatch]:
        wanted = {number for number, _, _ in saved["pending"]}
        index_batches = []
        # One more pull lets a sampler that had ended run its last lines.
        pulls = saved["batches"] + 1 if saved["ended"] else saved["batches"]
        with contextlib.suppress(StopIteration):
            for _ in range(pulls):
                if (index_batch := self.pull()).number in wanted:
                    index_batches.append(detached(index_batch))
        reached = self.batches, self.samples, self._hash
        if reached != (saved["batches"], saved["samples"], saved.get("hash")):
            raise StateError(
                f"the sampler, a {self._name}, gave other indices in its first {saved['batches']} "
                "batches than when the state was saved. Construct it as it was then, or give it "
                "state_dict() and load_state_dict(). If it draws as it goes, pass seed=0 (or any "
                "number) to stoker.DataLoader."
            )
        return index_batches

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Under `seed=`, swaps the sampler's private states into the global generators."""
        if self._seed is None:
            yield
            return
        generators = global_generators()
        with generators.preserved():
            if self._private_states is None:
                generators.seed(self._seed)
            else:
                generators.write(self._private_states)
            try:
                yield
            finally:
                self._private_states = generators.read()


def detached(index_batch: IndexBatch) -> IndexBatch:
    """Returns a batch with a copy of its indices, since a batch sampler may refill one list."""
    indices = index_batch.indices
    if type(indices) is torch.Tensor:
        return index_batch._replace(indices=indices.clone())
    if isinstance(indices, list | dict | np.ndarray | array.array):
        return index_batch._replace(indices=copy.copy(indices))
    return index_batch


def _hash(indices: Indices, running: int) -> int:
    """Extends a hash of indices that is the same in every process, unlike Python's own."""
    if isinstance(indices, torch.Tensor | np.ndarray | np.generic):
        indices = indices.tolist()
    if dataclasses.is_dataclass(indices):
        indices = [getattr(indices, field.name) for field in dataclasses.fields(indices)]
    if isinstance(indices, set | frozenset):
        indices = sorted(indices)
    if isinstance(indices, dict):
        indices = list(indices.values())
    if not isinstance(indices, list | tuple):
        is_plain = isinstance(indices, int | float | str | bytes | range | slice | PurePath)
        return zlib.crc32(ascii(indices if is_plain else type(indices).__name__).encode(), running)
    try:
        return zlib.crc32(array.array("q", indices), running)
    except (TypeError, OverflowError, ValueError):
        for member in indices:
            running = _hash(member, running)
        return running
