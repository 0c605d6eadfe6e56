"""What `self.log` has gathered in the running epoch, which schedulers and callbacks may watch."""

import dataclasses
import sys
from typing import Any

import torch

_TOTALS = ("value", "cumulated_batch_size")


def save(trainer: Any) -> dict[str, Any]:
    gathered = trainer.fit_loop.epoch_loop._results.items()
    return {
        "latest": {name: v.detach().cpu() for name, v in trainer.callback_metrics.items()},
        "gathered": {key: _described(each) for key, each in gathered if _can_be_saved(each)},
    }


def restore(trainer: Any, gathered: dict[str, Any]) -> None:
    results = trainer.fit_loop.epoch_loop._results
    module = sys.modules[type(results).__module__]
    # Lightning refuses other arguments than the first, and the program may have been edited.
    lenient = type("Metadata", (module._Metadata,), {"__eq__": lambda self, other: True})
    for key, entry in gathered.items():
        meta = lenient(**entry["meta"])
        meta.sync = module._Sync(trainer.strategy.reduce, *entry["sync"])
        results[key] = metric = module._ResultMetric(meta, is_tensor=True)
        vars(metric).update(entry["totals"], _update_count=1)
        metric.to(trainer.strategy.root_device)
    trainer._logger_connector._first_loop_iter = False  # Or the next batch would reset them.


def _can_be_saved(metric: Any) -> bool:
    is_running = metric.meta.on_epoch and not metric.has_reset
    return bool(is_running and metric.is_tensor and metric.meta.sync.group is None)


def _described(metric: Any) -> dict[str, Any]:
    meta, totals = metric.meta, {name: getattr(metric, name, None) for name in _TOTALS}
    fields = {field.name: getattr(meta, field.name) for field in dataclasses.fields(meta)}
    return {
        "meta": fields | {"reduce_fx": meta.reduce_fx.__name__, "_sync": None},
        "sync": [meta.sync.should, meta.sync.rank_zero_only],
        "totals": {name: v.detach().cpu() for name, v in totals.items() if torch.is_tensor(v)},
    }
