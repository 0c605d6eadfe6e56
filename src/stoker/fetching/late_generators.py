"""Generators that a dataset, a transform or a `collate_fn` makes only at first use."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from stoker.fetching import worker_state
from stoker.fetching.fetchers import FetchSpec
from stoker.fetching.sample_loop import TaskOptions
from stoker.fetching.schedule import Schedule
from stoker.fetching.state_tracker import EARLY_SEARCHES
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import States


class LateRestorer:
    """Gives a generator that is made at first use its saved state, after a resume.

    Only a batch makes such a generator appear, and that batch has then drawn the wrong numbers. So
    it is made again, from the saved state.
    """

    def __init__(
        self,
        recipe: FetchSpec,
        generators: DiscoveredGenerators,
        saved: States,
        *,
        is_mid_epoch: bool,
    ) -> None:
        """Each state is removed from `saved` once its generator has been seen."""
        self.saved = saved
        self._recipe = recipe
        self._generators = generators
        self._is_mid_epoch = is_mid_epoch
        self._missed: str | None = None

    def __call__(self, report: dict[str, Any]) -> None:
        """Add to a batch's report the name of a generator that could not be restored."""
        if self._missed is not None:
            report["unrestored"] = self._missed
            self._missed = None

    def fetch(
        self,
        fetch: Callable[[Any, TaskOptions | None], Any],
        indices: Any,
        terms: TaskOptions | None,
    ) -> Any:
        generators, dataset = self._generators, self._recipe.dataset
        before, known = generators.read(), generators.cores
        own_state = {} if self._recipe.is_stream else worker_state.of_dataset(dataset)
        batch = fetch(indices, terms)
        generators.refresh()
        late = {}
        for name in generators.cores.keys() & self.saved.keys():
            state = self.saved.pop(name)
            if generators.cores[name] is not known.get(name) and self._can_restore(name, state):
                late[name] = state
        if not late:
            return batch
        worker_state.load_datasets(dataset, own_state)
        generators.write(before | late)
        return fetch(indices, terms)

    def _can_restore(self, name: str, state: Any) -> bool:
        if self._recipe.is_stream:
            # A batch cannot be made twice. A stream's own are mostly made anew for each pass.
            if name not in self._generators.direct:
                self._missed = name
            return False
        # Between epochs it may be meant to begin anew, which another seed shows.
        generator = self._generators[name]
        if self._is_mid_epoch or generator.continues(generator.read(), state):
            return True
        self._missed = name
        return False


class UnseededGenerators:
    """Under `seed=`, names a generator that was made after the seeded ones had been found."""

    def __init__(self, recipe: FetchSpec, seeded: DiscoveredGenerators) -> None:
        self._is_stream = recipe.is_stream
        self._seeded = seeded
        self._found = seeded.clone()
        self._searches = Schedule(EARLY_SEARCHES)
        self._latest = perf_counter()

    def __call__(self, report: dict[str, Any]) -> None:
        start = perf_counter()
        if self._searches.is_due(start - self._latest):
            for name in self._found.refresh():
                # A stream's own are mostly made anew for each pass.
                if name not in self._seeded and not (
                    self._is_stream and name in self._found.direct
                ):
                    report["late"] = name
            self._searches.note_done(perf_counter() - start)
        self._latest = start
