"""`num_workers="auto"`: applying the tuner's choices to a running loader."""

import types

from torch.utils.data import IterableDataset

from stoker._types import AnyLoader, UserDataset, UserObject
from stoker.checkpoint.progress import EpochProgress
from stoker.config import LoaderConfig
from stoker.objects.datasets import types_within
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.objects.stateful import has_stateful_dataset
from stoker.runtime.batch_source import BatchSource
from stoker.runtime.execution_plan import Placement
from stoker.runtime.resources import LoaderResources
from stoker.tuning import resources as machine
from stoker.tuning.trial_timer import TrialTimer
from stoker.tuning.tuner import Trial, Tuner

_MAX_FOR_A_STREAM = 4
# A stream whose code has both of these names is taken to split itself by worker.
_SPLITTING_NAMES = frozenset({"get_worker_info", "num_workers"})
# Allowed for each worker beyond what it has been seen to hold: it has batches in flight too.
_SPARE_MEMORY = 128 << 20


class AutoWorkerCount(int):
    """The value of `loader.num_workers` under `"auto"`.

    A framework that rebuilds the loader passes it on, which makes the new loader automatic too.
    """

    #: The loader's seed, if it was drawn because none was given.
    drawn_seed: int | None = None

    @classmethod
    def of(cls, workers: int, drawn_seed: int | None) -> "AutoWorkerCount":
        """Returns a count with its `drawn_seed`."""
        count = cls(workers)
        count.drawn_seed = drawn_seed
        return count


def needs_fixed_count(dataset: UserDataset) -> bool:
    """Returns whether each worker's copy has a position or a state, so their number must stay."""
    return isinstance(dataset, IterableDataset) or has_stateful_dataset(dataset)


def initial_count(dataset: UserDataset) -> int:
    """Returns how many workers to begin with. Several would repeat a stream that is not split."""
    if isinstance(dataset, IterableDataset) and not _names_in(dataset) >= _SPLITTING_NAMES:
        return 1
    return min(machine.cores(), _MAX_FOR_A_STREAM) if needs_fixed_count(dataset) else 1


class WorkerAutotuner:
    """Times one loader's batches, and tells its iterator when to change the number of workers."""

    def __init__(self, resources: LoaderResources, shown: AutoWorkerCount) -> None:
        self._resources = resources
        #: What `loader.num_workers` was last set to. Any other number is the user's, and stays.
        self.shown = shown
        self._tuner: Tuner | None = None
        #: Whether the one worker is a compiled plan in the training loop's thread. That is quicker
        #: than no workers, for which a plan has to watch the dataset for changes.
        self._runs_on_demand = False
        self._timer: TrialTimer | None = None
        #: The `id` of the batch source, and the epoch, that `_timer` is for.
        self._timed_source = 0
        self._timed_epoch: EpochProgress | None = None
        #: The dataset as it was before it first ran in this process.
        self._before_inline: DatasetFingerprint | None = None

    def preview(self, config: LoaderConfig) -> LoaderConfig:
        """Returns the options with which a new epoch would begin."""
        return config.with_workers((self._tuner or self._first_tuner(config)).workers)

    def begin_epoch(self, loader: AnyLoader, config: LoaderConfig) -> LoaderConfig:
        """Returns the options for a new epoch, and shows its number of workers on the loader."""
        if self._tuner is None:
            self._tuner = self._first_tuner(config)
        last = self._timed_epoch
        has_finished = last is not None and last.finished and not self._tuner.is_settled
        if has_finished and self._timer and (trial := self._timer.whole_epoch()) is not None:
            self._record(trial, machine.cores())
        self._timer = None
        self._timed_epoch = None
        self._config = self._apply(config, loader)
        return self._config

    def wants_change(self, source: BatchSource, progress: EpochProgress) -> bool:
        """Times the last batch, and returns whether `source` is to be replaced now."""
        tuner = self._tuner
        assert tuner is not None
        if tuner.workers == source.workers and not tuner.is_settled:
            is_timed = self._timed_source == id(source) and self._timed_epoch is progress
            if self._timer is None or not is_timed:
                self._timer = self._new_timer(progress)
                self._timed_source = id(source)
                self._timed_epoch = progress
            if (trial := self._timer.lap()) is not None:
                self._record(trial, _max_workers(trial, source, progress))
        return tuner.workers != source.workers and not progress.cursor.ended and source.drain()

    def change(self, loader: AnyLoader | None, progress: EpochProgress) -> LoaderConfig:
        """Returns the options for the rest of the epoch, and resets the workers' states."""
        self._config = self._apply(self._config, loader)
        self._timer = None
        progress.set_worker_states([{}] * max(self._config.num_workers, 1))
        progress.next_worker = 0
        return self._config

    def fix(self, loader: AnyLoader, workers: int) -> None:
        """Ends the search at the number of workers that a loaded state needs."""
        self._tuner = Tuner(may_be_inline=False)
        self._tuner.settle(workers)
        self._show(loader, workers)

    def _show(self, loader: AnyLoader, workers: int) -> None:
        self.shown = AutoWorkerCount.of(workers, self.shown.drawn_seed)
        loader.num_workers = self.shown

    def _first_tuner(self, config: LoaderConfig) -> Tuner:
        code = (*types_within(config.dataset), config.collate_fn)
        reads_worker_info = any("get_worker_info" in _names_in(part) for part in code)
        may_be_inline = not (config.timeout or config.worker_init_fn or reads_worker_info)
        tuner = Tuner(may_be_inline=may_be_inline)
        if needs_fixed_count(config.dataset):
            tuner.settle(config.num_workers)
        elif may_be_inline:
            placement = self._resources.plan(config.with_workers(1)).placement
            self._runs_on_demand = placement is Placement.INLINE
            if self._runs_on_demand:
                tuner.settle(1)
            elif placement is Placement.PROCESSES and machine.free_memory() < 2 * _SPARE_MEMORY:
                tuner.settle(0)
        return tuner

    def _apply(self, config: LoaderConfig, loader: AnyLoader | None) -> LoaderConfig:
        tuner = self._tuner
        assert tuner is not None
        if loader is not None:
            if loader.num_workers != self.shown:
                tuner.settle(loader.num_workers)
                self._runs_on_demand = False
            shown = 0 if self._runs_on_demand else tuner.workers
            # torch, and so a framework that rebuilds the loader, refuses these with no workers.
            if (
                loader.persistent_workers
                or loader.prefetch_factor
                or loader.multiprocessing_context
            ):
                shown = max(shown, 1)
            self._show(loader, shown)
        if tuner.workers == 0 and self._before_inline is None and not tuner.is_settled:
            self._before_inline = DatasetFingerprint(config.dataset)
        return config.with_workers(tuner.workers)

    def _new_timer(self, progress: EpochProgress) -> TrialTimer:
        config = self._config
        try:
            length: int | None = len(config.index_sampler)
        except (TypeError, NotImplementedError):
            length = None
        recurs = not config.persistent_workers
        return TrialTimer(progress.stats, config.num_workers, length, recurs=recurs)

    def _record(self, trial: Trial, max_workers: int) -> None:
        tuner = self._tuner
        assert tuner is not None
        was_inline = tuner.workers == 0
        tuner.record(trial, max_workers)
        # A connection that the dataset has opened here must not be shared by forked workers.
        if was_inline and self._before_inline and self._before_inline.has_opened():
            tuner.settle(0)


def _max_workers(trial: Trial, source: BatchSource, progress: EpochProgress) -> int:
    """Returns how many workers the machine's cores and free memory have room for."""
    cores = machine.cores()
    if not (trial.waits and 0 < source.workers < cores):
        return cores
    source.measure_workers()
    if not (used := progress.stats.worker_memory):
        return cores
    return min(cores, source.workers + machine.free_memory() // 2 // (max(used) + _SPARE_MEMORY))


def _names_in(obj: UserObject) -> set[str]:
    """Returns the globals and attributes that a function, or an object's methods, name."""
    kind = obj if isinstance(obj, type) else type(obj)
    methods = [member for base in kind.__mro__ for member in vars(base).values()]
    functions = [f for f in (obj, *methods) if type(f) is types.FunctionType]
    return {name for function in functions for name in function.__code__.co_names}
