"""What `seed=` costs and gains, and what a state costs."""

import statistics
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Group
from rich.table import Table

import stoker
from benchmarks import own_classes, workloads
from benchmarks.race import seconds


class Uneven(torch.utils.data.Dataset):
    """Waits 1 ms for a sample, and 50 ms for one in 50, as storage might."""

    def __init__(self) -> None:
        self.slow = set(torch.randperm(len(self))[: len(self) // 50].tolist())

    def __len__(self) -> int:
        return 2000

    def __getitem__(self, index: int) -> int:
        time.sleep(0.05 if index in self.slow else 0.001)
        return index


def _medians(loaders: list[Iterable[Any]], rounds: int) -> list[float]:
    times = [[seconds(loader) for loader in loaders] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _table(title: str, *columns: str) -> Table:
    return Table(*columns, title=title, box=box.MARKDOWN, title_justify="left")


def _slow_samples(rounds: int) -> Table:
    table = _table(
        "one sample in 50 is slow; 4 workers, batches of 4; ms",
        *("prefetch_factor", "torch", "Stoker", "Stoker with seed=", "Against torch"),
    )
    dataset = Uneven()
    for prefetch in (2, 8):
        options = {"batch_size": 4, "num_workers": 4, "prefetch_factor": prefetch}
        loaders = [torch.utils.data.DataLoader(dataset, **options)]
        loaders += [stoker.DataLoader(dataset, seed=seed, **options) for seed in (None, 0)]
        times = _medians(loaders, rounds)
        table.add_row(
            str(prefetch), *(f"{t * 1e3:,.0f}" for t in times), f"{times[0] / times[2]:.2f}×"
        )
    return table


def _seeding(rounds: int) -> Table:
    table = _table("seeding a sample, with no workers", "Batches of", "µs")
    for size in (1, 8, 64):
        loaders = [stoker.DataLoader(range(20_000), size, seed=seed) for seed in (None, 0)]
        plain, seeded = _medians(loaders, rounds)
        table.add_row(str(size), f"{(seeded - plain) / 20_000 * 1e6:.1f}")
    return table


def _plans(data: Path | None, rounds: int) -> Table:
    from benchmarks import vision

    table = _table("plans with 2 workers, ms", "Name", "Default", "seed=", "Speed")
    for workload in (*workloads.WORKLOADS, *own_classes.WORKLOADS, *vision.workloads(data)):
        if workload.name in ("table", "arrays", "cifar", "jitter", "photos"):
            dataset, options = workload.dataset(), workload.arguments | {"num_workers": 2}
            loaders = [stoker.DataLoader(dataset, seed=seed, **options) for seed in (None, 0)]
            _medians(loaders, 1)
            plain, seeded = _medians(loaders, rounds)
            table.add_row(
                workload.name, f"{plain * 1e3:.0f}", f"{seeded * 1e3:.0f}", f"{plain / seeded:.0%}"
            )
    return table


def _states() -> Table:
    table = _table("state_dict() in mid-epoch", "Workers", "seed", "µs")
    for workers, seed in ((0, None), (2, None), (16, None), (16, 0)):
        with stoker.DataLoader(range(10**6), 256, True, num_workers=workers, seed=seed) as loader:
            times = []
            for _ in zip(range(200), loader, strict=False):
                start = time.thread_time()
                loader.state_dict()
                times.append(time.thread_time() - start)
        table.add_row(str(workers), str(seed), f"{statistics.median(times) * 1e6:.0f}")
    return table


def measure(data: Path | None, rounds: int) -> Group:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return Group(_slow_samples(min(rounds, 3)), _seeding(rounds), _states(), _plans(data, rounds))
