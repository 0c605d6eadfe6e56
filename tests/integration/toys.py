"""Data and a network in which everything that can be random is."""

import os
import random

import numpy as np
import torch

import stoker

KEPT = {"num_workers": 1, "persistent_workers": True}


def to_resume_from(checkpoints, *, all_of_them=False):
    """Of three epochs' checkpoints, one from the first epoch and those of the second.

    With STOKER_EVERY_CHECKPOINT=1 in the environment, every test resumes from all of them.
    """
    if all_of_them or os.environ.get("STOKER_EVERY_CHECKPOINT"):
        return checkpoints
    third = len(checkpoints) // 3
    return [checkpoints[third // 2], *checkpoints[third : len(checkpoints) - third]]


def augmented(index):
    noise = torch.randn(3) + np.random.normal() + random.gauss(0, 1)
    return {"x": torch.arange(3.0) * index / 10 + noise}


class Augmented(stoker.Dataset):
    def __init__(self, size=14):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return augmented(index)


def shuffled(size=14, **options):
    return stoker.DataLoader(Augmented(size), 4, shuffle=True, **options)


class Rows(stoker.IterableDataset):
    """A stream that splits itself, depends on its epoch, and has a state."""

    def __init__(self, size=14):
        self.size, self.epoch, self.done = size, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = stoker.get_worker_info()
        rows = range(self.size)[slice(info.id, None, info.num_workers) if info else slice(None)]
        while self.done < len(rows):
            self.done += 1
            yield augmented(rows[self.done - 1] + self.epoch)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, x):
        return {"loss": (self.layers(x) - 1).square().mean()}
