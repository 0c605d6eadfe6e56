"""`Dataset` classes as people write them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.contenders import Contender, Epochs
from benchmarks.workloads import Workload


class Arrays(Dataset):
    def __init__(self) -> None:
        self.x, self.y = np.random.rand(100_000, 32), np.random.randint(10, size=100_000)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, i: int) -> Any:
        return torch.tensor(self.x[i], dtype=torch.float32), self.y[i]

    def by_hand(self, indices: np.ndarray) -> Any:
        return torch.tensor(self.x[indices], dtype=torch.float32), torch.from_numpy(self.y[indices])


class Frame(Dataset):
    def __init__(self) -> None:
        import pandas as pd

        self.df = pd.DataFrame(np.random.rand(20_000, 16)).add_prefix("feature")
        self.df["label"] = np.random.randint(10, size=len(self.df))

    def __len__(self) -> int:
        return len(self.df)

    def __getitem__(self, i: int) -> Any:
        row = self.df.iloc[i]
        return torch.tensor(row.values[:-1], dtype=torch.float32), int(row["label"])

    def by_hand(self, indices: np.ndarray) -> Any:
        rows = self.df.iloc[indices].values
        return torch.tensor(rows[:, :-1], dtype=torch.float32), torch.tensor(rows[:, -1]).long()


class Windows(Dataset):
    def __init__(self) -> None:
        self.tokens, self.block = torch.randint(50_000, (100_000,)), 128

    def __len__(self) -> int:
        return len(self.tokens) - self.block

    def __getitem__(self, i: int) -> Any:
        return self.tokens[i : i + self.block], self.tokens[i + 1 : i + self.block + 1]

    def by_hand(self, indices: np.ndarray) -> Any:
        windows = np.lib.stride_tricks.sliding_window_view(self.tokens.numpy(), self.block)
        return torch.from_numpy(windows[indices]), torch.from_numpy(windows[indices + 1])


class Encoded(Dataset):
    def __init__(self) -> None:
        ids = np.random.randint(30_000, size=(20_000, 128))
        self.encodings = {
            "input_ids": ids.tolist(),
            "attention_mask": (ids > 9000).astype(int).tolist(),
        }
        self.labels = np.random.randint(2, size=len(ids)).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> Any:
        item = {key: torch.tensor(values[i]) for key, values in self.encodings.items()}
        item["labels"] = torch.tensor(self.labels[i])
        return item


def _by_hand(workload: Workload, dataset: Any) -> Epochs:
    def start() -> Iterator[Any]:
        size, order = workload.arguments["batch_size"], torch.randperm(len(dataset)).numpy()
        return (dataset.by_hand(order[at : at + size]) for at in range(0, len(order), size))

    return Epochs(start)


_HAND = (Contender("limit: batched by hand, no loader", _by_hand, checked=False),)
_ARGUMENTS = {"batch_size": 256, "shuffle": True}

WORKLOADS = [
    Workload(
        "arrays",
        "own class: torch.tensor(self.x[i]), self.y[i]",
        Arrays,
        _ARGUMENTS,
        extras=_HAND,
    ),
    Workload("frame", "own class: a DataFrame's row through iloc", Frame, _ARGUMENTS, extras=_HAND),
    Workload("windows", "own class: next-token windows of 128", Windows, _ARGUMENTS, extras=_HAND),
    Workload("encoded", "own class: a dict of lists of 128 tokens", Encoded, _ARGUMENTS),
]
