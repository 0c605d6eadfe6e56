"""Trains one network twice on scikit-learn's digits, with torch's loader and with Stoker's."""

import sys
import time
from dataclasses import dataclass, field

import torch
from rich.console import Console
from rich.progress import Progress
from sklearn.datasets import load_digits

import stoker

EPOCHS = 30


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    loading: float = 0.0


def make_dataset() -> torch.utils.data.Dataset:
    pixels, labels = load_digits(return_X_y=True)
    return stoker.TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))


def train(name: str, loader: torch.utils.data.DataLoader, progress: Progress) -> Run:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    run = Run()
    for _ in progress.track(range(EPOCHS), description=f"{name:<6}"):
        asked = time.perf_counter()
        for inputs, labels in loader:
            run.loading += time.perf_counter() - asked
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.losses.append(loss.item())
            asked = time.perf_counter()
        run.loading += time.perf_counter() - asked
    return run


def main() -> None:
    console = Console(highlight=False, markup=False)
    dataset, options = make_dataset(), {"batch_size": 128, "shuffle": True}
    loaders = {
        "torch": torch.utils.data.DataLoader(dataset, **options),
        "Stoker": stoker.DataLoader(dataset, **options),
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
    main()
