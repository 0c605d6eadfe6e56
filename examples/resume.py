"""Saves a loader in mid-epoch, and goes on from there with another number of workers."""

import io

import torch

from stoker import DataLoader, Dataset


class Augmented(Dataset):
    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> torch.Tensor:
        return index + torch.randn(2)


def make_loader(workers: int) -> DataLoader:
    return DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=workers, seed=0)


if __name__ == "__main__":
    loader, checkpoint, rest = make_loader(workers=2), io.BytesIO(), []
    for step, batch in enumerate(loader):
        if step == 2:
            torch.save(loader.state_dict(), checkpoint)
        elif step > 2:
            rest.append(batch)

    resumed = make_loader(workers=0)
    resumed.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    same = torch.equal(torch.cat(list(resumed)), torch.cat(rest))
    print(f"{len(rest)} batches were left, and they are the same: {same}")
