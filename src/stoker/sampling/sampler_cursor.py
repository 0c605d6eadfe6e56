"""The cursor for any other sampler, which is iterated as torch iterates it."""

import array
import contextlib
import copy
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Sequence, Sized
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker.diagnostics.errors import StateError
from stoker.objects.serialization import from_plain, to_plain
from stoker.objects.stateful import get_state, is_stateful, set_exhausted_state, set_state
from stoker.randomness.generators import Generators, States, global_generators
from stoker.sampling import builtin, samplers
from stoker.sampling.cursor import Cursor, IndexBatch, Saved
from stoker.sampling.sampler_info import SamplerInfo


class SamplerCursor(Cursor):
    """A sampler or iterator that has a `state_dict` is asked. Any other is replayed and checked."""

    is_builtin = False

    def __init__(
        self,
        sampler_info: SamplerInfo,
        sampler: Any,
        generators: Generators,
        *,
        batched: bool,
        seed: int | None,
    ) -> None:
        """With a `seed`, the sampler has global generators of its own."""
        super().__init__(generators)
        self._batcher, self._has_peers = (
            builtin.split(sampler_info.sampler)[0],
            sampler_info.world > 1,
        )
        self._sampler, self._batched, self._seed = sampler, batched, seed
        #: The sampler's own state before the epoch, from which another rank can replay it.
        self._first: list[Any] = []
        self._batches: Iterator[Any] = iter(())
        self._iterator: Iterator[Any] | None = None
        self._hash = 0
        #: Whether the sampler has run out inside a short batch.
        self._is_drained = False
        self._private: States | None = None
        #: What the sampler and its iterator answered, for as long as they cannot be asked.
        self._answers: Saved | Exception | None = None

    def close(self) -> None:
        try:
            self._answers = self._ask()
        except Exception as error:
            self._answers = error.with_traceback(None)
        self._batches, self._iterator = iter(()), None

    def is_asked(self) -> bool:
        return is_stateful(self._sampler) or is_stateful(self._iterator)

    def save(self, pending: Sequence[IndexBatch]) -> Saved:
        saved = super().save(pending)
        if not (answers := self._ask()):
            return saved | {"hash": self._hash}
        indices = to_plain([index_batch.indices for index_batch in pending])
        own = {"answers": answers, "first": self._first, "private": self._private}
        return saved | own | {"indices": indices, "ended": self.ended or self._is_drained}

    def restore_other_rank(self, saved: Saved) -> list[IndexBatch]:
        with self.generators.preserved():
            for state in saved.get("first", ()):
                set_exhausted_state(self._sampler, state)
        return super().restore_other_rank(saved)

    def restore(self, saved: Saved) -> list[IndexBatch]:
        if "answers" not in saved:
            return super().restore(saved)
        answers = saved["answers"]
        if "sampler" in answers and not is_stateful(self._sampler):
            raise StateError(f"the state has a sampler's own, and {self._name} takes none")
        # Until a generator function is first pulled, its state is that of the end of its last pass.
        may_be_spent = saved["ended"] or len(saved["origins"]) == 1
        with self.generators.preserved(), self._own_generators():
            if "sampler" in answers:
                (set_exhausted_state if may_be_spent else set_state)(
                    self._sampler, answers["sampler"]
                )
            if not saved["ended"]:
                self._take_up(answers, saved["origins"])
        # A generator function takes its state up only at the next pull.
        self._answers, self._private, self.origins = answers, saved["private"], [*saved["origins"]]
        self.batches, self.samples, self.ended = saved["batches"], saved["samples"], saved["ended"]
        self._first = saved["first"]
        pairs = zip(saved["pending"], from_plain(saved["indices"]), strict=True)
        return [IndexBatch(*place, indices) for place, indices in pairs]  # type: ignore[call-arg]

    def _take_up(self, answers: Saved, origins: list[States]) -> None:
        """An iterator may find its place by replaying, and then draws what it drew at first."""
        self.generators.write(origins[0 if self._batcher is None else -1])
        self._iterate(at_once=len(origins) > 1)
        self.generators.write(origins[-1])
        if "iterator" in answers:
            set_state(self._iterator, answers["iterator"])
        elif self._iterator is self._sampler:  # Its `__iter__` may have rewound it.
            set_state(self._iterator, answers["sampler"])

    @property
    def _name(self) -> str:
        return type(self._sampler).__name__

    def _ask(self) -> Saved:
        if isinstance(self._answers, Exception):
            raise self._answers
        if self._answers is not None:
            return self._answers
        asked = {"sampler": self._sampler, "iterator": self._iterator}
        if self._iterator is self._sampler:
            del asked["iterator"]
        return {name: get_state(obj) for name, obj in asked.items() if is_stateful(obj)}

    def _open(self) -> None:
        if self._has_peers and is_stateful(self._sampler):
            with contextlib.suppress(Exception):  # A run that never saves must not fail for this.
                self._first = [get_state(self._sampler)]
        with self._own_generators():
            self._iterate(at_once=False)

    def _iterate(self, *, at_once: bool) -> None:
        self._iterator = None
        if self._batcher is None:
            self._batches = self._singles()
        else:
            # Once it has been given its state, no further iter() may rewind it.
            self._batches = self._lists(
                map(next, itertools.repeat(self._singles())) if at_once else None
            )

    def _singles(self) -> Iterator[Any]:
        is_subset = builtin.is_subset(self._sampler)
        self._iterator = (samplers.shuffled_subset if is_subset else iter)(self._sampler)
        return self._iterator

    def _lists(self, singles: Iterator[Any] | None) -> Iterator[list[Any]]:
        batcher, singles = self._batcher, self._singles() if singles is None else singles
        if not _torch.SLICES_BATCHES:
            singles = map(next, itertools.repeat(singles))
            while not self._is_drained:
                batch = list(itertools.islice(singles, size := batcher.batch_size))
                self._is_drained = len(batch) < size
                if batch and not (self._is_drained and batcher.drop_last):
                    yield batch
        elif batcher.drop_last:
            # Not islice, whose iter() for each batch restarts a sampler that is its own iterator.
            yield from map(list, zip(*[singles] * batcher.batch_size, strict=False))
        else:
            while batch := list(itertools.islice(singles, batcher.batch_size)):
                self._is_drained = len(batch) < batcher.batch_size
                yield batch

    def _next(self) -> tuple[Any, int]:
        if self._seed is None:
            indices = next(self._batches)
        else:
            with self._own_generators():
                indices = next(self._batches)
                if self._batched and isinstance(indices, Iterator):
                    indices = list(indices)
        self._answers = None
        with contextlib.suppress(Exception):  # An index may be any object.
            self._hash = _hash(indices if self._batched else [indices], self._hash)
        return indices, len(indices) if self._batched and isinstance(indices, Sized) else 1

    def _replay(self, saved: Saved) -> list[IndexBatch]:
        wanted, index_batches = {number for number, _, _ in saved["pending"]}, []
        with contextlib.suppress(StopIteration):
            for _ in range(saved["batches"] + saved["ended"]):
                if (index_batch := self.pull()).number in wanted:
                    index_batches.append(detached(index_batch))
        reached = self.batches, self.samples, self._hash
        if reached != (saved["batches"], saved["samples"], saved.get("hash")):
            raise StateError(
                f"the sampler, a {self._name}, gave other indices in its first {saved['batches']} "
                "batches than when the state was saved. Construct it as it was then, or give it "
                "state_dict() and load_state_dict(). If it draws as it goes, pass seed=."
            )
        return index_batches

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        if self._seed is None:
            yield
            return
        generators = global_generators()
        with generators.preserved():
            if self._private is None:
                generators.seed(self._seed)
            else:
                generators.write(self._private)
            try:
                yield
            finally:
                self._private = generators.read()


def detached(index_batch: IndexBatch) -> IndexBatch:
    """A ticket that can be kept, although a batch sampler may refill the same list."""
    indices = index_batch.indices
    if type(indices) is torch.Tensor:
        return index_batch._replace(indices=indices.clone())
    if isinstance(indices, list | dict | np.ndarray | array.array):
        return index_batch._replace(indices=copy.copy(indices))
    return index_batch


def _hash(indices: Any, running: int) -> int:
    """The same in every process, which `hash` and most objects' `repr` are not."""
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
