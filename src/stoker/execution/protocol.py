"""What the loader, the scheduler and the executors agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.transport.sender import Sender

#: Makes a task's batch from its indices. `StopIteration` means that the worker's stream has ended.
Fetch = Callable[[Any], Any]


@dataclass(slots=True)
class Task:
    number: int
    worker: int
    indices: Any


@dataclass(slots=True)
class Batch:
    value: Any


@dataclass(slots=True)
class Failure:
    error: BaseException


@dataclass(slots=True)
class End:
    """The worker's stream has no more batches."""


Outcome = Batch | Failure | End


@dataclass(slots=True)
class Result:
    """The answer to one task. A living worker answers each of its tasks once, in order."""

    number: int
    outcome: Outcome


@dataclass(slots=True)
class Death:
    worker: int
    error: Exception


class Executor(Protocol):
    def submit(self, task: Task) -> None:
        """Give a task to its worker, without waiting for the worker."""

    def next_epoch(self, shared_seed: int | None) -> None:
        """Tell persistent workers, which are idle, that another epoch begins."""

    def wait(self, timeout: float | None) -> bool:
        """Block until `collect` may have news; False on timeout. Safe to interrupt."""

    def collect(self) -> list[Result | Death]:
        """The news since the last call."""

    def close(self) -> None:
        """Stop the workers, and return when they are gone."""


class Job(Protocol):
    """What a worker process is to do. It is inherited by fork, or pickled."""

    def set_up(self, worker: int, pool: Sender) -> None:
        """Called once, before anything else."""

    def fetcher(self, pool: Sender) -> Fetch:
        """Called at the start of each epoch."""

    def reseed(self, shared_seed: int | None) -> None:
        """Called before `fetcher` in each epoch but the first."""


def attempt(fetch: Fetch, indices: Any) -> Outcome:
    try:
        return Batch(fetch(indices))
    except StopIteration:
        return End()
    except Exception as error:
        return Failure(error)
