"""What all of one loader's iterators share."""

import os
from typing import Any

from torch.utils.data import DataLoader

from stoker.checkpoint.epoch_manager import EpochManager
from stoker.delivery.pinning import pinning_device
from stoker.delivery.transfer import Transfer, new_transfer, resolved
from stoker.fetching.call_pool import CallPool, new_call_pool
from stoker.forking.hooks import register_fork_reset
from stoker.loader.options import option
from stoker.planning.planner import Planner
from stoker.runtime.data_checks import DataChecks
from stoker.runtime.execution_plan import NOTHING_TO_CACHE, ExecutionPlan, choose
from stoker.transport.pool import Pool
from stoker.transport.receiver import SpareSegments


class LoaderResources:
    def __init__(self, ledger: EpochManager) -> None:
        self.ledger, self.traps = ledger, DataChecks(ledger.warner)
        self.planner, self.pool, self.spare_segments = Planner(), Pool(), SpareSegments()
        self._runway: CallPool | None = None
        self._transfer: tuple[Any, Transfer | None] = None, None

    def transfer_for(self, loader: DataLoader[Any]) -> Transfer | None:
        if (device := option(loader, "device")) is None and not loader.pin_memory:
            return None
        device = device and resolved(device)
        pin_device = None if device else pinning_device(loader.pin_memory, loader.pin_memory_device)
        if device is None:
            return new_transfer(None, pin_device)
        # torch's allocator keeps memory apart for each stream, so one serves for all epochs.
        if self._transfer[0] != (key := (device, os.getpid())):
            self._transfer = key, new_transfer(device, None)
        return self._transfer[1]

    def runway_for(self, strategy: ExecutionPlan) -> CallPool:
        """The same from epoch to epoch, as a dataset's connections belong to a thread or a loop."""
        if self._runway is None or self._runway.width != strategy.concurrency:
            self._runway = new_call_pool(strategy.recipe.dataset, strategy.concurrency)
            register_fork_reset(self)
        return self._runway

    def reset_after_fork(self) -> None:
        self._runway = None

    def prepare(self, loader: DataLoader[Any]) -> ExecutionPlan:
        strategy = choose(loader, self.planner)
        if strategy.cache_bytes and not strategy.caches:
            message = f"cache= is unused, as {NOTHING_TO_CACHE}. Leave it out, or see explain()."
            self.ledger.warner.warn("cache", message)
        if not strategy.concurrency and option(loader, "concurrency") > 1:
            self.ledger.warner.warn(
                "concurrency",
                "concurrency= is unused, as the dataset's __getitems__ reads whole batches. "
                "Leave it out, or overlap the reads in there.",
            )
        return strategy

    def free_memory(self) -> None:
        if self._runway is not None:
            self._runway.close()
        self._runway, self._transfer = None, (None, None)
        self.planner.cache = None
        self.pool.reset_after_fork()
        self.spare_segments.reset_after_fork()
        self.planner, self.pool, self.spare_segments = Planner(), Pool(), SpareSegments()
