"""The format of a saved state, and the checks that it fits a loader.

Format 2 is a dict of plain data. Keys beside these are left to whoever added them.

    format_version
    state, or state_of_rank_N     a tuple of a checksum and a `StateBody`

`torch.distributed.checkpoint` takes dicts and lists apart, and loads only the keys that a new
loader's state has too. It keeps a tuple whole. Of ranks that save the same key it keeps one, so the
key names the rank, unless any rank can go on exactly from any other's state.

Format 1 had `checksum` and the body's keys beside `format_version`.
"""

from collections.abc import Mapping
from typing import TypedDict

from stoker._types import PlainData, UserDataset
from stoker.checkpoint.file_contents import describe_files
from stoker.config import LoaderConfig
from stoker.diagnostics.errors import StateError
from stoker.fetching.worker_state import WorkerState
from stoker.objects.serialization import checksum, copy_plain
from stoker.objects.stateful import has_stateful_dataset
from stoker.randomness.generators import GeneratorStates
from stoker.sampling import builtin, cursor_factory
from stoker.sampling.cursor import CursorState
from stoker.sampling.sampler_info import SamplerInfo, group_rank_and_world

#: What `DataLoader.state_dict()` returns.
StateDict = dict[str, PlainData]

VERSION = 2
OTHER_SPLIT = (
    "saved with another split: the dataset's Subset has other indices, or its ConcatDataset other "
    "parts. Seed random_split, or save its indices."
)
_SHARED_KEY = "state"
_RANKS_KEY = "state_of_rank_"


class LoaderDescription(TypedDict, total=False):
    """The options of the loader that saved a state, which `check_fit` compares."""

    #: The dataset's length. A stream's is None.
    length: int | None
    stream: bool
    seed: int | None
    num_workers: int
    batch_size: int | None
    batched: bool
    #: The sampler's class, with a built-in one's options.
    sampler: str
    #: Whether the loader has a `generator`.
    generator: bool
    rank: int
    world_size: int

    # Format 1 lacks the rest.
    #: The options of a built-in `BatchSampler`.
    batcher_size: int | None
    drop_last: bool | None
    #: What a built-in sampler draws from.
    order: str | None
    #: The checksum of the dataset's split.
    selection: int
    #: The counts and checksums of the dataset's files. It is absent if there are none.
    files: str


class Position(TypedDict):
    """How far an unfinished epoch had got."""

    epoch: int
    cursor: CursorState
    shared_seed: int | None
    #: The worker whose batch comes next.
    turn: int
    #: How many batches were delivered, and how many samples `skip_errors` left out.
    delivered: int
    skipped: int
    in_order: bool


class SamplerState(TypedDict):
    """A sampler's own state between epochs, and whether the sampler had run out."""

    state: PlainData
    spent: bool


class StateBody(TypedDict):
    """All that a loader needs to go on exactly."""

    loader: LoaderDescription
    #: The number of the next epoch to begin.
    epoch: int
    #: The latest argument of the loader's `set_epoch`.
    told: int | None
    #: The main process's generators that the loader uses, and the sampler's epoch.
    generators: GeneratorStates
    sampler: SamplerState | None
    #: With workers, the own states of the datasets that new workers begin with.
    datasets: list[PlainData]
    #: The workers' base seed and states, if they are to go on.
    base_seed: int | None
    marks: list[WorkerState]
    #: Whether the order or the samples are known to depend on generators.
    draws: bool
    #: None between epochs.
    position: Position | None


_FORMAT_1_KEYS = ["loader", "epoch", "told", "generators", "sampler", "datasets"]
_FORMAT_1_KEYS += ["base_seed", "marks", "draws", "position"]


def key_for(config: LoaderConfig, sampler_info: SamplerInfo) -> str:
    """Returns the key under which this loader's state goes, at any position."""
    rank, world_size = group_rank_and_world()
    if world_size == 1:
        return _SHARED_KEY
    is_shared = (
        config.seed is not None
        and cursor_factory.is_seekable(sampler_info)
        and (config.in_order or not config.num_workers)
        and not config.is_stream
        and not has_stateful_dataset(config.dataset)
    )
    return _SHARED_KEY if is_shared else f"{_RANKS_KEY}{rank}"


def encode(body: StateBody, key: str) -> StateDict:
    """Returns a copy of `body` in the current format, with its checksum."""
    return {"format_version": VERSION, key: (checksum(body), copy_plain(body))}


def decode(state: object) -> StateBody:
    """Returns a copy of the body of a state in any format, or raises `StateError`."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        what = (
            "has no format_version"
            if isinstance(state, Mapping)
            else f"is a {type(state).__name__}"
        )
        raise StateError(f"this is not a state from Stoker's DataLoader.state_dict(): it {what}")
    check_version(state["format_version"], VERSION)
    is_old = state["format_version"] == 1
    stored_sum, body = _open_format_1(state) if is_old else _open(state)
    if type(stored_sum) is not int or checksum(body, with_sizes=not is_old) != stored_sum:
        raise StateError(
            "the state is damaged: its checksum shows that it changed after it was saved"
        )
    # Format 1's checksum cannot see that an empty worker state is gone.
    saved = body["loader"]
    has_worker_states = body["position"] is not None and (saved["seed"] is None or saved["stream"])
    if has_worker_states and len(body["marks"]) != max(saved["num_workers"], 1):
        raise StateError("the state is damaged: it does not have a mark for each worker")
    return copy_plain(body)  # type: ignore[no-any-return]


def _open(state: Mapping[str, PlainData]) -> tuple[object, PlainData]:
    keys = [key for key in state if key == _SHARED_KEY or str(key).startswith(_RANKS_KEY)]
    if not keys:
        raise StateError(f"the state is damaged: it lacks {_SHARED_KEY!r}")
    rank, _ = group_rank_and_world()
    own = f"{_RANKS_KEY}{rank}"
    entry = state[key := own if own in keys else keys[0]]
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        raise StateError(f"the state is damaged: {key!r} is not a checksum and a body")
    stored_sum, body = entry
    return stored_sum, body


def _open_format_1(state: Mapping[str, PlainData]) -> tuple[object, PlainData]:
    # torch.distributed.checkpoint does not store an empty dict.
    state = {"generators": {}, **state}
    if missing := [key for key in (*_FORMAT_1_KEYS, "checksum") if key not in state]:
        raise StateError(f"the state is damaged: it lacks {', '.join(map(repr, missing))}")
    return state["checksum"], {key: state[key] for key in _FORMAT_1_KEYS}


def check_version(version: object, newest: int) -> None:
    """Raises `StateError` unless `version` is a format that this release reads."""
    if type(version) is not int or version < 1:
        raise StateError(f"the state is damaged: its format_version is {version!r}")
    if version > newest:
        raise StateError(
            f"the state has format version {version}, which is newer than the {newest} that this "
            "release reads. Upgrade Stoker."
        )


def is_of_main_process(body: StateBody) -> bool:
    """Returns whether the worker states are of the main process's own dataset, between epochs."""
    return body["position"] is None and body["loader"]["num_workers"] == 0


def describe(config: LoaderConfig, sampler_info: SamplerInfo) -> LoaderDescription:
    """Returns the options that must be alike in a loader which goes on from this one."""
    batch_sampler = builtin.split(sampler_info.sampler).batch_sampler
    is_stream = config.is_stream
    description: LoaderDescription = {
        "length": None if is_stream else _length(config.dataset),  # A stream's may be slow.
        "stream": is_stream,
        "seed": config.seed,
        "num_workers": int(config.num_workers),
        "batch_size": None if config.batch_size is None else int(config.batch_size),
        "batched": config.batched,
        "sampler": "none" if is_stream else cursor_factory.name_of(sampler_info),
        "generator": config.generator is not None,
        "rank": sampler_info.rank,
        "world_size": sampler_info.world_size,
        "batcher_size": None if batch_sampler is None else int(batch_sampler.batch_size),
        "drop_last": None if batch_sampler is None else bool(batch_sampler.drop_last),
        "order": None if is_stream else cursor_factory.extent_of(sampler_info),
    }
    if files := describe_files(config.dataset):
        description["files"] = files
    return description


def _length(dataset: UserDataset) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def check_fit(body: StateBody, ours: LoaderDescription, sampler_info: SamplerInfo) -> None:
    """Raises `StateError` if the state does not fit a loader. The split is checked separately."""
    saved = body["loader"]
    is_seeded = ours["seed"] is not None
    is_seekable = is_seeded and not ours["stream"] and cursor_factory.is_seekable(sampler_info)
    is_between = body["position"] is None
    elastic = "With seed=, a map-style dataset and a built-in sampler, any number resumes."
    splits = "A stream splits itself by worker, so its data depends on their number."
    changed = (
        "The files have changed, so samples would repeat or be missed. Give the dataset the files "
        "that it had then, in the same order, or begin a new epoch without loading this state."
    )
    # What must be equal, what to call it, and what to do about it.
    rules = [
        ("stream", True, "an IterableDataset", ""),
        ("files", True, "a dataset of", changed),
        ("length", True, "a dataset of length", "The order of an epoch depends on the length."),
        ("seed", True, "seed", ""),
        ("sampler", True, "the sampler", ""),
        ("generator", not is_seeded, "a generator", ""),
        ("num_workers", not is_seeded, "num_workers", "Without seed=, the data depends on it."),
        ("num_workers", ours["stream"] and not is_between, "num_workers", splits),
        ("world_size", not is_seekable and not (is_seeded and is_between), "world size", elastic),
        ("batch_size", not is_seekable and not is_between, "batch_size", ""),
        ("batched", not is_between, "batching", ""),
        ("batcher_size", not is_seekable and not is_between, "a BatchSampler of batch_size", ""),
        ("drop_last", not is_between, "drop_last", ""),
        ("order", not is_between, "a sampler of", ""),
    ]
    for key, matters, name, advice in rules:
        if matters and saved.get(key, ours.get(key)) != ours.get(key):
            raise StateError(
                f"the state was saved with {name}: {saved.get(key)}, "
                f"and this loader has {ours.get(key)}. {advice}".strip()
            )


def saved_selection(body: StateBody, sampler_info: SamplerInfo) -> int | None:
    """Returns the checksum that the dataset's split must have, if the state says."""
    saved = body["loader"]
    is_own = (saved["rank"], saved["world_size"]) == (sampler_info.rank, sampler_info.world_size)
    # Ranks may each have a Subset of their own, unless a sampler deals one dataset out to them.
    return saved.get("selection") if is_own or sampler_info.distributed is not None else None
