"""The five basic samplers, and one of your own."""

from collections.abc import Iterator

import torch

from stoker import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)


class EvensFirst(Sampler[int]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[int]:
        yield from range(0, self.size, 2)
        yield from range(1, self.size, 2)

    def __len__(self) -> int:
        return self.size


def show(name: str, loader: DataLoader) -> None:
    print(f"{name:<11}", [batch.tolist() for batch in loader])


if __name__ == "__main__":
    torch.manual_seed(0)
    dataset = torch.arange(8)
    samplers = {
        "sequential": SequentialSampler(dataset),
        "random": RandomSampler(dataset),
        "subset": SubsetRandomSampler([1, 3, 5, 7]),
        "weighted": WeightedRandomSampler([9, 1, 1, 1, 0, 0, 0, 0], num_samples=8),
        "own": EvensFirst(len(dataset)),
    }
    for name, sampler in samplers.items():
        show(name, DataLoader(dataset, batch_size=4, sampler=sampler))
    threes = BatchSampler(SequentialSampler(dataset), batch_size=3, drop_last=True)
    show("batches", DataLoader(dataset, batch_sampler=threes))
