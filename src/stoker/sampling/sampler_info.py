"""What can be told about a loader's sampler without iterating it."""

from typing import Any

import torch.distributed as dist
from torch.utils import data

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
    is_distributed = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)


def _peek(sampler: Any, name: str) -> Any:
    try:
        return getattr(sampler, name, None)
    except Exception:  # From a `__getattr__` that torch's loader would never have called.
        return None


def share_of(obj: Any) -> int | None:
    """The number of the share that a sampler or a stream was told to give, if it has one."""
    fields = _peek(obj, "__dict__") or {}
    for share, count in _SHARE_NAMES:
        if type(fields.get(share)) is int and type(fields.get(count)) is int:
            # One that learns its share as it runs has only a placeholder in this process.
            is_fixed = share not in attributes_assigned(type(obj))  # type: ignore[arg-type]
            return int(fields[share]) if is_fixed else None
    return None


class SamplerEpoch:
    """A sampler's epoch, in the form in which generators are saved and restored."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def read(self) -> int:
        return int(self._sampler.epoch)

    def write(self, epoch: int) -> None:
        if self._sampler.epoch != epoch:
            self._sampler.set_epoch(epoch)


class SamplerInfo:
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        #: Those, of the sampler and the ones that it wraps, that have `set_epoch`.
        self.settable: list[Any] = []
        self.epoch: SamplerEpoch | None = None
        self.distributed: data.DistributedSampler[Any] | None = None
        self.rank, self.world = group_rank_and_world()
        self._nested: list[Any] = []
        for _ in range(_MAX_DEPTH):
            self._nested.append(sampler)
            if callable(_peek(sampler, "set_epoch")):
                self._note(sampler)
            inner = _peek(sampler, "sampler")
            sampler = _peek(sampler, "batch_sampler") if inner is None else inner
            if sampler is None:
                break

    @property
    def stride(self) -> tuple[int, int]:
        """This rank's first position in an epoch over all ranks, and the step to its next."""
        return (0, 1) if self.distributed is None else (self.rank, self.world)

    def share(self, stream: Any = None) -> int:
        """Which share of the data this rank is given. Tensor-parallel peers have the same one."""
        if self.distributed is not None:
            return self.rank
        # Hugging Face's `split_dataset_by_node` keeps it in an attribute.
        fields = _peek(stream, "__dict__") or {}
        shares = map(share_of, [*self._nested, stream, fields.get("_distributed")])
        return next((share for share in shares if share is not None), self.rank)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.settable:
            sampler.set_epoch(epoch)

    def _note(self, sampler: Any) -> None:
        self.settable.append(sampler)
        if self.epoch is None and hasattr(_peek(sampler, "epoch"), "__index__"):
            self.epoch = SamplerEpoch(sampler)
        share = _peek(sampler, "rank"), _peek(sampler, "num_replicas")
        if self.distributed is None and type(share[0]) is int and type(share[1]) is int:
            if isinstance(sampler, data.DistributedSampler):
                self.distributed = sampler
            if self.distributed is not None or share[1] > 1:
                self.rank, self.world = share[0], share[1]
