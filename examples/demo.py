"""Trains one network twice on augmented digits from scikit-learn: with torch, then Stoker."""

import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from rich.console import Console
from rich.progress import Progress
from sklearn.datasets import load_digits
from torch import nn
from torchvision import datasets, transforms

import stoker

EPOCHS = 10


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    loading: float = 0.0


def write_digits(folder: Path) -> None:
    """As 96×96 JPEGs, in a folder a class."""
    pixels, labels = load_digits(return_X_y=True)
    for number, (digit, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        image = Image.fromarray((digit.reshape(8, 8) * 15).astype("uint8"))
        image.resize((96, 96)).save(folder / str(label) / f"{number}.jpg")


def make_dataset(folder: Path) -> datasets.ImageFolder:
    augment = transforms.Compose(
        [
            transforms.Resize(20),
            transforms.RandomRotation(10),
            transforms.RandomCrop(20, padding=2),
            transforms.ColorJitter(brightness=0.3, contrast=0.3),
            transforms.ToTensor(),
            transforms.Normalize([0.3] * 3, [0.3] * 3),
        ]
    )
    return datasets.ImageFolder(folder, augment)


def train(name: str, loader: torch.utils.data.DataLoader, progress: Progress) -> Run:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 5, stride=2), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(1024, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    run = Run()
    for _ in progress.track(range(EPOCHS), description=f"{name:<6}"):
        asked = time.perf_counter()
        for inputs, labels in loader:
            run.loading += time.perf_counter() - asked
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.losses.append(loss.item())
            asked = time.perf_counter()
        run.loading += time.perf_counter() - asked
    return run


def main(folder: Path) -> None:
    console = Console(highlight=False, markup=False)
    write_digits(folder)
    dataset, options = make_dataset(folder), {"batch_size": 64, "shuffle": True, "num_workers": 2}
    loaders = {
        "torch": torch.utils.data.DataLoader(dataset, **options),
        "Stoker": stoker.DataLoader(dataset, **options, cache="100MB"),
    }
    console.print(str(loaders["Stoker"].explain()), "", sep="\n", soft_wrap=True)
    with Progress(console=console) as progress:
        theirs, ours = (train(name, loader, progress) for name, loader in loaders.items())
    if ours.losses != theirs.losses:
        sys.exit("The losses differ. That is a bug in Stoker: please report it.")
    console.print(
        f"\nAll {len(ours.losses):,} losses are identical, "
        f"from {ours.losses[0]:.4f} down to {ours.losses[-1]:.4f}.\n"
        f"Time spent loading: torch {theirs.loading:.3f} s, Stoker {ours.loading:.3f} s "
        f"({theirs.loading / ours.loading:.1f}× less)."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
