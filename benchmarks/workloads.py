"""What is loaded. Every workload is ordinary torch code that knows nothing of Stoker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    dataset: Callable[[], Any]
    #: For torch's loader and all that take its arguments.
    arguments: dict[str, Any]
    #: For Stoker alone.
    options: dict[str, Any] = field(default_factory=dict)
    #: Compare with torch at the same `num_workers`, not at its better one.
    same_arguments: bool = False
    #: Epochs in one timing.
    epochs: int = 1
    #: Whether samples are augmented, so that peers with their own generators match only in shape.
    random: bool = False
    #: More to time beside the usual loaders.
    extras: tuple[Any, ...] = ()
    #: The name of an extra to give Stoker's ratio over.
    rival: str | None = None


def table(rows: int = 200_000) -> TensorDataset:
    return TensorDataset(torch.rand(rows, 32), torch.randint(10, (rows,)))


class Images(Dataset):
    """Makes a new float tensor for each sample, as the end of an image pipeline does."""

    def __init__(self) -> None:
        self.pixels = torch.randint(256, (512, 3, 224, 224), dtype=torch.uint8)

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels[index % len(self.pixels)].float(), index % 1000


class StoredImages(Dataset):
    """Returns views, so that an epoch is nothing but copying, from more than the caches hold."""

    def __init__(self) -> None:
        self.images = torch.rand(512, 3, 224, 224)

    def __len__(self) -> int:
        return 8192

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % len(self.images)], index % 1000


class Records(Dataset):
    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.fields = {f"field{n}": rng.random((len(self), 16), np.float32) for n in range(8)}

    def __len__(self) -> int:
        return 40_000

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {name: values[index] for name, values in self.fields.items()}


class Sentences(Dataset):
    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        lengths = rng.integers(8, 128, 50_000)
        self.tokens = [rng.integers(30_000, size=length).tolist() for length in lengths]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> list[int]:
        return self.tokens[index]


def pad(sentences: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    padded = pad_sequence([torch.tensor(tokens) for tokens in sentences], batch_first=True)
    return padded, torch.tensor([len(tokens) for tokens in sentences])


class Arithmetic(Dataset):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        return sum(n * index % 7 for n in range(4000))


def _shuffled(batch_size: int, **more: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "shuffle": True, **more}


_PLAIN = {"optimize": False}

WORKLOADS = [
    Workload("table", "TensorDataset, 32 floats a row, batches of 256", table, _shuffled(256)),
    Workload(
        "images", "3×224×224 float tensors, batches of 64", Images, _shuffled(64), options=_PLAIN
    ),
    Workload(
        "stored",
        "views of stored 3×224×224 float tensors, batches of 64",
        StoredImages,
        _shuffled(64),
        options=_PLAIN,
    ),
    Workload(
        "records", "dicts of 8 small arrays, batches of 32", Records, _shuffled(32), options=_PLAIN
    ),
    Workload(
        "tokens",
        "token lists, own pad_sequence collate, batches of 64",
        Sentences,
        _shuffled(64, collate_fn=pad),
        options=_PLAIN,
    ),
    Workload(
        "python",
        "pure Python work, batches of 32",
        lambda: Arithmetic(4096),
        _shuffled(32),
        same_arguments=True,
    ),
    Workload(
        "short",
        "epochs of two batches of 32",
        lambda: [(torch.rand(32), index) for index in range(64)],
        _shuffled(32),
        same_arguments=True,
        epochs=30,
    ),
]
