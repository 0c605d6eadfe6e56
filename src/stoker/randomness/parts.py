"""Telling which generators a sample can draw from, when a dataset has many parts that hold some."""

from typing import Any

from stoker.objects.datasets import forwards_index, locate
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import Generators
from stoker.randomness.search import Search


class PartGenerators:
    """Divides a dataset's generators among the parts of its `ConcatDataset`s."""

    def __init__(self, holdings: DiscoveredGenerators) -> None:
        self._holdings = holdings
        self._dataset = holdings.roots["dataset"]
        self._names = {id(core): name for name, core in holdings.cores.items()}
        self._by_part: dict[int, Generators] = {}
        #: Those that any sample or batch may draw from: the global ones, and the `collate_fn`'s.
        self.common = self._held_by(holdings.roots["collate_fn"])
        self.common |= {name: holdings[name] for name in holdings.keys() - holdings.cores.keys()}

    def of_sample(self, index: Any) -> Generators:
        """The generators of the part that `index` leads to."""
        part = self._dataset
        try:
            while forwards_index(part):
                part, index = locate(part, index)
        except Exception:  # The dataset itself reports a bad index.
            return self._holdings
        if id(part) not in self._by_part:
            self._by_part[id(part)] = self._held_by(part)
        return self._by_part[id(part)]

    def _held_by(self, obj: Any) -> Generators:
        names = [self._names[key] for key in Search([obj]).generators if key in self._names]
        return Generators({name: self._holdings[name] for name in names})
