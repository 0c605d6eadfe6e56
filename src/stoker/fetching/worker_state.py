"""`WorkerState`: what a worker needs to go on after a batch, on resume or after its death."""

from collections.abc import Iterable, Iterator
from typing import TypedDict, cast

from stoker._types import PlainData, Reduction, UserDataset, UserObject
from stoker.diagnostics.errors import StateError
from stoker.fetching import digests
from stoker.objects.serialization import is_quick_to_copy, to_plain
from stoker.objects.stateful import is_stateful, set_exhausted_state, set_state, stateful_datasets
from stoker.randomness.generators import GeneratorStates, global_generators

#: The indices and options of a task as plain data, and the checksums of its batch if it gave one.
RedoStep = tuple[PlainData, digests.Leaves | None]


class WorkerState(TypedDict, total=False):
    """One worker's state after a batch. Each key is present only where it applies.

    The keys are part of the saved format, in which these states are the `marks`. A worker reports
    only what has changed, and `merged` adds that to its last state.
    """

    generators: GeneratorStates
    #: Whether any generator has moved.
    drew: bool
    #: What the user's own `state_dict` methods returned.
    datasets: list[PlainData]
    iterator: PlainData
    #: The error of the user's `state_dict`, if it failed.
    unsaved: str

    # For a map-style dataset.
    #: The tasks since `generators` and `datasets` were read, which a resume runs again.
    steps: Iterable[RedoStep]
    #: In a report only: one more of those.
    step: RedoStep
    #: Whether the dataset's own state was the same at every reading.
    constant: bool

    # For a stream.
    #: How far this pass has got, and whether it has run out.
    batches: int
    samples: int
    ended: bool
    #: The generators' states at `iter()` and at the first sample.
    origins: list[GeneratorStates]
    #: Under `seed=`: whether the stream splits itself, and the generators that it holds itself.
    own: tuple[bool | None, GeneratorStates]
    #: The state before an earlier batch, to replay from.
    snapshot: "WorkerState"
    #: Checksums of the batches since the snapshot, or since the pass began.
    digest: list[int]
    #: That `datasets` is from the middle of an earlier pass.
    abandoned: bool


_STREAM_POSITION = ("batches", "samples", "origins", "own", "iterator", "snapshot", "digest")


class _LinkedSteps:
    """A list of steps that shares all but its last with the list of the state before."""

    __slots__ = ("earlier", "last")

    def __init__(self, earlier: Iterable[RedoStep], last: RedoStep) -> None:
        self.earlier = earlier
        self.last = last

    def __iter__(self) -> Iterator[RedoStep]:
        steps: Iterable[RedoStep] = self
        latest = []
        while type(steps) is _LinkedSteps:
            latest.append(steps.last)
            steps = steps.earlier
        return iter([*steps, *reversed(latest)])

    def __reduce__(self) -> Reduction:
        return list, (list(self),)


def merged(state: WorkerState, changes: WorkerState) -> WorkerState:
    """Returns the state after a worker's report of `changes`."""
    result = state | changes
    if "generators" in state and "generators" in changes:
        result["generators"] = state["generators"] | changes["generators"]
    if "step" in changes:
        result["steps"] = _LinkedSteps(state.get("steps", ()), result.pop("step"))
    if "batches" in changes:
        for outdated in ("datasets", "iterator", "abandoned"):
            if outdated in state and outdated not in changes:
                del result[outdated]
    if "unsaved" in state and has_own_state(changes):
        del result["unsaved"]
    return result


def for_saving(state: WorkerState) -> WorkerState:
    """Returns the state as plain data."""
    return {**state, "steps": list(state["steps"])} if "steps" in state else state


def for_next_epoch(state: WorkerState) -> WorkerState:
    """Returns what a persistent worker keeps of its state when a new epoch begins."""
    kept = cast(WorkerState, {k: v for k, v in state.items() if k not in _STREAM_POSITION})
    if "batches" in state and not state["ended"]:
        for source in (state, state.get("snapshot", {})):
            if "datasets" in source:
                return {**kept, "datasets": source["datasets"], "abandoned": True}
    return kept


def for_another_rank(state: WorkerState) -> WorkerState:
    """Returns only how far to replay a stream. All else describes the other rank's data."""
    if "batches" not in state:
        return {}
    return {"batches": state["batches"], "origins": [], "ended": False}


def has_own_state(state: WorkerState) -> bool:
    """Returns whether the state holds anything from the user's own `state_dict` methods."""
    return "datasets" in state or "iterator" in state or "snapshot" in state


def needs_replay(state: WorkerState) -> bool:
    """Returns whether a stream has no state of its own, and so must be read from its start."""
    return "batches" in state and not (state["ended"] or has_own_state(state))


def check_fits(dataset: UserDataset, state: WorkerState) -> None:
    """Raises `StateError` if the state is of another number of stateful datasets."""
    saved = len(state.get("datasets") or state.get("snapshot", {}).get("datasets", ()))
    if saved and saved != (own := len(_parts_for(dataset, saved))):
        raise StateError(
            f"the state holds that of {saved} datasets with their own state_dict, "
            f"and this loader has {own}"
        )


def read_own_states(
    parts: list[UserDataset], iterator: UserObject = None, seconds: float | None = None
) -> WorkerState | None:
    """Calls the `state_dict` of datasets and of a stream's iterator, and notes if one fails.

    Returns None if copying the results would take longer than `seconds`.
    """
    state: WorkerState = {}
    try:
        # Nobody may ever save, so a `state_dict` that draws must not change the data.
        with global_generators().preserved():
            if parts:
                state["datasets"] = [part.state_dict() for part in parts]
            if is_stateful(iterator) and not any(iterator is part for part in parts):
                state["iterator"] = iterator.state_dict()
        if seconds is not None and not is_quick_to_copy(state, seconds):
            return None
        return cast(WorkerState, to_plain(state))
    except Exception as error:  # A run that never saves must not fail for this.
        return {"unsaved": f"{type(error).__name__}: {error}"}


def of_dataset(dataset: UserDataset) -> WorkerState:
    """Returns the own state of a dataset in this process, as it is now."""
    parts = stateful_datasets(dataset)
    return (read_own_states(parts) or {}) if parts else {}


def load_datasets(dataset: UserDataset, state: WorkerState, *, is_checked: bool = False) -> None:
    """Gives the stateful datasets their own states.

    `is_checked` says that the batches which follow are compared with saved checksums.
    """
    if not (own_states := state.get("datasets")):
        return
    # Until a generator function is first pulled, its state is that of the end of its last pass.
    may_be_exhausted = state.get("ended") or state.get("batches") == 0
    for part, own_state in zip(_parts_for(dataset, len(own_states)), own_states, strict=False):
        if may_be_exhausted:
            set_exhausted_state(part, own_state, warns=not is_checked)
        else:
            set_state(part, own_state)


def _parts_for(dataset: UserDataset, count: int) -> list[UserDataset]:
    """Returns the datasets that `count` saved states belong to. Format 1 saved TensorDicts too."""
    parts = stateful_datasets(dataset)
    return parts if len(parts) == count else stateful_datasets(dataset, with_tensordicts=True)
