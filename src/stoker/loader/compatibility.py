"""Support for what other libraries do to a loader, beyond torch's public interface."""

import abc
import threading
from collections.abc import Callable, Iterator
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess

from stoker._types import Indices
from stoker.checkpoint.progress import EpochProgress
from stoker.sampling.cursor import EndlessCursor, to_user_indices


def starts_threads(context: BaseContext | None) -> bool:
    """Returns whether a `multiprocessing_context` starts threads instead of processes.

    MONAI passes such a context, for datasets that can be neither forked nor pickled.
    """
    process = getattr(context, "Process", None)
    return isinstance(process, type) and issubclass(process, threading.Thread)


class TorchIteratorAttributes(abc.ABC):
    """The private attributes of torch's iterator that Ultralytics, MMEngine and scripts use."""

    progress: EpochProgress

    @abc.abstractmethod
    def has_workers(self) -> bool:
        """Returns whether torch's iterator would have workers."""

    @abc.abstractmethod
    def end_early(self) -> None:
        """Stops the workers, after which `next()` raises `StopIteration`."""

    @abc.abstractmethod
    def worker_processes(self) -> list[BaseProcess | None]:
        """Returns the worker processes on this machine."""

    @abc.abstractmethod
    def skip_indices(self) -> Indices:
        """Pulls a batch of indices from the sampler, and leaves it out of the epoch."""

    @property
    def _workers(self) -> list[BaseProcess | None]:
        """The worker processes on this machine. A compiled loader has none."""
        self._require_workers("_workers")
        return self.worker_processes()

    @property
    def _num_yielded(self) -> int:
        return self.progress.delivered

    @property
    def _sampler_iter(self) -> Iterator[Indices]:
        return iter(self._next_index, object())

    def _next_index(self) -> Indices:
        """Takes the next batch of indices that no worker has yet, which is then never read."""
        indices = to_user_indices(self.skip_indices())
        is_stream = isinstance(self.progress.cursor, EndlessCursor)
        return [None] * len(indices) if is_stream and indices is not None else indices

    @property
    def _shutdown_workers(self) -> Callable[[], None]:
        self._require_workers("_shutdown_workers")
        return self.end_early

    def _require_workers(self, name: str) -> None:
        """Libraries ask `hasattr`, since torch's iterator lacks these with `num_workers=0`."""
        if not self.has_workers():
            raise AttributeError(f"an iterator with num_workers=0 has no attribute {name!r}")
