"""Seeding a stream under `seed=`.

Its samples are seeded by their position in the worker's pass. The generators that the stream holds
itself are an exception: it may shuffle with one and then take its share, which is right only if
all workers and ranks draw alike. So in a stream that may be split, those are seeded once a pass.
"""

from collections.abc import Callable

from stoker import _torch
from stoker.fetching.datapipes import is_iter_pipe
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import Generators
from stoker.randomness.seeding import Seeder
from stoker.randomness.seeds import SeedDomain, Seeds, derive


class StreamSeeding:
    def __init__(
        self, dataset: object, found: Generators, keys: tuple[int, int], *, borrowed: bool
    ) -> None:
        """`keys` are this worker's own, and one that all workers and ranks share."""
        direct = found.direct if isinstance(found, DiscoveredGenerators) else set()
        others = Generators({name: found[name] for name in found if name not in direct})
        #: torch seeds those of a DataPipe.
        self.own = own = Generators({} if is_iter_pipe(dataset) else {n: found[n] for n in direct})
        self.seeder = Seeder(lambda: others, borrowed=borrowed)
        self._own_seeder, self._keys = Seeder(lambda: own, borrowed=False), keys
        #: None until its first sample has shown whether it asks which worker it is.
        self.is_split: bool | None = None

    def begin_pass(self) -> None:
        self.seeder.take().seed(derive(self._keys[0], SeedDomain.STREAM))
        self.own.seed(self._keys[1])

    def seeds_from(self, position: int) -> Seeds:
        return Seeds(self._keys[0], position, 1)

    def for_samples(self, seeds: Seeds) -> Callable[[int], None]:
        seed = self.seeder.for_samples(seeds)
        if not self.own or self.is_split:
            return seed
        seed_own = self._own_seeder.for_samples(seeds)

        def seed_all(place: int) -> None:
            seed(place)
            if self.is_split is None and seeds.first + place > 0:
                self.is_split = _torch.WorkerInfo.consulted
            if self.is_split is False:
                seed_own(place)

        return seed_all
