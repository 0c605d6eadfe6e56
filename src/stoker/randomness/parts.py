"""Telling which generators a sample can draw from, when a dataset has many parts that hold some."""

from stoker._types import Index, UserObject
from stoker.objects.datasets import locate_innermost
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import Generators
from stoker.randomness.search import Members, Search


class PartGenerators:
    """Divides a dataset's generators among the parts of its `ConcatDataset`s."""

    def __init__(self, generators: DiscoveredGenerators) -> None:
        self._generators = generators
        self._dataset = generators.roots["dataset"]
        self._names = {id(owner): name for name, owner in generators.owners.items()}
        self._by_part: dict[int, Generators] = {}
        self._by_class: dict[type, Members] = {}
        #: The generators that any sample may draw from: the global ones, and the `collate_fn`'s.
        self.common = self._held_by(generators.roots["collate_fn"])
        self.common |= {
            name: generators[name] for name in generators.keys() - generators.owners.keys()
        }

    def of_sample(self, index: Index) -> Generators:
        """Returns the generators of the part that `index` leads to."""
        try:
            part, _ = locate_innermost(self._dataset, index)
        except Exception:  # The dataset itself reports a bad index.
            return self._generators
        if id(part) not in self._by_part:
            self._by_part[id(part)] = self._held_by(part)
        return self._by_part[id(part)]

    def _held_by(self, obj: UserObject) -> Generators:
        found = Search([obj], by_class=self._by_class).generators
        names = [self._names[key] for key in found if key in self._names]
        return Generators({name: self._generators[name] for name in names})
