"""Recognising torch's own samplers, whose orders Stoker can compute as arrays."""

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from torch.utils import data

from stoker import _torch
from stoker._types import UserSampler
from stoker.sampling import orders, samplers
from stoker.sampling.orders import Block
from stoker.sampling.shard_sampler import ShardSampler, sharded
from stoker.sampling.weighted import weighted

Order = Callable[[UserSampler], Iterator[Block]]

_ORDERS: dict[type, Order] = {
    data.SequentialSampler: orders.sequential,
    samplers.SequentialSampler: orders.sequential,
    data.RandomSampler: orders.shuffled,
    samplers.RandomSampler: orders.shuffled,
    data.WeightedRandomSampler: weighted,
    samplers.WeightedRandomSampler: weighted,
    data.DistributedSampler: orders.distributed,
    samplers.DistributedSampler: orders.distributed,
    ShardSampler: sharded,
}
# Where each class's own `__iter__` was written. A program may have patched another in.
_HOMES = {
    data.Sampler.__module__,
    data.DistributedSampler.__module__,
    samplers.__name__,
}


def order_of(sampler: UserSampler) -> Order | None:
    """Returns the function that computes a built-in sampler's order, or None for any other."""
    return _ORDERS[type(sampler)] if _is_one_of(sampler, _ORDERS) else None


def is_subset(sampler: UserSampler) -> bool:
    """Returns whether `sampler` is an unchanged `SubsetRandomSampler`."""
    return _is_one_of(sampler, (data.SubsetRandomSampler, samplers.SubsetRandomSampler))


class SamplerParts(NamedTuple):
    """A sampler, and the built-in `BatchSampler` around it, or None if there is none."""

    batch_sampler: UserSampler
    sampler: UserSampler


def split(sampler: UserSampler) -> SamplerParts:
    """Takes a built-in `BatchSampler` apart. Any other sampler is left whole."""
    if _is_one_of(sampler, (data.BatchSampler, samplers.BatchSampler)):
        return SamplerParts(sampler, sampler.sampler)
    return SamplerParts(None, sampler)


def _is_one_of(sampler: UserSampler, kinds: Container[type]) -> bool:
    if type(sampler) not in kinds or _torch.function_modes():
        return False
    return getattr(type(sampler).__iter__, "__globals__", {}).get("__name__") in _HOMES
