"""Generators that a dataset, a transform or a `collate_fn` makes only at first use."""

from collections.abc import Callable
from time import perf_counter

from stoker._types import Batch, Indices, PlainData
from stoker.fetching import worker_state
from stoker.fetching.config import FetchSpec, TaskOptions
from stoker.fetching.report import WorkerReport
from stoker.fetching.schedule import Schedule
from stoker.fetching.state_tracker import EARLY_SEARCHES
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import GeneratorStates


class LateRestorer:
    """Gives a generator that is made at first use its saved state, after a resume.

    Only a batch makes such a generator appear, and that batch has then drawn the wrong numbers. So
    it is made again, from the saved state.
    """

    def __init__(
        self,
        spec: FetchSpec,
        generators: DiscoveredGenerators,
        saved: GeneratorStates,
        *,
        is_mid_epoch: bool,
    ) -> None:
        """Each state is removed from `saved` once its generator has been seen."""
        self.saved = saved
        self._spec = spec
        self._generators = generators
        self._is_mid_epoch = is_mid_epoch
        self._missed: str | None = None

    def __call__(self, report: WorkerReport) -> None:
        """Adds to a batch's report the name of a generator that could not be restored."""
        if self._missed is not None:
            report["unrestored_generator"] = self._missed
            self._missed = None

    def fetch(
        self,
        fetch: Callable[[Indices, TaskOptions | None], Batch],
        indices: Indices,
        options: TaskOptions | None,
    ) -> Batch:
        """Makes a batch with `fetch`, and again if a saved generator appeared meanwhile."""
        generators = self._generators
        dataset = self._spec.dataset
        before = generators.read()
        known = generators.owners
        own_state = {} if self._spec.is_stream else worker_state.of_dataset(dataset)
        batch = fetch(indices, options)
        generators.refresh()
        late = {}
        for name in generators.owners.keys() & self.saved.keys():
            state = self.saved.pop(name)
            if generators.owners[name] is not known.get(name) and self._can_restore(name, state):
                late[name] = state
        if not late:
            return batch
        worker_state.load_datasets(dataset, own_state)
        generators.write(before | late)
        return fetch(indices, options)

    def _can_restore(self, name: str, state: PlainData) -> bool:
        if self._spec.is_stream:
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
    """A report hook that names a generator which was made too late for `seed=` to seed it."""

    def __init__(self, spec: FetchSpec, seeded: DiscoveredGenerators) -> None:
        self._is_stream = spec.is_stream
        self._seeded = seeded
        self._found = seeded.clone()
        self._searches = Schedule(EARLY_SEARCHES)
        self._latest = perf_counter()

    def __call__(self, report: WorkerReport) -> None:
        start = perf_counter()
        if self._searches.is_due(start - self._latest):
            for name in self._found.refresh():
                # A stream's own are mostly made anew for each pass.
                if name not in self._seeded and not (
                    self._is_stream and name in self._found.direct
                ):
                    report["unseeded_generator"] = name
            self._searches.note_done(perf_counter() - start)
        self._latest = start
