"""The same order and the same augmentations in every run, with `generator` and `worker_init_fn`."""

import numpy as np
import torch

from stoker import DataLoader, Dataset, get_worker_info


class Noisy(Dataset):
    def __init__(self) -> None:
        # The loader seeds torch, `numpy.random` and `random` in each worker, but not this.
        self.rng = np.random.default_rng()

    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> float:
        return index + self.rng.normal(scale=0.1)


def seed_worker(worker: int) -> None:
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def run(seed: int) -> list[float]:
    loader = DataLoader(
        Noisy(),
        batch_size=2,
        shuffle=True,
        num_workers=2,
        generator=torch.Generator().manual_seed(seed),
        worker_init_fn=seed_worker,
    )
    return torch.cat(list(loader)).tolist()


if __name__ == "__main__":
    print("same seed, same data:", run(0) == run(0))
    print("another seed, same data:", run(0) == run(1))
