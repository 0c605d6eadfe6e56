"""The envelope of a saved state, and the checks that it fits a loader.

Format 1 is a dict of plain data. Keys beside these are left to whoever added them.

    format_version, checksum
    loader        what `describe` gives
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
from stoker.sampling import opening
from stoker.sampling.layout import Layout
from stoker.saving.plain import checksum, copy_plain

State = dict[str, Any]

VERSION = 1
_KEYS = ["loader", "epoch", "told", "generators", "sampler", "datasets"]
_KEYS += ["base_seed", "marks", "draws", "position"]


def seal(body: State) -> State:
    return {"format_version": VERSION, "checksum": checksum(body), **copy_plain(body)}


def unseal(state: object) -> State:
    if not isinstance(state, Mapping) or "format_version" not in state:
        what = (
            "has no format_version"
            if isinstance(state, Mapping)
            else f"is a {type(state).__name__}"
        )
        raise StateError(f"this is not a state from Stoker's DataLoader.state_dict(): it {what}")
    check_version(state["format_version"], VERSION)
    if missing := [key for key in (*_KEYS, "checksum") if key not in state]:
        raise StateError(f"the state is damaged: it lacks {', '.join(map(repr, missing))}")
    body = {key: state[key] for key in _KEYS}
    if type(state["checksum"]) is not int or checksum(body) != state["checksum"]:
        raise StateError(
            "the state is damaged: its checksum shows that it changed after it was saved"
        )
    return copy_plain(body)  # type: ignore[no-any-return]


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


def describe(loader: DataLoader[Any], layout: Layout, seed: int | None) -> State:
    dataset = loader.dataset
    is_stream = isinstance(dataset, IterableDataset)
    return {
        "length": None if is_stream else _length(dataset),  # A stream's may cost a pass over it.
        "stream": is_stream,
        "seed": seed,
        "num_workers": int(loader.num_workers),
        "batch_size": None if loader.batch_size is None else int(loader.batch_size),
        "batched": _torch.is_batched(loader),
        "sampler": "none" if is_stream else opening.name_of(layout),
        "generator": loader.generator is not None,
        "rank": layout.rank,
        "world_size": layout.world,
    }


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def check_fit(body: State, ours: State, layout: Layout) -> None:
    saved, is_seeded = body["loader"], ours["seed"] is not None
    is_placed = is_seeded and not ours["stream"] and opening.is_placed(layout)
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
    ]
    for key, matters, name, advice in rules:
        if matters and saved[key] != ours[key]:
            raise StateError(
                f"the state was saved with {name}: {saved[key]}, and this loader has {ours[key]}. "
                f"{advice}".strip()
            )
