"""`Trials`, which builds variants of the user's loader and times them."""

import contextlib
import copy
import itertools
import time
import traceback
from typing import Any, TypeVar

from torch.utils import data

from stoker import DataLoader
from stoker._types import AnyLoader
from stoker.cli.findings import Speed
from stoker.cli.targets import TargetError
from stoker.loader import extension

Loader = TypeVar("Loader", bound=AnyLoader)

_WARM_UP_BATCHES = 3
_OPTIONS = ("seed", "optimize", "cache", "skip_errors", "concurrency")
_WORKER_OPTIONS = ("multiprocessing_context", "prefetch_factor", "persistent_workers", "timeout")


class Trials:
    """Builds one loader anew, as torch's or Stoker's and with other arguments, and times it."""

    def __init__(self, loader: AnyLoader, seconds: float) -> None:
        self.loader = loader
        self.dataset = loader.dataset
        self.workers = int(loader.num_workers)
        self.seconds = seconds
        self.is_stream = isinstance(self.dataset, data.IterableDataset)
        #: Stoker's own keywords, if the loader is Stoker's.
        self.own_options = {
            name: getattr(loader, name) for name in _OPTIONS if isinstance(loader, DataLoader)
        }
        #: Whether the latest timing was longer than an epoch.
        self.has_begun_second_epoch = False
        self._samples_a_batch = 1.0
        self._is_asynchronous = extension.is_asynchronous(self.dataset)
        # What the dataset binds to an event loop in one run must still work in the next.
        self._loop = extension.new_call_pool(self.dataset, 1) if self._is_asynchronous else None

    def build(self, kind: type[Loader], workers: int, **changes: Any) -> Loader:
        """Builds the user's loader anew, with its own copy of the sampler."""
        loader = self.loader
        options: dict[str, Any] = {
            "collate_fn": loader.collate_fn,
            "worker_init_fn": loader.worker_init_fn,
        }
        if workers:
            options |= {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        if kind is DataLoader:
            options |= self.own_options
        return kind(self.dataset, num_workers=workers, **self._order() | options | changes)

    def _order(self) -> dict[str, Any]:
        loader = self.loader
        order: dict[str, Any] = {"generator": loader.generator}
        if self.is_stream:
            order |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        elif loader.batch_sampler is None:
            order |= {"sampler": loader.sampler, "batch_size": None}
        else:
            order |= {"batch_sampler": loader.batch_sampler}
        with contextlib.suppress(Exception):
            return copy.deepcopy(order, {id(self.dataset): self.dataset})
        return order

    def warm_up(self, workers: int) -> None:
        """Takes a few batches, so that no timing includes the compilation of a kernel."""
        with self.build(DataLoader, workers) as loader:
            for _ in itertools.islice(loader, _WARM_UP_BATCHES):
                pass

    def speed(self, workers: int) -> Speed:
        """Times Stoker's loader and torch's."""
        ours = self.stoker_rate(workers)
        theirs = None
        try:
            if not self._is_asynchronous:
                theirs = self.rate(self.build(data.DataLoader, workers))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
        return {"workers": workers, "torch": theirs, "stoker": ours}

    def stoker_rate(self, workers: int, **changes: Any) -> float:
        """Returns the samples a second of Stoker's loader, with these arguments."""
        with self.build(DataLoader, workers, **changes) as loader:
            return self.rate(loader)

    def rate(self, loader: AnyLoader) -> float:
        """Returns the samples a second, from the first batch on. Later epochs' starts count."""
        batches = 0
        start = None
        for epoch in itertools.count():
            self.has_begun_second_epoch = epoch > 0
            extension.set_sampler_epoch(loader, epoch)
            now = None
            for _ in loader:
                now = time.perf_counter()
                if start is None:
                    start = now
                else:
                    batches += 1
                if now - start > self.seconds and batches > 2 * loader.num_workers:
                    if isinstance(loader, DataLoader):
                        stats = loader.stats()
                        self._samples_a_batch = stats.samples / stats.batches
                    return batches * self._samples_a_batch / (now - start)
            if now is None:
                raise TargetError("the loader gives no batches, or gives them only once")
        raise AssertionError
