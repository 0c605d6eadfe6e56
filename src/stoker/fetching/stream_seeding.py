"""Seeding a stream under `seed=`.

Its samples are seeded by their position in the worker's pass. The generators that the stream holds
itself are an exception: it may shuffle with one and then take its share, which is right only if
all workers and ranks draw alike. So in a stream that may be split, those are seeded once a pass.
"""

from collections.abc import Callable

from stoker import _torch
from stoker.fetching.config import SeedKeys
from stoker.fetching.datapipes import is_iter_pipe
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import Generators
from stoker.randomness.seeding import Seeder
from stoker.randomness.seeds import SeedDomain, Seeds, derive


class StreamSeeding:
    """Seeds the generators for one worker's pass over a stream."""

    def __init__(
        self, dataset: object, found: Generators, keys: SeedKeys, *, borrowed: bool
    ) -> None:
        """`keys.own` is this worker's. `borrowed` is as for `Seeder`."""
        direct = found.direct if isinstance(found, DiscoveredGenerators) else set()
        others = Generators({name: found[name] for name in found if name not in direct})
        #: The generators that the stream holds itself. torch seeds those of a DataPipe.
        own = Generators({} if is_iter_pipe(dataset) else {name: found[name] for name in direct})
        self.own = own
        self.seeder = Seeder(lambda: others, borrowed=borrowed)
        self._own_seeder = Seeder(lambda: own, borrowed=False)
        self._keys = keys
        #: None until its first sample has shown whether it asks which worker it is.
        self.is_split: bool | None = None

    def begin_pass(self) -> None:
        """Seeds the generators for `iter(dataset)`."""
        self.seeder.borrow().seed(derive(self._keys.own, SeedDomain.STREAM))
        self.own.seed(self._keys.shared)

    def seeds_from(self, position: int) -> Seeds:
        """Returns the seeds of a batch that begins at this position of the pass."""
        return Seeds(self._keys.own, position, 1)

    def for_samples(self, seeds: Seeds) -> Callable[[int], None]:
        """Returns a function that seeds the generators for the sample at a position."""
        seed = self.seeder.for_samples(seeds)
        if not self.own or self.is_split:
            return seed
        seed_own = self._own_seeder.for_samples(seeds)

        def seed_all(position: int) -> None:
            seed(position)
            if self.is_split is None and seeds.first + position > 0:
                self.is_split = _torch.WorkerInfo.consulted
            if self.is_split is False:
                seed_own(position)

        return seed_all
