"""Telling torch's own samplers, whose orders are known, from any other."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from stoker import _torch
from stoker.sampling import orders, samplers
from stoker.sampling.orders import Block
from stoker.sampling.weighted import weighted

Order = Callable[[Any], Iterator[Block]]

_ORDERS: dict[type, Order] = {
    data.SequentialSampler: orders.sequential,
    samplers.SequentialSampler: orders.sequential,
    data.RandomSampler: orders.shuffled,
    samplers.RandomSampler: orders.shuffled,
    data.WeightedRandomSampler: weighted,
    samplers.WeightedRandomSampler: weighted,
    data.DistributedSampler: orders.distributed,
    samplers.DistributedSampler: orders.distributed,
}
# Where each class's own `__iter__` was written. A program may have patched another in.
_HOMES = {
    data.Sampler.__module__,
    data.DistributedSampler.__module__,
    samplers.RandomSampler.__module__,
}


def order_of(sampler: Any) -> Order | None:
    return _ORDERS[type(sampler)] if _is_one_of(sampler, _ORDERS) else None


def is_subset(sampler: Any) -> bool:
    return _is_one_of(sampler, (data.SubsetRandomSampler, samplers.SubsetRandomSampler))


def split(sampler: Any) -> tuple[Any, Any]:
    """A stock `BatchSampler` and what it batches; or None, and `sampler` itself."""
    is_batcher = _is_one_of(sampler, (data.BatchSampler, samplers.BatchSampler))
    return (sampler, sampler.sampler) if is_batcher else (None, sampler)


def _is_one_of(sampler: Any, kinds: Any) -> bool:
    if type(sampler) not in kinds or _torch.function_modes():
        return False
    return getattr(type(sampler).__iter__, "__globals__", {}).get("__name__") in _HOMES
