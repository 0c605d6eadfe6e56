"""A drop-in PyTorch DataLoader: the same batches, bit for bit, sooner.

The names in `__all__` and the adapters in `stoker.integrations` are the public interface. Every
other submodule is private. `docs/design.md` says how the packages fit together.
"""

from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Sampler,
    StackDataset,
    Subset,
    TensorDataset,
    get_worker_info,
    random_split,
)

from stoker.diagnostics.data_warnings import DataWarning
from stoker.diagnostics.errors import StateError, WorkerError
from stoker.diagnostics.explanation import Explanation
from stoker.diagnostics.stats import Stats
from stoker.fetching.collation import default_collate, default_convert
from stoker.fetching.padding import PadCollate
from stoker.files.packed import PackedDataset
from stoker.files.sharded import ShardedDataset
from stoker.loader.dataloader import DataLoader
from stoker.loader.installation import install, uninstall
from stoker.planning.caching.decorator import cached
from stoker.sampling.by_length import LengthBatchSampler
from stoker.sampling.samplers import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from stoker.sampling.shard_sampler import ShardSampler
from stoker.transport.packed_list import PackedList

__version__ = "0.2.0"

__all__ = [
    "BatchSampler",
    "ChainDataset",
    "ConcatDataset",
    "DataLoader",
    "DataWarning",
    "Dataset",
    "DistributedSampler",
    "Explanation",
    "IterableDataset",
    "LengthBatchSampler",
    "PackedDataset",
    "PackedList",
    "PadCollate",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "ShardSampler",
    "ShardedDataset",
    "StackDataset",
    "StateError",
    "Stats",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "WorkerError",
    "cached",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "install",
    "random_split",
    "uninstall",
]
