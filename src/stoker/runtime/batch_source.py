"""`BatchSource`, from which an iterator takes the batches of an epoch."""

import abc
from multiprocessing.process import BaseProcess

from stoker.checkpoint.progress import EpochProgress


class BatchSource(abc.ABC):
    """Makes an epoch's batches, and stages them one at a time in its `EpochProgress`."""

    #: How many of torch's workers this source has, or stands in for.
    workers = 0
    #: Why the source no longer works, once it has been stopped.
    stopped: str | None = None

    @abc.abstractmethod
    def stage_next(self) -> None:
        """Stages the next batch or error, or raises `StopIteration` at the end of the epoch."""

    @abc.abstractmethod
    def restart(self) -> None:
        """After an interrupt, goes on from the last delivered batch."""

    def stop(self, reason: str) -> None:
        """Ends the workers for good. `reason` is what a later `next()` raises."""
        self.stopped = reason

    def drain(self) -> bool:
        """Starts no more batches, and returns whether another source can take over now."""
        return True

    def measure_workers(self) -> None:  # noqa: B027
        """Updates the epoch's figures of the worker processes' memory."""

    def worker_processes(self) -> list[BaseProcess | None]:
        """Returns the worker processes on this machine."""
        return []


class PersistentSource(BatchSource):
    """A source that can serve several epochs, as `persistent_workers=True` asks."""

    @abc.abstractmethod
    def next_epoch(self, progress: EpochProgress) -> None:
        """Begins another epoch with the same workers."""

    @abc.abstractmethod
    def check_dataset(self) -> None:
        """Warns if the dataset has changed since the workers started."""
