"""`Engine`, which does the work behind a loader's public methods."""

import weakref
from collections.abc import Callable
from typing import ClassVar

from stoker._types import AnyLoader, Reduction
from stoker.checkpoint import save_load, state_format
from stoker.checkpoint.epoch_manager import EpochManager
from stoker.checkpoint.state_format import StateBody, StateDict
from stoker.diagnostics.explanation import Explanation
from stoker.diagnostics.stats import Stats, StatsAccumulator
from stoker.loader.autotuner import AutoWorkerCount, WorkerAutotuner, needs_fixed_count
from stoker.loader.iterator import Iterator
from stoker.loader.options import read_config
from stoker.runtime.explain import explain
from stoker.runtime.resources import LoaderResources


class Engine:
    """What one loader keeps from epoch to epoch. It can run a loader of any of torch's classes.

    It holds no reference to the loader, whose options it reads anew at each call. Pickled loaders
    name this class, and call it with two arguments.
    """

    #: For `stoker run`: is given a loader's plan, and returns a list for its epochs' totals.
    on_first_use: ClassVar[Callable[[Explanation], list[StatsAccumulator]] | None] = None

    def __init__(self, epoch: int = 0, auto_count: AutoWorkerCount | None = None) -> None:
        """`epoch` is the first epoch's number. `auto_count` is given for `num_workers="auto"`."""
        self.epochs = EpochManager(epoch)
        self._resources = LoaderResources(self.epochs)
        self._autotuner = (
            None if auto_count is None else WorkerAutotuner(self._resources, auto_count)
        )
        self._iterators: weakref.WeakSet[Iterator] = weakref.WeakSet()

    def iterate(self, loader: AnyLoader) -> Iterator:
        """Begins an epoch, and returns its iterator."""
        if Engine.on_first_use is not None and self.epochs.all_stats is None:
            self.epochs.all_stats = Engine.on_first_use(self.explain(loader))
        return self.epochs.run_iter(lambda: self._new_iterator(loader))

    def explain(self, loader: AnyLoader) -> Explanation:
        """Returns how a new epoch's batches would be made."""
        config = read_config(loader)
        if self._autotuner is not None:
            config = self._autotuner.preview(config)
        self._resources.planner.forget()
        progress = self.epochs.progress
        return explain(self._resources.plan(config), None if progress is None else progress.stats)

    def stats(self) -> Stats:
        """Returns the figures of the epoch that was used last."""
        for iterator in self._current_iterators():
            iterator.measure_workers()
        progress = self.epochs.progress
        return Stats() if progress is None else progress.stats.snapshot()

    def save(self, loader: AnyLoader) -> StateDict:
        """Returns the loader's state."""
        return save_load.save(read_config(loader), self.epochs)

    def load(self, loader: AnyLoader, state: object) -> None:
        """Loads a state. An iterator that is in mid-epoch goes on from it too."""
        current = self._current_iterators()
        following = [each for each in self._iterators if each.is_reloading or each in current]
        body = state_format.decode(state)
        if self._autotuner is None:
            save_load.load(read_config(loader), self.epochs, body)
        else:
            self._load_automatic(loader, self._autotuner, body)
        for iterator in following:
            iterator.follow_loaded_state(loader)

    def close(self) -> None:
        """Stops every iterator, and frees what the epochs share."""
        for iterator in list(self._iterators):
            iterator.close()
        self._resources.free()

    def __reduce__(self) -> Reduction:
        auto_count = None if self._autotuner is None else self._autotuner.shown
        return Engine, (self.epochs.counter.count, auto_count)

    def _new_iterator(self, loader: AnyLoader) -> Iterator:
        iterator = Iterator(loader, self._resources, self._autotuner)
        self._iterators.add(iterator)
        return iterator

    def _load_automatic(
        self, loader: AnyLoader, autotuner: WorkerAutotuner, body: StateBody
    ) -> None:
        """Loads a state, and takes from it what `"auto"` chose and the data depends on."""
        saved = body["loader"]
        config = read_config(loader)
        if is_fixed := needs_fixed_count(config.dataset):
            config = config.with_workers(saved["num_workers"])
        if autotuner.shown.drawn_seed is not None and saved["seed"] is not None:
            config = config._replace(seed=saved["seed"])
        save_load.load(config, self.epochs, body)
        vars(loader)["seed"] = config.seed
        if is_fixed:
            autotuner.fix(loader, config.num_workers)

    def _current_iterators(self) -> list[Iterator]:
        return [each for each in self._iterators if each.progress is self.epochs.progress]
