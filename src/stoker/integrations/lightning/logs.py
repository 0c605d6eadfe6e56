"""Saving what `self.log` has gathered in an epoch, which schedulers and callbacks may watch."""

import dataclasses
import sys
from typing import Any, TypedDict

import torch

from stoker._types import PlainData
from stoker.integrations.lightning.internals import Trainer

_TOTALS = ("value", "cumulated_batch_size")


class _MetricState(TypedDict):
    """A metric that is reduced over the epoch: the arguments of `self.log`, and its totals."""

    meta: dict[str, PlainData]
    sync: list[bool]
    totals: dict[str, torch.Tensor]


class LogState(TypedDict):
    """The latest value of each metric, and the metrics that the running epoch is gathering."""

    latest: dict[str, torch.Tensor]
    gathered: dict[str, _MetricState]


def save(trainer: Trainer) -> LogState:
    """Returns the latest metrics, and the totals of those that are reduced over the epoch."""
    gathered = trainer.fit_loop.epoch_loop._results.items()
    return {
        "latest": {name: v.detach().cpu() for name, v in trainer.callback_metrics.items()},
        "gathered": {key: _described(each) for key, each in gathered if _can_be_saved(each)},
    }


def restore(trainer: Trainer, gathered: dict[str, _MetricState]) -> None:
    """Puts the totals of the running epoch back."""
    results = trainer.fit_loop.epoch_loop._results
    module = sys.modules[type(results).__module__]
    # Lightning refuses other arguments than the first, and the program may have been edited.
    lenient = type("Metadata", (module._Metadata,), {"__eq__": lambda self, other: True})
    for key, entry in gathered.items():
        meta = lenient(**entry["meta"])
        meta.sync = module._Sync(trainer.strategy.reduce, *entry["sync"])
        metric = module._ResultMetric(meta, is_tensor=True)
        results[key] = metric
        vars(metric).update(entry["totals"], _update_count=1)
        metric.to(trainer.strategy.root_device)
    trainer._logger_connector._first_loop_iter = False  # Or the next batch would reset them.


def _can_be_saved(metric: Any) -> bool:
    is_running = metric.meta.on_epoch and not metric.has_reset
    return bool(is_running and metric.is_tensor and metric.meta.sync.group is None)


def _described(metric: Any) -> _MetricState:
    meta = metric.meta
    totals = {name: getattr(metric, name, None) for name in _TOTALS}
    fields = {field.name: getattr(meta, field.name) for field in dataclasses.fields(meta)}
    return {
        "meta": fields | {"reduce_fx": meta.reduce_fx.__name__, "_sync": None},
        "sync": [meta.sync.should, meta.sync.rank_zero_only],
        "totals": {name: v.detach().cpu() for name, v in totals.items() if torch.is_tensor(v)},
    }
