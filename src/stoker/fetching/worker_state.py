"""A mark is what a worker needs to go on after a batch: in another process, or after its death.

It is a plain dict, and part of a saved state. Each key is there only where it applies:

    generators                  their states, by name
    drew                        whether any of them has moved
    datasets, iterator          what the user's own `state_dict` methods answered
    steps                       a map-style dataset's tasks since those two, and their checksums
    constant                    whether the dataset's own state was the same at every reading
    batches, samples, origins   a stream's place in this epoch
    ended                       whether the stream has run out
    own                         under `seed=`, the generators that a stream holds itself
    snapshot                    a stream's mark from before an earlier batch, to replay from
    digest                      checksums of the stream's batches since then, or since it began
    abandoned                   that `datasets` is from the middle of an earlier pass
    unsaved                     why the user's state could not be had

A worker reports only what has changed, which `merged` adds to its last mark.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from stoker.diagnostics.errors import StateError
from stoker.objects.serialization import is_quick_to_copy, to_plain
from stoker.objects.stateful import is_stateful, set_exhausted_state, set_state, stateful_datasets
from stoker.randomness.generators import global_generators

WorkerState = dict[str, Any]

_PLACE = ("batches", "samples", "origins", "own", "iterator", "snapshot", "digest")


class _Steps:
    """A list of steps that shares all but its last with the list of the mark before."""

    __slots__ = ("earlier", "last")

    def __init__(self, earlier: Iterable[Any], last: Any) -> None:
        self.earlier = earlier
        self.last = last

    def __iter__(self) -> Iterator[Any]:
        steps: Iterable[Any] = self
        latest = []
        while type(steps) is _Steps:
            latest.append(steps.last)
            steps = steps.earlier
        return iter([*steps, *reversed(latest)])

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def merged(mark: WorkerState, changes: WorkerState) -> WorkerState:
    """The mark after a worker's report of `changes`."""
    result = mark | changes
    if "generators" in mark and "generators" in changes:
        result["generators"] = mark["generators"] | changes["generators"]
    if "step" in changes:
        result["steps"] = _Steps(mark.get("steps", ()), result.pop("step"))
    if "batches" in changes:
        for outdated in ("datasets", "iterator", "abandoned"):
            if outdated in mark and outdated not in changes:
                del result[outdated]
    if "unsaved" in mark and has_own_state(changes):
        del result["unsaved"]
    return result


def for_saving(mark: WorkerState) -> WorkerState:
    return mark | {"steps": list(mark["steps"])} if "steps" in mark else mark


def for_next_epoch(mark: WorkerState) -> WorkerState:
    kept = {key: value for key, value in mark.items() if key not in _PLACE}
    if "batches" in mark and not mark["ended"]:
        for source in (mark, mark.get("snapshot", {})):
            if "datasets" in source:
                return kept | {"datasets": source["datasets"], "abandoned": True}
    return kept


def for_another_rank(mark: WorkerState) -> WorkerState:
    """Only how far to replay. All else describes the other rank's data."""
    return {"batches": mark["batches"], "origins": [], "ended": False} if "batches" in mark else {}


def has_own_state(mark: WorkerState) -> bool:
    return "datasets" in mark or "iterator" in mark or "snapshot" in mark


def needs_replay(mark: WorkerState) -> bool:
    """Whether a stream has no state of its own, and so must be read again from its start."""
    return "batches" in mark and not (mark["ended"] or has_own_state(mark))


def check_fits(dataset: Any, mark: WorkerState) -> None:
    saved = len(mark.get("datasets") or mark.get("snapshot", {}).get("datasets", ()))
    if saved and saved != (own := len(_parts_for(dataset, saved))):
        raise StateError(
            f"the state holds that of {saved} datasets with their own state_dict, "
            f"and this loader has {own}"
        )


def own_states(
    parts: list[Any], iterator: Any = None, seconds: float | None = None
) -> WorkerState | None:
    """What the `state_dict` of datasets and of a stream's iterator answer, or why they fail.

    Returns None if copying the answers would take longer than `seconds`.
    """
    answers: WorkerState = {}
    try:
        # Nobody may ever save, so a `state_dict` that draws must not change the data.
        with global_generators().preserved():
            if parts:
                answers["datasets"] = [part.state_dict() for part in parts]
            if is_stateful(iterator) and not any(iterator is part for part in parts):
                answers["iterator"] = iterator.state_dict()
        if seconds is not None and not is_quick_to_copy(answers, seconds):
            return None
        return to_plain(answers)  # type: ignore[no-any-return]
    except Exception as error:  # A run that never saves must not fail for this.
        return {"unsaved": f"{type(error).__name__}: {error}"}


def of_dataset(dataset: Any) -> WorkerState:
    """The own state of a dataset in this process, as it is now."""
    parts = stateful_datasets(dataset)
    return (own_states(parts) or {}) if parts else {}


def load_datasets(dataset: Any, mark: WorkerState, *, is_checked: bool = False) -> None:
    """`is_checked` says that the batches which follow are compared with saved checksums."""
    if not (states := mark.get("datasets")):
        return
    # Until a generator function is first pulled, its state is that of the end of its last pass.
    may_be_spent = mark.get("ended") or mark.get("batches") == 0
    for part, state in zip(_parts_for(dataset, len(states)), states, strict=False):
        if may_be_spent:
            set_exhausted_state(part, state, warns=not is_checked)
        else:
            set_state(part, state)


def _parts_for(dataset: Any, count: int) -> list[Any]:
    """The datasets that `count` saved states belong to. Format 1 saved TensorDicts too."""
    parts = stateful_datasets(dataset)
    return parts if len(parts) == count else stateful_datasets(dataset, with_tensordicts=True)
