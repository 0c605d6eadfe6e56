"""`ReadAhead`, a loader that can be saved while Accelerate holds batches that it has read ahead."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, TypedDict

import torch

from stoker import DataLoader
from stoker._types import Batch
from stoker.integrations import resume_points
from stoker.integrations.resume_points import ResumePoint
from stoker.loader import extension
from stoker.loader.extension import GeneratorStates


class ReadAheadState(TypedDict):
    """What a `ReadAhead` saves."""

    #: The resume point, and how often `next()` was called after it.
    bookmark: ResumePoint
    reads: int
    generators: GeneratorStates


class ReadAhead(DataLoader[Any]):
    """A loader that keeps a resume point from before the batches which Accelerate still holds."""

    #: How many batches are read for each step, one step before they are wanted.
    stride = 1
    #: How many batches Accelerate has taken in the latest pass.
    batches_taken = 0
    #: Where it was before the latest step's batches, and how often `next()` was called since.
    _resume_point: ResumePoint | Exception | None = None
    _reads_since = 0
    #: Whether `_resume_point` has been loaded, and its batches have yet to be read again.
    _is_loaded = False
    _resumed: tuple[Iterator[Batch], deque[Batch]] | None = None

    def __iter__(self) -> Any:
        if self._is_loaded:  # By `extension.reopen`.
            return super().__iter__()
        resumed = self._resumed
        self._resumed = None
        self.batches_taken = 0
        if resumed is None:
            self._resume_point = None
            self._reads_since = 0
            resumed = (super().__iter__(), deque())
        return self._follow(*resumed)

    def save(self, device: torch.device | None, *, is_ahead: bool) -> ReadAheadState:
        """Returns the state. `is_ahead` says that Accelerate still holds batches."""
        point = self._resume_point if is_ahead or self._is_loaded else None
        return {
            "bookmark": resume_points.usable(point or resume_points.take(self)),
            "reads": self._reads_since if point else 0,
            "generators": resume_points.generators([self], device).read(),
        }

    def load(self, saved: ReadAheadState, device: torch.device | None) -> None:
        """Loads a state. Workers start only in `catch_up`, to see later changes to the dataset."""
        resume_points.load(self, saved["bookmark"])
        self._resume_point = saved["bookmark"]
        self._reads_since = saved["reads"]
        self._is_loaded = True
        self._resumed = None
        resume_points.generators([self], device).write(saved["generators"])

    def catch_up(self, *, goes_on: bool) -> None:
        """Reads a loaded state's held batches again. The next pass `goes_on`, or is a new one."""
        if not self._is_loaded:
            return
        with resume_points.generators([self], None).preserved():
            try:
                iterator = extension.reopen(self)
            finally:
                self._is_loaded = False
            held = deque(itertools.islice(iterator, self._reads_since))
        self._resumed = (iterator, held) if goes_on else None

    def _follow(self, iterator: Iterator[Batch], held: deque[Batch]) -> Iterator[Batch]:
        while held:
            self.batches_taken += 1
            yield held.popleft()
        while True:
            if self._reads_since % self.stride == 0:
                self._resume_point = resume_points.take(self)
                self._reads_since = 0
            self._reads_since += 1
            try:
                held.append(next(iterator))
            except StopIteration:
                return
            self.batches_taken += 1
            yield held.pop()  # With no name for it here, its memory is free when the user's is.
