"""`StreamFetcher`, which batches an `IterableDataset`."""

from collections.abc import Callable, Iterator
from time import perf_counter

from stoker._types import Batch, Indices, Sample
from stoker.diagnostics.errors import add_note
from stoker.fetching.collation import bind
from stoker.fetching.config import FetchSpec
from stoker.fetching.sample_loop import WHOLE_BATCH, SampleLoop
from stoker.fetching.stream_seeding import StreamSeeding
from stoker.fetching.worker_state import WorkerState
from stoker.objects.stateful import clear_loaded_state, set_state
from stoker.randomness.generators import Generators, GeneratorStates
from stoker.transport.pool import Pool

_CANNOT_GO_ON = (
    "It is not skipped, as the stream ended with it: a generator cannot go on after an error, so "
    "the rest may be missing. Catch the error in __iter__."
)


class StreamFetcher:
    """Makes one epoch's batches from one worker's copy of a stream, after `open` or `resume`."""

    def __init__(
        self,
        spec: FetchSpec,
        pool: Pool,
        loop: SampleLoop,
        generators: Generators,
        seeding: StreamSeeding | None,
    ) -> None:
        self._spec = spec
        self._loop = loop
        self._generators = generators
        self.seeding = seeding
        self._collate = bind(spec.collate_fn, pool)
        self.iterator: Iterator[Sample] = iter(())
        #: The batches asked for, and the samples pulled, failed ones included.
        self.batches = 0
        self.samples = 0
        self.ended = False
        #: The generators' states at `iter()` and at the first pull, which a replay needs.
        self.start_states: list[GeneratorStates] = []
        #: Is given each batch's samples and `ended`, until it returns False.
        self.observer: Callable[[list[Sample], bool], bool] | None = None
        self._was_loaded = False
        #: The error of the latest sample, if that was skipped.
        self._last_error: Exception | None = None

    def progress(self) -> WorkerState:
        """Returns the part of the worker's state that says how far this pass has got."""
        state: WorkerState = {"batches": self.batches, "samples": self.samples, "ended": self.ended}
        if self.seeding is not None and self.seeding.own:
            state["own"] = self.seeding.is_split, self.seeding.own.read()
        return state

    def open(self) -> None:
        """Begins a pass over the stream."""
        if self.seeding is None:
            self.start_states = [self._generators.read()]
            self.iterator = iter(self._spec.dataset)
            return
        try:
            self.seeding.begin_pass()
            self.iterator = iter(self._spec.dataset)
        finally:
            self.seeding.seeder.restore()

    def resume(self, state: WorkerState) -> None:
        """Goes on from `state`, once the dataset has been given its own state, or has ended."""
        self._last_error = None
        if not state["ended"]:
            self._generators.write(next(iter(state["origins"]), {}))
            self.open()
            if "iterator" in state:
                set_state(self.iterator, state["iterator"])
            elif self.iterator is self._spec.dataset and "datasets" in state:
                set_state(
                    self.iterator, state["datasets"][0]
                )  # Its `__iter__` may have rewound it.
        if self.seeding is not None and "own" in state:
            self.seeding.is_split, own_states = state["own"]
            self.seeding.own.write(own_states)
        self.batches = state["batches"]
        self.samples = state["samples"]
        self.ended = state["ended"]
        self.start_states = list(state["origins"])
        self._was_loaded = "datasets" in state

    def rewind(self, start_states: list[GeneratorStates], *, was_loaded: bool) -> None:
        """Begins the pass again, from the generator states that it first had."""
        states = iter(start_states)
        self._generators.write(next(states, {}))
        self.open()
        self._generators.write(next(states, {}))
        self.batches = 0
        self.samples = 0
        self.ended = False
        self._last_error = None
        self._was_loaded = was_loaded

    def close(self) -> None:
        """Lets go of the iterator, whose `finally` blocks must run before a state is loaded."""
        self.iterator = iter(())

    def fetch(self, indices: Indices) -> Batch:
        """Returns the next batch, of as many samples as there are `indices`."""
        if self.ended and self._spec.batched:
            raise StopIteration
        self.ended = False
        if len(self.start_states) == 1:
            self.start_states = [*self.start_states, self._generators.read()]
        self.batches += 1
        loop = self._loop
        spec = self._spec
        first = self.samples
        size = len(indices) if spec.batched else 1
        loop.indices = range(first, first + size) if spec.batched else first
        try:
            samples = self._pull(size)
        finally:
            if self._was_loaded:
                clear_loaded_state(spec.dataset)
                self._was_loaded = False
        loop.indices = range(first, self.samples) if spec.batched else first
        if self.observer is not None and not self.observer(samples, self.ended):
            self.observer = None
        if self.ended and (spec.drop_last or not (samples or loop.failed)):
            raise StopIteration
        if loop.failed:
            loop.without_skipped([None] * (self.samples - first))
        return loop.collate(self._collate, samples if spec.batched else samples[0])

    def _pull(self, size: int) -> list[Sample]:
        loop = self._loop
        iterator = self.iterator
        status = self._loop.status
        samples: list[Sample] = []
        seed = None
        floor = loop.slow_floor
        last = perf_counter()
        if self.seeding is not None:
            loop.seeds = self.seeding.seeds_from(self.samples)
            seed = self.seeding.for_samples(loop.seeds)
        for position in range(size):
            if seed:
                seed(position)
            status[0] = position
            try:
                samples.append(next(iterator))
            except StopIteration:
                self.ended = True
                size = position
                break
            except Exception as error:
                self._fail(position, error)
            else:
                self._last_error = None
            if (now := perf_counter()) - last > floor:
                floor = loop.note_slow(position, now - last)
            last = now
        self.samples += size
        status[0] = WHOLE_BATCH
        if self.ended and (skipped := self._last_error) is not None:
            loop.failed.pop(size - 1, None)
            self._last_error = None
            add_note(skipped, _CANNOT_GO_ON)
            raise skipped
        return samples

    def _fail(self, position: int, error: Exception) -> None:
        loop = self._loop
        name = type(self._spec.dataset).__name__
        add_note(error, f"Raised by sample {self.samples + position} of this pass over {name}.")
        if len(loop.failed) >= loop.skip_errors:
            self.samples += position + 1
            self._last_error = None
            try:
                raise error
            finally:
                del error  # Its traceback has this frame.
        loop.failed[position] = error
        self._last_error = error
