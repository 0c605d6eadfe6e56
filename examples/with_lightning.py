"""Usage: with_lightning.py FOLDER, also under torchrun. Kill it, and run it again to go on."""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from stoker import DataLoader, Dataset
from stoker.integrations.lightning import ExactResume


class Augmented(Dataset):
    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return index % 2 + torch.randn(8), index % 2


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 2))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    lightning.seed_everything(0)
    loader = DataLoader(Augmented(), batch_size=8, shuffle=True, num_workers=2, skip_errors=3)
    saver = ModelCheckpoint(sys.argv[1], every_n_train_steps=5, save_last=True)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        max_epochs=3, devices=devices, logger=False, callbacks=[saver, ExactResume()]
    )
    trainer.fit(model := Classifier(), loader, ckpt_path="last")
    print(f"the weights add up to {sum(weights.sum() for weights in model.parameters()):.9f}")
