"""What loading photos takes from the training process, and its speed beside a step in Python."""

import statistics
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table
from torchvision import transforms as T

import stoker
from benchmarks import vision_data
from benchmarks.contenders import WORKERS
from benchmarks.image_peers import MEAN, STD

BATCH_SIZE = 64
STEP_SECONDS = 0.02
MANY_WORKERS = 8


def _epoch(loader: Iterable[Any], step_seconds: float) -> tuple[float, float]:
    """Returns an epoch's seconds, and the CPU seconds of all this process's threads."""
    start, cpu_start = time.perf_counter(), time.process_time()
    for _ in loader:
        end = time.thread_time() + step_seconds
        while time.thread_time() < end:
            sum(range(1000))
    return time.perf_counter() - start, time.process_time() - cpu_start


def measure(folder: Path | None, rounds: int) -> Table:
    report = Table(
        "Measure",
        "Photos",
        "Stoker runs",
        "torch",
        "Stoker",
        "Ratio",
        title="Photos: RandomResizedCrop, flip, in batches of 64",
        box=box.MARKDOWN,
        title_justify="left",
    )
    warnings.filterwarnings("ignore", "This DataLoader will create")
    steps = [
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.ToTensor(),
        T.Normalize(MEAN, STD),
    ]
    beside = f"ms an epoch beside a step of {STEP_SECONDS * 1000:g} ms, {WORKERS} workers"
    cost = f"CPU µs a photo in the training process, {MANY_WORKERS} workers"
    for title, size, workers in (
        (beside, 1024, WORKERS),
        (beside, 4096, WORKERS),
        (cost, 16_384, MANY_WORKERS),
    ):
        dataset = vision_data.photos(folder, size, T.Compose(steps))
        kinds = torch.utils.data.DataLoader, stoker.DataLoader
        loaders = [kind(dataset, BATCH_SIZE, shuffle=True, num_workers=workers) for kind in kinds]
        if title is beside:
            turns = [
                [_epoch(each, STEP_SECONDS)[0] * 1e3 for each in loaders] for _ in range(rounds)
            ]
        else:
            turns = [[_epoch(each, 0)[1] / size * 1e6 for each in loaders]]
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        where = str(loaders[1].explain()).splitlines()[0].rpartition(", ")[2]
        report.add_row(
            title, f"{size:,}", where, f"{theirs:,.0f}", f"{ours:,.0f}", f"{theirs / ours:.2f}×"
        )
    return report
