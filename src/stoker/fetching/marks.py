"""A mark is what a worker needs to go on after a batch: in another process, or after its death.

It is a plain dict, and part of a saved state. Each key is there only where it applies:

    generators                  their states, by name
    drew                        whether any of them has moved
    datasets, iterator          what the user's own `state_dict` methods answered
    batches, samples, origins   a stream's place in this epoch
    ended                       whether the stream has run out
    own                         under `seed=`, the generators that a stream holds itself
    abandoned                   that `datasets` is from the middle of an earlier pass
    unsaved                     why the user's state could not be had
"""

import functools
from collections.abc import Callable
from typing import Any

from stoker.diagnostics.errors import StateError
from stoker.fetching.streams import StreamFetcher
from stoker.randomness.generators import Generators, States, global_generators
from stoker.saving.stateful import ask, is_stateful, stateful_datasets, tell, tell_after_its_end

Mark = dict[str, Any]

_PLACE = ("batches", "samples", "origins", "own", "iterator")


def merged(mark: Mark, changes: Mark) -> Mark:
    result = mark | changes
    if "generators" in mark and "generators" in changes:
        result["generators"] = mark["generators"] | changes["generators"]
    for outdated in ("unsaved", "abandoned"):
        if outdated in mark and outdated not in changes:
            del result[outdated]
    return result


def for_next_epoch(mark: Mark) -> Mark:
    kept = {key: value for key, value in mark.items() if key not in _PLACE}
    is_midway = "batches" in mark and "datasets" in mark and not mark["ended"]
    return kept | ({"abandoned": True} if is_midway else {})


def for_another_rank(mark: Mark) -> Mark:
    """Only how far to replay. All else describes the other rank's data."""
    return {"batches": mark["batches"], "origins": [], "ended": False} if "batches" in mark else {}


def needs_replay(mark: Mark) -> bool:
    return "batches" in mark and not (mark["ended"] or "datasets" in mark or "iterator" in mark)


def check_fits(dataset: Any, mark: Mark) -> None:
    saved, own = len(mark.get("datasets", ())), len(list(stateful_datasets(dataset)))
    if saved and saved != own:
        raise StateError(
            f"the state holds that of {saved} datasets with their own state_dict, "
            f"and this loader has {own}"
        )


def load_datasets(dataset: Any, mark: Mark) -> None:
    # Until a generator function is first pulled, its state is that of the end of its last pass.
    may_be_spent = mark.get("ended") or mark.get("batches") == 0
    for part, state in zip(stateful_datasets(dataset), mark.get("datasets", ()), strict=False):
        (tell_after_its_end if may_be_spent else tell)(part, state)


class Marker:
    """Takes one worker's marks."""

    def __init__(
        self, dataset: Any, stream: StreamFetcher | None, find: Callable[[], Generators]
    ) -> None:
        self._dataset, self._stream, self._find = dataset, stream, find
        self._parts = list(stateful_datasets(dataset))
        #: The generators' states at the last mark, if marks hold them.
        self._states: States | None = None
        self._is_first = True

    @functools.cached_property
    def _generators(self) -> Generators:
        return self._find()

    @property
    def is_needed(self) -> bool:
        return bool(self._states or self._parts or self._stream)

    def follow_generators(self) -> None:
        self._states = self._generators.read()

    def begin(self, mark: Mark, batch_size: int) -> None:
        """Go to `mark`, which is empty at the start of an epoch."""
        stream = self._stream
        if mark:
            self._generators.write(mark.get("generators", {}))
            with self._generators.kept():
                load_datasets(self._dataset, mark)
                if stream is not None and needs_replay(mark):
                    stream.replay(mark, batch_size)
                elif stream is not None and "batches" in mark:
                    stream.take_up(mark)
                own = stream.seeding.own if stream and stream.seeding else Generators()
                reached = own.read()
            own.write(reached)
        if stream is not None and "batches" not in mark:
            stream.open()

    def take(self) -> Mark:
        """Of the generators, only those that have moved since the last mark."""
        stream = self._stream
        mark = self._answers() if self._parts or stream else {}
        if stream is not None:
            mark |= stream.place()
        if self._states is not None:
            before, self._states = self._states, self._generators.read()
            moved = {name: s for name, s in self._states.items() if s != before[name]}
            # A `worker_init_fn` may seed from the clock, so the first mark has them all.
            if moved or self._is_first:
                mark["generators"] = self._states if self._is_first else moved
            if moved:
                mark["drew"] = True
        if stream is not None and (self._is_first or self._states is None):
            mark["origins"] = stream.origins
        self._is_first = False
        return mark

    def _answers(self) -> Mark:
        iterator = None if self._stream is None else self._stream.iterator
        answers: Mark = {}
        try:
            if self._parts:
                # Nobody may ever save, so a `state_dict` that draws must not change the data.
                with global_generators().kept():
                    answers["datasets"] = list(map(ask, self._parts))
            if iterator is not self._dataset and is_stateful(iterator):
                answers["iterator"] = ask(iterator)
        except Exception as error:  # A run that never saves must not fail for this.
            return {"unsaved": f"{type(error).__name__}: {error}"}
        return answers
