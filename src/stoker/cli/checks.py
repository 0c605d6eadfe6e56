"""The doctor's checks: that the batches equal torch's, and that a resume is exact."""

import itertools
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker import DataLoader
from stoker._types import AnyLoader, Batch
from stoker.cli.targets import one_line
from stoker.cli.trials import Trials
from stoker.loader import extension
from stoker.loader.extension import DEFAULTS, batch_signature

_BATCHES_COMPARED = 6


def compare_with_torch(trials: Trials) -> tuple[bool | None, str]:
    """Returns whether the first batches equal torch's (None if that cannot be told), and a note."""
    held = extension.held_generators(trials.loader)

    def first_batches(kind: type[AnyLoader], **changes: Any) -> list[object]:
        _seed_everything(0)
        with held.preserved():
            return _signatures(iter(trials.build(kind, trials.workers, **changes)))

    try:
        theirs = first_batches(data.DataLoader)
    except Exception as error:
        return None, f"torch's loader fails: {one_line(error)}"
    if first_batches(DataLoader, seed=None, concurrency=1) != theirs:
        if first_batches(data.DataLoader) != theirs:
            return None, "two runs of torch differ too, from the same seeds"
        return False, "try optimize=False, and please report this"
    note = f"the first {len(theirs)}, bit for bit"
    for name in ("seed", "concurrency"):
        if trials.own_options.get(name, DEFAULTS[name]) != DEFAULTS[name]:
            note += f", without {name}="
    if isinstance(trials.loader, DataLoader) and trials.loader.executor is not None:
        note += ", without executor=: every run here is on this machine"
    return True, note


def check_resume(trials: Trials) -> tuple[bool, str]:
    """Returns whether a loader that is resumed in mid-epoch gives the same batches, and a note."""
    try:
        _seed_everything(0)
        with trials.build(DataLoader, trials.workers) as loader:
            done = len(list(itertools.islice(batches := iter(loader), 2)))
            state = pickle.dumps(loader.state_dict())
            expected = _signatures(itertools.chain(batches, _next_epoch(loader)))
        _seed_everything(1)
        with trials.build(DataLoader, trials.workers) as loader:
            loader.load_state_dict(pickle.loads(state))
            resumed = _signatures(itertools.chain(iter(loader), _next_epoch(loader)))
    except ValueError as error:
        return False, one_line(error)
    if resumed == expected:
        return True, f"{len(expected)} batches, after a save at batch {done}"
    note = "the dataset has hidden state, or draws from an unknown source"
    if trials.own_options.get("concurrency", 1) > 1:
        note += ", or draws under concurrency="
    return False, note


def _next_epoch(loader: AnyLoader) -> Iterator[Batch]:
    extension.set_sampler_epoch(loader, 1)
    yield from loader


def _signatures(batches: Iterator[Batch]) -> list[object]:
    return list(map(batch_signature, itertools.islice(batches, _BATCHES_COMPARED)))


def _seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
