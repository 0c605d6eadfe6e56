"""Choosing a plan for a dataset, and checking it before it is trusted."""

from collections.abc import Hashable
from time import perf_counter
from typing import Any, NamedTuple

from stoker import _torch
from stoker.diagnostics.data_warnings import warn
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.objects.datasets import innermost
from stoker.planning.caching.cache import Cache
from stoker.planning.caching.effects import is_tokenizer
from stoker.planning.calls.plan import CallPlan
from stoker.planning.calls.survey import Survey
from stoker.planning.parts import too_many_parts
from stoker.planning.programs import hdf5
from stoker.planning.programs.plan import BatchPlan
from stoker.planning.programs.race import LOST, Race
from stoker.planning.protocol import Plan, uses_cache
from stoker.planning.refusals import NoPlan

_SHARE_OF_TIME = 0.01
_MAX_PAUSE = 1.0


class _Answer(NamedTuple):
    """What was to be planned, its plan or the reason for none, and until when that stands."""

    request: Hashable
    planned: Plan | str
    holds_until: float


class Planner:
    """Plans one loader's epochs. It remembers which plans have been checked."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, bool] = {}
        self._races: dict[Hashable, Race] = {}
        self._last: _Answer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def plan(self, spec: FetchSpec, cache: Cache | None) -> Plan | str:
        """Returns a plan, or the reason why there is none.

        A `BatchPlan` is used again for as long as its guards hold. Running as written is always
        right, so after the same refusal twice in a row, the search is repeated only as often as
        keeps it a small share of the time.
        """
        start = perf_counter()
        request = id(spec.dataset), id(spec.collate_fn), spec.batched, spec.sends_bytes, id(cache)
        last = self._last if self._last is not None and self._last.request == request else None
        if last is not None and not _torch.function_modes():
            if isinstance(last.planned, BatchPlan) and last.planned.is_current():
                return last.planned
            if start < last.holds_until:
                return last.planned
        self._last = None
        planned = self._search(spec, cache)
        if isinstance(planned, str):
            is_repeat = last is not None and last.planned == planned
            pause = min((perf_counter() - start) / _SHARE_OF_TIME, _MAX_PAUSE) if is_repeat else 0
            self._last = _Answer(request, planned, start + pause)
        elif isinstance(planned, BatchPlan) and planned.is_worth_keeping():
            self._last = _Answer(request, planned, start)
        return planned

    def forget(self) -> None:
        """Makes the next call of `plan` search."""
        self._last = None

    def _search(self, spec: FetchSpec, cache: Cache | None) -> Plan | str:
        if spec.is_stream:
            return "a stream is read in its own order"
        if not spec.batched:
            return "batch_size=None leaves batching to the dataset"
        if _torch.function_modes():
            return "a default device or another torch function mode is active"
        if reason := too_many_parts(spec.dataset):
            return reason
        base: BatchPlan | str
        around: BatchPlan | str
        pair = id(spec.dataset), id(spec.collate_fn)
        try:
            if pair in self._races and self._races[pair].is_lost:
                raise NoPlan(LOST)
            base = _batch_plan(spec, cache)
            if cache is not None and not uses_cache(base) and _is_slow_even_batched(spec, base):
                raise NoPlan("cache= can keep its results, which is quicker than batching them")
            if (key := base.key()) not in self._verdicts:
                self._verdicts[key] = _check(base)
            if not self._verdicts[key]:
                return "its plan gave other values"
            collate = base.collation
            base.race = base.race and self._races.setdefault(pair, base.race)
            if base.level == "full" or (collate and not collate.reason):
                return base
            # What a `collate_fn` does as written, such as opening images, may gain more from rules.
            around = collate.reason if collate else base
        except NoPlan as refusal:
            base = str(refusal)
            around = base
        try:
            return CallPlan(spec, around, cache)
        except NoPlan:
            return base
        except Exception as error:
            warn(
                "plan-mismatch",
                f"Looking for calls to compile raised {error!r}, so they run as written. Please "
                "report this; optimize=False skips the search.",
            )
            return base


def _batch_plan(spec: FetchSpec, cache: Cache | None) -> BatchPlan:
    kind = type(next(innermost(spec.dataset), None))
    is_padded_list = kind in (list, tuple) and not collation.is_default(spec.collate_fn)
    if kind.__module__ == "builtins" and not is_padded_list:
        raise NoPlan(f"{kind.__name__} is not a known dataset")
    return BatchPlan(spec, cache)


def _is_slow_even_batched(spec: FetchSpec, plan: BatchPlan) -> bool:
    """Returns whether a plan's time would go to a tokenizer, or to reading an HDF5 file."""
    if plan.collation is not None and plan.collation.tokenizes:
        return True
    kinds = is_tokenizer, hdf5.handles, hdf5.is_file_class
    return any(is_kind(each) for each in Survey([spec.dataset]).objects for is_kind in kinds)


def _check(plan: BatchPlan) -> bool:
    try:
        agrees = plan.agrees()
    except Exception as error:
        raise NoPlan("its first, middle or last sample cannot be read as planned") from error
    if not agrees:
        warn(
            "plan-mismatch",
            f"The plan ({plan.steps()[0].what}) gave other values than the dataset does, so the "
            "dataset runs as written. Please report this; optimize=False skips the check.",
        )
    return agrees
