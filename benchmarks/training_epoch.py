"""The time for a training epoch, and the share of it that the loop spends waiting for data."""

import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table
from torch import nn

import stoker
from benchmarks import vision
from benchmarks.contenders import WORKERS

#: A step that leaves the cores to the loader, as one on an accelerator does.
ACCELERATOR_SECONDS = 0.05

Step = Callable[[torch.Tensor, torch.Tensor], None]


def _small_network() -> Step:
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 10)),
    )
    optimiser = torch.optim.SGD(model.parameters(), 0.01)

    def step(inputs: torch.Tensor, labels: torch.Tensor) -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()

    return step


def _epoch(loader: Iterable[Any], step: Step) -> tuple[float, float]:
    """Returns an epoch's seconds, and the share of them that was not spent in `step`."""
    start = time.perf_counter()
    stepping = 0.0
    for inputs, labels in loader:
        arrived = time.perf_counter()
        step(inputs, labels)
        stepping += time.perf_counter() - arrived
    total = time.perf_counter() - start
    return total, 1 - stepping / total


def measure(folder: Path | None, rounds: int) -> Table:
    torch.set_num_threads(1)
    title = f"Seconds for a training epoch with {WORKERS} workers, and the share that is waiting"
    table = Table("Training", "torch", "Stoker", "With cache=", title=title, box=box.MARKDOWN)
    known = {workload.name: workload for workload in vision.workloads(folder)}
    waits = f"a step of {ACCELERATOR_SECONDS * 1000:g} ms on an imitated accelerator"
    for name, model, step in (
        ("cifar", "a small network on the CPU", _small_network()),
        ("photos", waits, lambda inputs, labels: time.sleep(ACCELERATOR_SECONDS)),
    ):
        dataset = known[name].dataset()
        arguments = known[name].arguments | {"num_workers": WORKERS}
        loaders = [torch.utils.data.DataLoader(dataset, **arguments)]
        for cache in (0, "8GB") if name == "photos" else (0,):
            loaders.append(stoker.DataLoader(dataset, **arguments, cache=cache))
            _epoch(loaders[-1], step)
        turns = [[_epoch(loader, step) for loader in loaders] for _ in range(rounds)]
        medians = map(statistics.median_low, zip(*turns, strict=True))
        cells = (f"{total:.2f} ({waiting:.0%})" for total, waiting in medians)
        table.add_row(f"{name}, {len(dataset):,} samples: {model}", *cells)
    return table
