"""The envelope of a saved state, and the checks that it fits a loader.

Format 2 is a dict of plain data. Keys beside these are left to whoever added them.

    format_version
    state, or state_of_rank_N     a tuple of a checksum and a body

`torch.distributed.checkpoint` takes dicts and lists apart, and loads only the keys that a new
loader's state has too. It keeps a tuple whole. Of ranks that save the same key it keeps one, so the
key names the rank, unless any rank can go on exactly from any other's state.

Format 1 had `checksum` and the body's keys beside `format_version`. The body is a dict:

    loader        what `describe` gives, and `selection`: a checksum of the dataset's split
    epoch         the number of the next epoch to begin
    told          the latest argument of the loader's `set_epoch`
    generators    those of the training process that the loader uses, and the sampler's epoch
    sampler       between epochs, the sampler's own state if it has one
    datasets      with workers, the own state of the dataset that they begin with
    base_seed     with `marks`, what workers need to go on; see `fetching/marks.py`
    marks
    draws         whether the order or the samples are known to depend on generators
    position      None between epochs
"""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker import _torch
from stoker.diagnostics.errors import StateError
from stoker.objects.serialization import checksum, copy_plain
from stoker.objects.stateful import has_stateful_dataset
from stoker.sampling import builtin, cursor_factory
from stoker.sampling.sampler_info import SamplerInfo, group_rank_and_world

State = dict[str, Any]

VERSION = 2
OTHER_SPLIT = (
    "saved with another split: the dataset's Subset has other indices, or its ConcatDataset other "
    "parts. Seed random_split, or save its indices."
)
_SHARED_KEY = "state"
_RANKS_KEY = "state_of_rank_"
_KEYS = ["loader", "epoch", "told", "generators", "sampler", "datasets"]
_KEYS += ["base_seed", "marks", "draws", "position"]


def key_for(loader: DataLoader[Any], sampler_info: SamplerInfo, seed: int | None) -> str:
    """The key under which this loader's body goes, at any position."""
    rank, world = group_rank_and_world()
    if world == 1:
        return _SHARED_KEY
    is_shared = (
        seed is not None
        and cursor_factory.is_seekable(sampler_info)
        and (_torch.is_in_order(loader) or not loader.num_workers)
        and not isinstance(loader.dataset, IterableDataset)
        and not has_stateful_dataset(loader.dataset)
    )
    return _SHARED_KEY if is_shared else f"{_RANKS_KEY}{rank}"


def encode(body: State, key: str) -> State:
    return {"format_version": VERSION, key: (checksum(body), copy_plain(body))}


def decode(state: object) -> State:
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
    # Format 1's checksum cannot see that an empty mark is gone.
    saved = body["loader"]
    has_marks = body["position"] is not None and (saved["seed"] is None or saved["stream"])
    if has_marks and len(body["marks"]) != max(saved["num_workers"], 1):
        raise StateError("the state is damaged: it does not have a mark for each worker")
    return copy_plain(body)  # type: ignore[no-any-return]


def _open(state: Mapping[str, Any]) -> tuple[object, Any]:
    keys = [key for key in state if key == _SHARED_KEY or str(key).startswith(_RANKS_KEY)]
    if not keys:
        raise StateError(f"the state is damaged: it lacks {_SHARED_KEY!r}")
    own = f"{_RANKS_KEY}{group_rank_and_world()[0]}"
    sealed = state[key := own if own in keys else keys[0]]
    if not isinstance(sealed, tuple | list) or len(sealed) != 2:
        raise StateError(f"the state is damaged: {key!r} is not a checksum and a body")
    return sealed[0], sealed[1]


def _open_format_1(state: Mapping[str, Any]) -> tuple[object, State]:
    # torch.distributed.checkpoint does not store an empty dict.
    state = {"generators": {}, **state}
    if missing := [key for key in (*_KEYS, "checksum") if key not in state]:
        raise StateError(f"the state is damaged: it lacks {', '.join(map(repr, missing))}")
    return state["checksum"], {key: state[key] for key in _KEYS}


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise StateError(f"the state is damaged: its format_version is {version!r}")
    if version > newest:
        raise StateError(
            f"the state has format version {version}, which is newer than the {newest} that this "
            "release reads. Upgrade Stoker."
        )


def is_for_trainer(body: State) -> bool:
    """Whether its marks are of the training process's own dataset, and so are loaded at once."""
    return body["position"] is None and body["loader"]["num_workers"] == 0


def describe(loader: DataLoader[Any], sampler_info: SamplerInfo, seed: int | None) -> State:
    """What must be alike in a loader that goes on from this one. Format 1 lacks the last three."""
    dataset, batcher = loader.dataset, builtin.split(sampler_info.sampler)[0]
    is_stream = isinstance(dataset, IterableDataset)
    return {
        "length": None if is_stream else _length(dataset),  # A stream's may cost a pass over it.
        "stream": is_stream,
        "seed": seed,
        "num_workers": int(loader.num_workers),
        "batch_size": None if loader.batch_size is None else int(loader.batch_size),
        "batched": _torch.is_batched(loader),
        "sampler": "none" if is_stream else cursor_factory.name_of(sampler_info),
        "generator": loader.generator is not None,
        "rank": sampler_info.rank,
        "world_size": sampler_info.world,
        "batcher_size": None if batcher is None else int(batcher.batch_size),
        "drop_last": None if batcher is None else bool(batcher.drop_last),
        "order": None if is_stream else cursor_factory.extent_of(sampler_info),
    }


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def check_fit(body: State, ours: State, sampler_info: SamplerInfo) -> None:
    """Raise `StateError` if the state does not fit, apart from `saved_selection`."""
    saved, is_seeded = body["loader"], ours["seed"] is not None
    is_placed = is_seeded and not ours["stream"] and cursor_factory.is_seekable(sampler_info)
    is_between = body["position"] is None
    elastic = "With seed=, a map-style dataset and one of torch's samplers, any number resumes."
    splits = "A stream splits itself by worker, so its data depends on their number."
    # What must be equal, what to call it, and what to do about it.
    rules = [
        ("stream", True, "an IterableDataset", ""),
        ("length", True, "a dataset of length", "The order of an epoch depends on the length."),
        ("seed", True, "seed", ""),
        ("sampler", True, "the sampler", ""),
        ("generator", not is_seeded, "a generator", ""),
        ("num_workers", not is_seeded, "num_workers", "Without seed=, the data depends on it."),
        ("num_workers", ours["stream"] and not is_between, "num_workers", splits),
        ("world_size", not is_placed and not (is_seeded and is_between), "world size", elastic),
        ("batch_size", not is_placed and not is_between, "batch_size", ""),
        ("batched", not is_between, "batching", ""),
        ("batcher_size", not is_placed and not is_between, "a BatchSampler of batch_size", ""),
        ("drop_last", not is_between, "drop_last", ""),
        ("order", not is_between, "a sampler of", ""),
    ]
    for key, matters, name, advice in rules:
        if matters and saved.get(key, ours[key]) != ours[key]:
            raise StateError(
                f"the state was saved with {name}: {saved[key]}, and this loader has {ours[key]}. "
                f"{advice}".strip()
            )


def saved_selection(body: State, sampler_info: SamplerInfo) -> int | None:
    """The checksum that the dataset's split must have, if the state says."""
    saved = body["loader"]
    is_own = (saved["rank"], saved["world_size"]) == (sampler_info.rank, sampler_info.world)
    # Ranks may each have a Subset of their own, unless a sampler deals one dataset out to them.
    return saved.get("selection") if is_own or sampler_info.distributed is not None else None
