"""What all of one loader's iterators share."""

import os
from typing import Any

from torch.utils.data import DataLoader

from stoker.delivery.couriers import Courier, new_courier, resolved
from stoker.delivery.pinning import pinning_device
from stoker.fetching.runways import Runway, new_runway
from stoker.forking.hooks import disown_in_children
from stoker.loader.ledger import Ledger
from stoker.loader.options import option
from stoker.loader.strategy import NOTHING_TO_CACHE, Strategy, choose
from stoker.loader.traps import Traps
from stoker.planning.planner import Planner
from stoker.transport.pool import Pool
from stoker.transport.receiver import Reserve


class Supplies:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.traps = ledger, Traps(ledger.warner)
        self.planner, self.pool, self.reserve = Planner(), Pool(), Reserve()
        self._runway: Runway | None = None
        self._courier: tuple[Any, Courier | None] = None, None

    def courier_for(self, loader: DataLoader[Any]) -> Courier | None:
        if (device := option(loader, "device")) is None and not loader.pin_memory:
            return None
        device = device and resolved(device)
        pin_device = None if device else pinning_device(loader.pin_memory, loader.pin_memory_device)
        if device is None:
            return new_courier(None, pin_device)
        # torch's allocator keeps memory apart for each stream, so one serves for all epochs.
        if self._courier[0] != (key := (device, os.getpid())):
            self._courier = key, new_courier(device, None)
        return self._courier[1]

    def runway_for(self, strategy: Strategy) -> Runway:
        """The same from epoch to epoch, as a dataset's connections belong to a thread or a loop."""
        if self._runway is None or self._runway.width != strategy.concurrency:
            self._runway = new_runway(strategy.recipe.dataset, strategy.concurrency)
            disown_in_children(self)
        return self._runway

    def disown(self) -> None:
        self._runway = None

    def prepare(self, loader: DataLoader[Any]) -> Strategy:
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
        self._runway, self._courier = None, (None, None)
        self.planner.cache = None
        self.pool.disown()
        self.reserve.disown()
        self.planner, self.pool, self.reserve = Planner(), Pool(), Reserve()
