"""What the loader, the scheduler and the executors agree on."""

import abc
from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.transport.pool import Pool
from stoker.transport.sender import Sender


@dataclass(slots=True)
class Task:
    number: int
    worker: int
    indices: Any
    #: Plain data that goes to the shift with them.
    terms: Any = None


@dataclass(slots=True)
class Success:
    value: Any


@dataclass(slots=True)
class Failure:
    error: BaseException


@dataclass(slots=True)
class StreamEnd:
    """The worker's stream has no more batches."""


Outcome = Success | Failure | StreamEnd


@dataclass(slots=True)
class Result:
    """The answer to one task. A living worker answers each task that it keeps, in order."""

    number: int
    worker: int
    outcome: Outcome
    report: Any = None


@dataclass(slots=True)
class WorkerStatus:
    """What a worker is doing, or was doing when it died."""

    worker: int
    pid: int
    #: None between tasks.
    task: int | None
    #: Of the sample in hand, in its batch. None if it is at work on the batch as a whole.
    place: int | None
    stack: str
    #: Such as " on Ray node …", if it is not on this machine.
    where: str = ""


@dataclass(slots=True)
class WorkerExit:
    status: WorkerStatus
    #: Negative for a signal, and None if it is not known.
    exit_code: int | None
    #: Whether its own code raised `SystemExit`.
    deliberate: bool = False
    #: If its machine or its supervisor went, and not the worker alone: what is known of that.
    loss: str | None = None
    #: Whether it was not forked, and ended of itself while it imported the main script.
    import_failed: bool = False


class ProducerProtocol(Protocol):
    """One worker's part in an epoch."""

    def fetch(self, indices: Any, terms: Any) -> Any:
        """A task's batch. `StopIteration` means that the worker's stream has ended."""

    def prefetch(self, indices: Any, terms: Any) -> None:
        """This very object will be given to `fetch` later. Any thread may call this."""

    def report(self) -> Any:
        """What goes with the outcome of the last `fetch`."""

    def next_epoch(self) -> None:
        """Called where one shift serves for several epochs."""


class WorkerSpecProtocol(Protocol):
    """What a worker process is to do. It is inherited by fork, or pickled."""

    #: Whether its shifts want to `prefetch`.
    looks_ahead: bool

    def set_up(self, worker: int, pool: Sender, board: MutableSequence[int]) -> None:
        """Called once, before anything else. `board[0]` is for the place of the sample in hand."""

    def shift(self, briefing: Any) -> ProducerProtocol:
        """Called at the start of each epoch; for the first, with None."""


class Executor(Protocol):
    def submit(self, task: Task) -> None:
        """Give a task to its worker, without waiting for the worker."""

    def withdraw(self, worker: int) -> int | None:
        """Take back the oldest task that the worker has not begun, and return its number."""

    def next_epoch(self, briefing: Any) -> None:
        """Tell persistent workers, which are idle, that another epoch begins."""

    def replace(self, worker: int, job: WorkerSpecProtocol) -> None:
        """Start a worker in place of one whose `WorkerExit` was collected. It has no tasks."""

    def wait(self, timeout: float | None) -> bool:
        """Block until `collect` may have news; False on timeout. Safe to interrupt."""

    def collect(self) -> list[Result | WorkerExit]:
        """The news since the last call."""

    def look(self, worker: int) -> WorkerStatus:
        """See what a living worker is doing, without disturbing it."""

    def memory(self) -> list[int]:
        """The private bytes of each worker process."""

    def close(self) -> None:
        """Stop the workers, and return when they are gone."""


class RemoteBackend(abc.ABC):
    """What `executor=` takes: somewhere else to run worker processes."""

    #: For `explain()`.
    _name: str

    @abc.abstractmethod
    def _start(self, job: Any, workers: int, pool: Pool) -> Executor:
        """Start workers, whose batches are to arrive in `pool`."""

    @abc.abstractmethod
    def _rest(self) -> None:
        """Give back what is held between epochs, unless another loader is using it."""


def attempt(shift: ProducerProtocol, indices: Any, terms: Any) -> Outcome:
    try:
        return Success(shift.fetch(indices, terms))
    except StopIteration:
        return StreamEnd()
    except Exception as error:
        return Failure(error)
