"""`Interceptor`, which collects the loaders that a script builds, and stops it before it trains."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch.multiprocessing
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import data

from stoker._types import AnyLoader, Batch, UserObject
from stoker.cli.file_guard import FileGuard
from stoker.cli.targets import users_frames

#: A look at a few batches, or Lightning's sanity check, takes fewer. A real pass takes more.
MAX_BATCHES = 8
#: With `--short-epochs`: the batches of a pass, and the steps after which the script is stopped.
SHORT_EPOCH = 2
MAX_SHORT_STEPS = 1000


class BuiltLoader(NamedTuple):
    """A loader, and the user's lines that were running when it was built, the innermost last."""

    loader: AnyLoader
    lines: list[tuple[str, int]]


class Interceptor:
    """Hooks into torch's `DataLoader`, optimisers and `spawn` for the rest of this process."""

    def __init__(
        self, guard: FileGuard, finish: Callable[[str], NoReturn], *, has_short_epochs: bool
    ) -> None:
        """`finish` is given a sentence on why the script was stopped, and ends the process."""
        self.built: list[BuiltLoader] = []
        #: False while the doctor itself builds and iterates loaders.
        self.is_active = True
        self._guard = guard
        self._finish = finish
        self._has_short_epochs = has_short_epochs
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._batches = 0
        self._steps = 0

    def install(self) -> None:
        """Sets the hooks."""
        kind: Any = data.DataLoader
        initialize = kind.__init__
        iterate = kind.__iter__

        @functools.wraps(initialize)
        def initialize_and_collect(loader: AnyLoader, *arguments: Any, **keywords: Any) -> None:
            initialize(loader, *arguments, **keywords)
            # Stoker checks options by building a loader over a bare `Dataset`.
            if self.is_active and type(loader.dataset) is not data.Dataset:
                lines = [
                    (f.filename, f.lineno or 0) for f in users_frames(traceback.extract_stack())
                ]
                self.built.append(BuiltLoader(loader, lines))

        @functools.wraps(iterate)
        def iterate_and_count(loader: AnyLoader) -> Iterator[Batch]:
            iterator: Iterator[Batch] = iterate(loader)
            return _CountingIterator(iterator, self._before_batch) if self.is_active else iterator

        kind.__init__ = initialize_and_collect
        kind.__iter__ = iterate_and_count
        register_optimizer_step_pre_hook(self._before_step)
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            module.start_processes = self._start_processes  # type: ignore[attr-defined]

    def _before_batch(self, taken: int) -> None:
        """`taken` is how many batches this pass has given."""
        if not self._has_short_epochs:
            if taken >= MAX_BATCHES:
                self._stop(f"once it had taken {MAX_BATCHES} batches from a loader")
        elif taken >= SHORT_EPOCH:
            self._guard.protects_new_files = True
            raise StopIteration
        self._batches += 1
        if self._batches > MAX_SHORT_STEPS:
            self._stop(f"after {MAX_SHORT_STEPS:,} batches")

    def _before_step(self, *_: UserObject) -> None:
        self._guard.protects_new_files = True
        self._steps += 1
        if not self._has_short_epochs:
            self._stop("before its first optimiser step")
        elif self._steps > MAX_SHORT_STEPS:
            self._stop(f"after {MAX_SHORT_STEPS:,} optimiser steps")

    def _start_processes(
        self, fn: Any, args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any
    ) -> None:
        """Runs a single rank in this process. Several would be beyond the reach of the hooks."""
        if nprocs == 1:
            fn(0, *args)
        else:
            self._stop(f"before it started {nprocs} processes (have it run on one device)")

    def _stop(self, when: str) -> None:
        if os.getpid() != self._pid:
            if data.get_worker_info() is None:
                os._exit(1)  # A process that the script has forked must not train either.
            return
        # Any other thread of the script that gets this far waits here until the process ends.
        with self._lock:
            if self.is_active:
                frames = users_frames(traceback.extract_stack())
                where = f" at {location(frames[-1].filename, frames[-1].lineno)}" if frames else ""
                self._finish(f"The doctor stopped the script{where}, {when}.")


class _CountingIterator:
    """A loader's iterator, which calls `before_batch` with the number of batches so far."""

    def __init__(self, iterator: Iterator[Batch], before_batch: Callable[[int], None]) -> None:
        self._iterator = iterator
        self._before_batch = before_batch
        self._taken = 0

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        self._before_batch(self._taken)
        self._taken += 1
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> UserObject:
        return getattr(vars(self)["_iterator"], name)


def location(path: str, line: int | None) -> str:
    """Returns `FILE:LINE`, with the file's name alone."""
    return f"{os.path.basename(path)}:{line}"
