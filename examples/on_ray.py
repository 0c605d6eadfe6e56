"""Runs the workers on Ray. Set RAY_ADDRESS for your cluster; without it, a local one is started."""

import torch

from stoker import DataLoader, Dataset
from stoker.integrations.ray import RayExecutor


class Augmented(Dataset):
    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> torch.Tensor:
        return index + torch.randn(2)


def epoch(loader: DataLoader) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.cat(list(loader))


if __name__ == "__main__":
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2}
    with DataLoader(Augmented(), **options, executor=RayExecutor()) as loader:
        print(loader.explain())
        same = torch.equal(epoch(loader), epoch(DataLoader(Augmented(), **options)))
    print(f"the batches are those of local workers: {same}")
