"""The types that the worker pool, the scheduler and the executors agree on."""

import abc
from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from stoker._types import Batch, Indices
from stoker.transport.pool import Pool
from stoker.transport.sender import Sender

# Values that an executor only carries. `fetching` has their real types.
OpaqueOptions: TypeAlias = Any
OpaqueReport: TypeAlias = Any
OpaqueEpochConfig: TypeAlias = Any


@dataclass(slots=True)
class Task:
    """One batch that a worker is to make."""

    number: int
    worker: int
    indices: Indices
    #: Plain data that the producer is given along with the indices.
    options: OpaqueOptions = None


@dataclass(slots=True)
class Success:
    """The outcome of a task that gave a batch."""

    batch: Batch


@dataclass(slots=True)
class Failure:
    """The outcome of a task that raised an error."""

    error: BaseException


@dataclass(slots=True)
class StreamEnd:
    """The outcome of a task whose worker's stream has no more batches."""


Outcome = Success | Failure | StreamEnd


@dataclass(slots=True)
class Result:
    """The answer to one task. A living worker answers each task that it keeps, in order."""

    number: int
    worker: int
    outcome: Outcome
    report: OpaqueReport = None


@dataclass(slots=True)
class WorkerStatus:
    """What a worker is doing, or was doing when it died."""

    worker: int
    pid: int
    #: The number of the current task, or None between tasks.
    task: int | None
    #: The current sample's position in its batch, or None during work on the whole batch.
    position: int | None
    stack: str
    #: Such as " on Ray node …", if it is not on this machine.
    location: str = ""


@dataclass(slots=True)
class WorkerExit:
    """The event that a worker process has ended without being asked to."""

    status: WorkerStatus
    #: Negative for a signal, and None if it is not known.
    exit_code: int | None
    #: Whether its own code raised `SystemExit`.
    is_deliberate: bool = False
    #: What is known of the cause, if the worker's machine or supervisor went with it.
    node_loss: str | None = None
    #: Whether it was not forked, and ended of itself while it imported the main script.
    import_failed: bool = False


class ProducerProtocol(Protocol):
    """What an executor needs of the object that makes one worker's batches in an epoch."""

    def fetch(self, indices: Indices, options: OpaqueOptions) -> Batch:
        """Makes a task's batch. `StopIteration` means that the worker's stream has ended."""

    def prefetch(self, indices: Indices, options: OpaqueOptions) -> None:
        """Announces indices that `fetch` will be given later. Any thread may call this."""

    def report(self) -> OpaqueReport:
        """Returns what is sent along with the outcome of the last `fetch`."""

    def next_epoch(self) -> None:
        """Begins another epoch, where one producer serves for several."""


class WorkerSpecProtocol(Protocol):
    """The description of a worker process's work. It is inherited by fork, or pickled."""

    #: Whether the producers are to be shown waiting tasks through `prefetch`.
    reads_ahead: bool

    def set_up(self, worker: int, pool: Sender, status: MutableSequence[int]) -> None:
        """Prepares the process, once. `status[0]` is to show the current sample's position."""

    def begin_epoch(self, epoch_config: OpaqueEpochConfig) -> ProducerProtocol:
        """Returns the producer for an epoch. For the first epoch, the argument is None."""


class Executor(Protocol):
    """A set of workers that run tasks: threads, local processes or Ray actors."""

    def submit(self, task: Task) -> None:
        """Gives a task to its worker, without waiting for the worker."""

    def withdraw(self, worker: int) -> int | None:
        """Takes back the oldest task that the worker has not begun, and returns its number."""

    def next_epoch(self, epoch_config: OpaqueEpochConfig) -> None:
        """Tells persistent workers, which are idle, that another epoch begins."""

    def replace(self, worker: int, spec: WorkerSpecProtocol) -> None:
        """Starts a worker in place of one whose `WorkerExit` was collected. It has no tasks."""

    def wait(self, timeout: float | None) -> bool:
        """Blocks until `collect` may have events; False on timeout. Safe to interrupt."""

    def collect(self) -> list[Result | WorkerExit]:
        """Returns the results and exits since the last call."""

    def status(self, worker: int) -> WorkerStatus:
        """Returns what a living worker is doing, without disturbing it."""

    def memory(self) -> list[int]:
        """Returns the private bytes of each worker process."""

    def close(self) -> None:
        """Stops the workers, and returns when they are gone."""


class RemoteBackend(abc.ABC):
    """The base of what `executor=` takes: other machines to run worker processes on."""

    #: The backend's name in `explain()`.
    _name: str

    @abc.abstractmethod
    def _start(self, spec: WorkerSpecProtocol, workers: int, pool: Pool) -> Executor:
        """Starts workers, whose batches are to arrive in `pool`."""

    @abc.abstractmethod
    def _release(self) -> None:
        """Gives back what is held between epochs, unless another loader is using it."""


def run_task(producer: ProducerProtocol, indices: Indices, options: OpaqueOptions) -> Outcome:
    """Calls `producer.fetch`, and returns what came of it."""
    try:
        return Success(producer.fetch(indices, options))
    except StopIteration:
        return StreamEnd()
    except Exception as error:
        return Failure(error)
