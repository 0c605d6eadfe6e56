"""A loader that can be saved while Accelerate holds batches that it has not handed on."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from stoker.checkpoint.state_format import State
from stoker.integrations import resume_points
from stoker.loader.dataloader import DataLoader


class ReadAhead(DataLoader[Any]):
    #: How many batches are read for each step, one step before they are wanted.
    stride = 1
    #: How many batches Accelerate has taken in the latest pass.
    given = 0
    #: Where it was before the latest step's batches, and how often `next()` was called since.
    _behind: State | Exception | None = None
    _reads = 0
    #: Whether `_behind` has been loaded, and its batches have yet to be read again.
    _is_loaded = False
    _resumed: tuple[Iterator[Any], deque[Any]] | None = None

    def __iter__(self) -> Any:
        if self._is_loaded:  # By `resume_points.reopen`.
            return super().__iter__()
        resumed, self._resumed = self._resumed, None
        self.given = 0
        if resumed is None:
            self._behind, self._reads, resumed = None, 0, (super().__iter__(), deque())
        return self._follow(*resumed)

    def save(self, device: torch.device | None, *, is_ahead: bool) -> State:
        behind = self._behind if is_ahead or self._is_loaded else None
        return {
            "bookmark": resume_points.usable(behind or resume_points.take(self)),
            "reads": self._reads if behind else 0,
            "generators": resume_points.generators([self], device).read(),
        }

    def load(self, saved: State, device: torch.device | None) -> None:
        """Workers start only in `catch_up`, so that they see what the loop does to the dataset."""
        resume_points.load(self, saved["bookmark"])
        self._behind, self._reads, self._is_loaded = saved["bookmark"], saved["reads"], True
        self._resumed = None
        resume_points.generators([self], device).write(saved["generators"])

    def catch_up(self, *, goes_on: bool) -> None:
        """If a state was loaded, become what its loader was. The next pass `goes_on`, or is new."""
        if not self._is_loaded:
            return
        with resume_points.generators([self], None).preserved():
            try:
                iterator = resume_points.reopen(self)
            finally:
                self._is_loaded = False
            held = deque(itertools.islice(iterator, self._reads))
        self._resumed = (iterator, held) if goes_on else None

    def _follow(self, iterator: Iterator[Any], held: deque[Any]) -> Iterator[Any]:
        while held:
            self.given += 1
            yield held.popleft()
        while True:
            if self._reads % self.stride == 0:
                self._behind, self._reads = resume_points.take(self), 0
            self._reads += 1
            try:
                held.append(next(iterator))
            except StopIteration:
                return
            self.given += 1
            yield held.pop()  # With no name for it here, its memory is free when the user's is.
