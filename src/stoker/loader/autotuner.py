"""`num_workers="auto"`: applying the tuner's choices to a running loader."""

import types
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker.checkpoint.progress import EpochProgress
from stoker.loader.options import with_workers
from stoker.objects.datasets import types_within
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.objects.stateful import has_stateful_dataset
from stoker.runtime.execution_plan import Placement, choose
from stoker.runtime.inline_source import InlineSource
from stoker.runtime.on_demand_source import OnDemandSource
from stoker.runtime.prefetch_source import PrefetchSource
from stoker.runtime.resources import LoaderResources
from stoker.tuning import resources
from stoker.tuning.trial_timer import TrialTimer
from stoker.tuning.tuner import Trial, Tuner

BatchSource = InlineSource | OnDemandSource | PrefetchSource

_MAX_FOR_A_STREAM = 4
_SPLITTING = frozenset({"get_worker_info", "num_workers"})
# Allowed for each worker beyond what it has been seen to hold: it has batches in flight too.
_SPARE_MEMORY = 128 << 20


class AutoWorkerCount(int):
    """`loader.num_workers` under `"auto"`. A loader that a framework rebuilds with it is too."""

    #: The loader's seed, if it was given none.
    drawn_seed: int | None = None

    @classmethod
    def of(cls, workers: int, drawn_seed: int | None) -> "AutoWorkerCount":
        (number := cls(workers)).drawn_seed = drawn_seed
        return number


def has_fixed_number(dataset: Any) -> bool:
    """Whether each worker's copy has a place or a state of its own."""
    return isinstance(dataset, IterableDataset) or has_stateful_dataset(dataset)


def first_number(dataset: Any) -> int:
    """For a stream, the only one: more than one worker would repeat it, unless it splits itself."""
    if isinstance(dataset, IterableDataset) and not _names_in(dataset) >= _SPLITTING:
        return 1
    return min(resources.cores(), _MAX_FOR_A_STREAM) if has_fixed_number(dataset) else 1


class WorkerAutotuner:
    """One loader's."""

    def __init__(self, supplies: LoaderResources, shown: AutoWorkerCount) -> None:
        self._supplies = supplies
        self._tuner: Tuner | None = None
        #: What `loader.num_workers` was last set to. Any other number is the user's, and stays.
        self.shown = shown
        #: Whether its one worker is the training thread. A bound plan is quicker than a live one.
        self._is_stood_in_for = False
        self._watch: TrialTimer | None = None
        self._timed: tuple[Any, EpochProgress] | None = None
        #: The dataset as it was before it first ran in this process.
        self._pristine: DatasetFingerprint | None = None

    def options_for(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """As a new epoch would begin."""
        return with_workers(loader, (self._tuner or self._first_tuner(loader)).workers)

    def begin_epoch(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """The options to run with."""
        if self._tuner is None:
            self._tuner = self._first_tuner(loader)
        if self._watch and self._timed and self._timed[1].finished and not self._tuner.is_settled:
            self._options = loader
            self._record(self._watch.whole_epoch(), None)
        self._watch = self._timed = None
        self._options = self._apply(loader, loader)
        return self._options

    def wants_change(self, feed: BatchSource, progress: EpochProgress) -> bool:
        """Called before each batch. Whether `feed` is to be replaced now."""
        tuner = self._tuner
        assert tuner is not None
        if tuner.workers == feed.workers and not tuner.is_settled:
            if self._watch is None or self._timed != (id(feed), progress):
                self._watch, self._timed = self._stopwatch(progress), (id(feed), progress)
            self._record(self._watch.lap(), feed, progress)
        return tuner.workers != feed.workers and not progress.cursor.ended and feed.wind_down()

    def change(self, loader: DataLoader[Any] | None, progress: EpochProgress) -> DataLoader[Any]:
        """The options for the rest of the epoch."""
        self._options, self._watch = self._apply(self._options, loader), None
        progress.restaff(self._options.num_workers)
        return self._options

    def keep(self, loader: DataLoader[Any], workers: int) -> None:
        self._tuner = Tuner(may_be_inline=False)
        self._tuner.settle(workers)
        self._show(loader, workers)

    def _show(self, loader: DataLoader[Any], workers: int) -> None:
        self.shown = loader.num_workers = AutoWorkerCount.of(workers, self.shown.drawn_seed)

    def _first_tuner(self, loader: DataLoader[Any]) -> Tuner:
        code = (*types_within(loader.dataset), loader.collate_fn)
        asks = any("get_worker_info" in _names_in(part) for part in code)
        may_be_inline = not (loader.timeout or loader.worker_init_fn or asks)
        tuner = Tuner(may_be_inline=may_be_inline)
        if has_fixed_number(loader.dataset):
            tuner.settle(loader.num_workers)
        elif may_be_inline:
            place = choose(with_workers(loader, 1), self._supplies.planner).place
            self._is_stood_in_for = place is Placement.INLINE
            if self._is_stood_in_for:
                tuner.settle(1)
            elif place is Placement.PROCESSES and resources.free_memory() < 2 * _SPARE_MEMORY:
                tuner.settle(0)
        return tuner

    def _apply(self, options: DataLoader[Any], loader: DataLoader[Any] | None) -> DataLoader[Any]:
        tuner = self._tuner
        assert tuner is not None
        if loader is not None:
            if loader.num_workers != self.shown:
                tuner.settle(loader.num_workers)
                self._is_stood_in_for = False
            # torch, and so a framework that rebuilds the loader, refuses these with no workers.
            needs_one = (
                loader.persistent_workers
                or loader.prefetch_factor
                or loader.multiprocessing_context
            )
            self._show(loader, max(tuner.workers - self._is_stood_in_for, int(bool(needs_one))))
        if tuner.workers == 0 and self._pristine is None and not tuner.is_settled:
            self._pristine = DatasetFingerprint(options.dataset)
        return with_workers(options, tuner.workers)

    def _stopwatch(self, progress: EpochProgress) -> TrialTimer:
        options = self._options
        try:
            length: int | None = len(options)
        except (TypeError, NotImplementedError):
            length = None
        recurs = not options.persistent_workers
        return TrialTimer(progress.stats, options.num_workers, length, recurs=recurs)

    def _record(
        self, trial: Trial | None, feed: Any, progress: EpochProgress | None = None
    ) -> None:
        if trial is None or (tuner := self._tuner) is None:
            return
        before, most = tuner.workers, resources.cores()
        if (
            isinstance(feed, PrefetchSource)
            and progress is not None
            and trial.waits
            and before < most
        ):
            feed.measure_workers()
            if used := progress.stats.worker_memory:
                room = resources.free_memory() // 2 // (max(used) + _SPARE_MEMORY)
                most = min(most, before + room)
        tuner.record(trial, most)
        # A connection that the dataset has opened here must not be shared by forked workers.
        if before == 0 and self._pristine and self._pristine.has_opened():
            tuner.settle(0)


def _names_in(obj: Any) -> set[str]:
    """The globals and attributes that a function, or a class's or an object's methods, name."""
    kind = obj if isinstance(obj, type) else type(obj)
    methods = [member for base in kind.__mro__ for member in vars(base).values()]
    functions = [f for f in (obj, *methods) if type(f) is types.FunctionType]
    return {name for function in functions for name in function.__code__.co_names}
