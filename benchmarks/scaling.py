"""Memory over a thousand epochs, and time over ten times the samples."""

import itertools
import statistics

import psutil
import torch
from rich import box
from rich.table import Table

import stoker
from benchmarks.race import seconds
from benchmarks.workloads import table


def memory() -> Table:
    report = Table(
        "Path",
        "MiB after epoch 50",
        "MiB after epoch 1,000",
        "Descriptors",
        title="Resident memory of the training process",
        box=box.MARKDOWN,
        title_justify="left",
    )
    images = torch.utils.data.TensorDataset(torch.rand(256, 3, 64, 64))
    paths = {
        "no workers": {"optimize": False},
        "plan on threads": {"num_workers": 2},
        "new workers": {"num_workers": 2, "optimize": False},
        "persistent workers": {"num_workers": 2, "optimize": False, "persistent_workers": True},
    }
    me = psutil.Process()
    for name, options in paths.items():
        with stoker.DataLoader(images, batch_size=32, shuffle=True, **options) as loader:
            readings = []
            for epochs in (50, 950):
                for _ in range(epochs):
                    for (batch,) in loader:
                        batch.numpy().max()
                readings.append((me.memory_info().rss / 2**20, me.num_fds()))
        (early, early_fds), (late, late_fds) = readings
        report.add_row(name, f"{early:.1f}", f"{late:.1f}", f"{early_fds}, then {late_fds}")
    return report


def growth(rounds: int) -> Table:
    report = Table(
        "Path",
        "Samples",
        "Median ms",
        "With ten times the samples",
        "Ratio",
        title="Time for an epoch of the table workload, 2 workers",
        box=box.MARKDOWN,
        title_justify="left",
    )
    paths = {
        "plan, shuffled": ({"shuffle": True}, (20_000, 200_000, 2_000_000)),
        "plan, in order": ({}, (20_000, 200_000, 2_000_000)),
        "optimize=False, shuffled": ({"shuffle": True, "optimize": False}, (20_000, 200_000)),
    }
    for name, (options, sizes) in paths.items():
        loaders = [stoker.DataLoader(table(rows), 256, num_workers=2, **options) for rows in sizes]
        turns = [[seconds(loader) for loader in loaders] for _ in range(rounds)]
        medians = list(map(statistics.median, zip(*turns, strict=True)))
        for size, (small, large) in zip(sizes, itertools.pairwise(medians), strict=False):
            figures = f"{small * 1000:.1f}", f"{large * 1000:.1f}", f"{large / small:.1f}"
            report.add_row(name, f"{size:,}", *figures)
    return report
