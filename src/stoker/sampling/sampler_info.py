"""`SamplerInfo`: what can be told about a loader's sampler without iterating it."""

from typing import Any

import torch.distributed as dist
from torch.utils import data

from stoker._types import UserDataset, UserObject, UserSampler
from stoker.objects.references import attributes_assigned

_MAX_DEPTH = 4
# What samplers and streams call their share of the data, and the number of shares.
_SHARE_NAMES = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
    ("dp_rank", "dp_world_size"),
    ("data_parallel_rank", "data_parallel_size"),
)


def group_rank_and_world() -> tuple[int, int]:
    """Returns this process's rank and the world size of `torch.distributed`, or 0 and 1."""
    is_distributed = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)


def _safe_getattr(sampler: UserSampler, name: str) -> Any:
    try:
        return getattr(sampler, name, None)
    except Exception:  # From a `__getattr__` that torch's loader would never have called.
        return None


def share_of(obj: UserObject) -> int | None:
    """Returns which share of the data a sampler or a stream was told to give, if any."""
    fields = _safe_getattr(obj, "__dict__") or {}
    for share, count in _SHARE_NAMES:
        if type(fields.get(share)) is int and type(fields.get(count)) is int:
            # One that learns its share as it runs has only a placeholder in this process.
            is_fixed = share not in attributes_assigned(type(obj))  # type: ignore[arg-type]
            return int(fields[share]) if is_fixed else None
    return None


class SamplerEpoch:
    """A sampler's epoch as a `HasState`, so that it is saved and restored with the generators."""

    def __init__(self, sampler: UserSampler) -> None:
        self._sampler = sampler

    def read(self) -> int:
        return int(self._sampler.epoch)

    def write(self, epoch: int) -> None:
        if self._sampler.epoch != epoch:
            self._sampler.set_epoch(epoch)


class SamplerInfo:
    """The epoch and the rank of a sampler, or of one that it wraps."""

    def __init__(self, sampler: UserSampler) -> None:
        self.sampler = sampler
        #: The sampler and those that it wraps, as far as they have `set_epoch`.
        self._with_set_epoch: list[UserSampler] = []
        self.epoch: SamplerEpoch | None = None
        #: The `DistributedSampler` among them, if there is one.
        self.distributed: data.DistributedSampler[Any] | None = None
        self.rank, self.world_size = group_rank_and_world()
        self._nested: list[UserSampler] = []
        for _ in range(_MAX_DEPTH):
            self._nested.append(sampler)
            if callable(_safe_getattr(sampler, "set_epoch")):
                self._inspect(sampler)
            inner = _safe_getattr(sampler, "sampler")
            sampler = _safe_getattr(sampler, "batch_sampler") if inner is None else inner
            if sampler is None:
                break

    @property
    def stride(self) -> tuple[int, int]:
        """This rank's first position in an epoch over all ranks, and the step to its next."""
        return (0, 1) if self.distributed is None else (self.rank, self.world_size)

    def share(self, stream: UserDataset = None) -> int:
        """Returns which share of the data this rank is given. Tensor-parallel peers share one."""
        if self.distributed is not None:
            return self.rank
        # Hugging Face's `split_dataset_by_node` keeps it in an attribute.
        fields = _safe_getattr(stream, "__dict__") or {}
        shares = map(share_of, [*self._nested, stream, fields.get("_distributed")])
        return next((share for share in shares if share is not None), self.rank)

    def set_epoch(self, epoch: int) -> None:
        """Calls `set_epoch` on each of the samplers that has it."""
        for sampler in self._with_set_epoch:
            sampler.set_epoch(epoch)

    def _inspect(self, sampler: UserSampler) -> None:
        """Takes the epoch and the rank from a sampler that has `set_epoch`."""
        self._with_set_epoch.append(sampler)
        if self.epoch is None and hasattr(_safe_getattr(sampler, "epoch"), "__index__"):
            self.epoch = SamplerEpoch(sampler)
        rank = _safe_getattr(sampler, "rank")
        replicas = _safe_getattr(sampler, "num_replicas")
        if self.distributed is None and type(rank) is int and type(replicas) is int:
            if isinstance(sampler, data.DistributedSampler):
                self.distributed = sampler
            if self.distributed is not None or replicas > 1:
                self.rank = rank
                self.world_size = replicas
