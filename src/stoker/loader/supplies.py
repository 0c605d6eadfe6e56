"""What all of one loader's iterators share."""

from typing import Any

from torch.utils.data import DataLoader

from stoker.loader.ledger import Ledger
from stoker.loader.strategy import NOTHING_TO_CACHE, Strategy, choose
from stoker.loader.traps import Traps
from stoker.planning.planner import Planner
from stoker.transport.pool import Pool
from stoker.transport.receiver import Reserve


class Supplies:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.traps = ledger, Traps(ledger.warner)
        self.planner, self.pool, self.reserve = Planner(), Pool(), Reserve()

    def prepare(self, loader: DataLoader[Any]) -> Strategy:
        strategy = choose(loader, self.planner)
        if strategy.cache_bytes and not strategy.caches:
            message = f"cache= is unused, as {NOTHING_TO_CACHE}. Leave it out, or see explain()."
            self.ledger.warner.warn("cache", message)
        return strategy

    def free_memory(self) -> None:
        self.planner.cache = None
        self.pool.disown()
        self.reserve.disown()
        self.planner, self.pool, self.reserve = Planner(), Pool(), Reserve()
