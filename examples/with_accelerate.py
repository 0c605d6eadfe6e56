"""Usage: with_accelerate.py FOLDER, also under torchrun. Kill it, and run it again to go on."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

from stoker import DataLoader, Dataset
from stoker.integrations.accelerate import prepare


class Augmented(Dataset):
    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return index % 2 + torch.randn(8), index % 2


if __name__ == "__main__":
    accelerator, folder = Accelerator(cpu=not torch.cuda.is_available()), Path(sys.argv[1])
    set_seed(0, device_specific=True)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 2))
    optimiser = torch.optim.Adam(model.parameters())
    loader = DataLoader(Augmented(), batch_size=8, shuffle=True, num_workers=2, skip_errors=3)
    model, optimiser, loader = prepare(accelerator, model, optimiser, loader)

    step = max((int(mark.parent.name) for mark in folder.glob("*/complete")), default=0)
    if step:
        accelerator.load_state(folder / str(step))

    # The loader knows its epoch, and its first pass is the rest of it: nothing is to be skipped.
    for _ in range(loader.iteration, 3):
        for inputs, labels in loader:
            optimiser.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
            optimiser.step()
            if (step := step + 1) % 5 == 0:
                accelerator.save_state(folder / str(step))
                accelerator.wait_for_everyone()
                (folder / str(step) / "complete").touch()

    print(f"the weights add up to {sum(weights.sum() for weights in model.parameters()):.9f}")
    accelerator.end_training()
