"""What a loader keeps from one epoch to the next."""

import weakref
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from stoker.checkpoint import save_load, state_format
from stoker.checkpoint.epoch_manager import EpochManager
from stoker.checkpoint.state_format import State
from stoker.diagnostics.explanation import Explanation
from stoker.diagnostics.stats import Stats
from stoker.loader.autotuner import AutoWorkerCount, WorkerAutotuner, has_fixed_number
from stoker.loader.iterator import Iterator
from stoker.loader.options import with_workers
from stoker.runtime import execution_plan
from stoker.runtime.resources import LoaderResources


class Engine:
    """Runs any of torch's loaders, by the attributes that it has when an iterator starts."""

    #: For `stoker run`, which then sets `ledger.all_stats`.
    on_first_use: ClassVar[Any] = None

    def __init__(self, epoch: int = 0, automatic: AutoWorkerCount | None = None) -> None:
        """`automatic` is the first number of `num_workers="auto"`."""
        self.ledger = EpochManager(epoch)
        self._supplies = LoaderResources(self.ledger)
        self._automatic = None if automatic is None else WorkerAutotuner(self._supplies, automatic)
        self._iterators: weakref.WeakSet[Iterator] = weakref.WeakSet()

    def iterate(self, loader: DataLoader[Any]) -> Iterator:
        if self.on_first_use is not None and self.ledger.all_stats is None:
            self.on_first_use(loader, self)
        return self.ledger.starting(self._new_iterator, loader)

    def explain(self, loader: DataLoader[Any]) -> Explanation:
        if self._automatic is not None:
            loader = self._automatic.options_for(loader)
        return execution_plan.explain(loader, execution_plan.choose(loader, self._supplies.planner))

    def stats(self) -> Stats:
        for iterator in self._current():
            iterator.measure_workers()
        progress = self.ledger.progress
        return Stats() if progress is None else progress.stats.stats()

    def load(self, loader: DataLoader[Any], state: object) -> None:
        waiting = [it for it in self._iterators if it.is_reloading or it in self._current()]
        body = state_format.decode(state)
        if self._automatic is None:
            save_load.load(loader, self.ledger, body)
        else:
            self._load_choices(loader, self._automatic, body)
        for iterator in waiting:
            iterator.follow_loaded_state(loader)

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self._supplies.free_memory()

    def __reduce__(self) -> tuple[Any, ...]:
        automatic = None if self._automatic is None else self._automatic.shown
        return Engine, (self.ledger.epochs.counted, automatic)

    def _new_iterator(self, loader: DataLoader[Any]) -> Iterator:
        iterator = Iterator(loader, self._supplies, self._automatic)
        self._iterators.add(iterator)
        return iterator

    def _load_choices(self, loader: Any, automatic: WorkerAutotuner, body: State) -> None:
        """What `"auto"` chose by chance or by machine, and the data depends on, is the state's."""
        saved, is_fixed = body["loader"], has_fixed_number(loader.dataset)
        options = with_workers(loader, saved["num_workers"] if is_fixed else loader.num_workers)
        if automatic.shown.drawn_seed is not None and saved["seed"] is not None:
            options.seed = saved["seed"]
        save_load.load(options, self.ledger, body)
        loader.seed = options.seed
        if is_fixed:
            automatic.keep(loader, options.num_workers)

    def _current(self) -> list[Iterator]:
        return [it for it in self._iterators if it.progress is self.ledger.progress]
