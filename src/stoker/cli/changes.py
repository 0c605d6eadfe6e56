"""Trying one change at a time to a loader's arguments, to find the one that gains most.

Each function is given `current`, Stoker's samples a second with the loader's own arguments, and
returns None if its option does not apply.
"""

import itertools
import math
import time
import warnings
from collections.abc import Sized

from stoker import DataLoader, DataWarning
from stoker.cli.findings import Change
from stoker.cli.trials import Trials
from stoker.loader import extension

_CONCURRENCY = 16
# The rest is for the model, the workers and the page cache.
_SHARE_OF_FREE_MEMORY = 0.5
# The estimate of the work's size comes from a few samples.
_MARGIN = 1.1
_MAX_CACHED_BATCHES = 256


def try_persistent_workers(trials: Trials, current: float) -> Change | None:
    """Times workers that stay between epochs."""
    if not trials.workers or trials.loader.persistent_workers:
        return None
    rate = trials.stoker_rate(trials.workers, persistent_workers=True)
    if not trials.has_begun_second_epoch:
        return None
    note = "epochs are short, and each starts new workers. As in torch, later epochs' draws change"
    return {"option": "persistent_workers", "value": True, "speedup": rate / current, "note": note}


def try_concurrency(trials: Trials, current: float) -> Change | None:
    """Times several samples in flight, unless that would change the dataset's random draws."""
    if trials.is_stream or trials.own_options.get("concurrency", 1) > 1:
        return None
    held = extension.held_generators(trials.loader)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", r"(?s).*\[concurren(t-draws|cy-unused)\]", DataWarning)
        before = held.read()
        try:
            rate = trials.stoker_rate(trials.workers, concurrency=_CONCURRENCY)
        except Exception:  # Also from a dataset that is not thread-safe.
            return None
    if held.read() != before:
        return None
    note = "the dataset mostly waits, as for a network. Its __getitem__ must be thread-safe"
    speedup = rate / current
    return {"option": "concurrency", "value": _CONCURRENCY, "speedup": speedup, "note": note}


def try_cache(trials: Trials, current: float) -> Change | None:
    """Chooses a budget within the free memory, and estimates the speed once it is full."""
    if trials.is_stream or trials.loader.batch_sampler is None:
        return None
    needed = extension.cache_bytes(trials.build(DataLoader, trials.workers, cache="1MB").explain())
    available = int(extension.free_memory() * _SHARE_OF_FREE_MEMORY)
    budget = min(_rounded(needed * _MARGIN, up=True), _rounded(available, up=False))
    if not needed or budget <= extension.parse_size(trials.own_options.get("cache", 0)):
        return None
    if (cached := _cached_rate(trials, budget)) is None:
        return None
    held = min(budget / needed, 1)
    rate = 1 / (held / cached + (1 - held) / current)
    note = "from the second epoch on. This holds "
    if held == 1:
        note += "all of the work that repeats"
    else:
        note += f"{held:.0%} of the work that repeats, in half of the free memory"
    size = f"{budget // 10**9}GB" if budget >= 10**10 else f"{budget // 10**6}MB"
    return {"option": "cache", "value": size, "speedup": rate / current, "note": note}


def _rounded(size: float, *, up: bool) -> int:
    """Rounds to whole megabytes with two significant digits."""
    unit: int = 10 ** max(len(str(int(size))) - 2, 6)
    return (math.ceil(size / unit) if up else math.floor(size / unit)) * unit


def _cached_rate(trials: Trials, budget: int) -> float | None:
    """Returns the samples a second for batches that are in the cache, or None if it is unused.

    A whole epoch could take hours, so the first batches are repeated in an epoch of its length.
    """
    original = trials.build(DataLoader, 0).batch_sampler
    assert original is not None
    first = list(itertools.islice(original, _MAX_CACHED_BATCHES))
    length = len(original) if isinstance(original, Sized) else len(first)
    batches = first.copy()
    with trials.build(DataLoader, trials.workers, cache=budget, batch_sampler=batches) as loader:
        deadline = time.perf_counter() + trials.seconds
        filled = 0
        for _ in loader:
            filled += 1
            if time.perf_counter() > deadline:
                break
        batches[:] = itertools.islice(itertools.cycle(first[:filled]), length)
        rate = trials.rate(loader)
        return rate if loader.stats().cache_hits else None
