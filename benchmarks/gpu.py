"""Usage: python -m benchmarks.gpu [--data FOLDER] [--device NAME] [--photos N] [training|cores]

`training` times an epoch of ResNet-18, and `cores` the loaders alone with more and more workers.
"""

import argparse
import platform
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torchvision
from rich import box
from rich.console import Console
from rich.table import Table
from torch.utils import data

import stoker
from benchmarks import vision, vision_data, workloads
from benchmarks.race import seconds
from stoker.tuning.resources import cores

BATCH_SIZE = 256
_SCALED = ("table", "images", "tokens", "python", "cifar")
console = Console(width=120, markup=False)


class Trainer:
    """ResNet-18 in bfloat16, which asks much of a loader."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.model = torchvision.models.resnet18().to(device, memory_format=torch.channels_last)
        self.optimiser = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)

    def epoch(self, batches: Iterable[Any]) -> float:
        """Trains for an epoch, and returns its seconds, with the start of the workers."""
        start = time.perf_counter()
        for batch in batches:
            inputs, labels = (field.to(self.device, non_blocking=True) for field in batch)
            with torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda"):
                loss = torch.nn.functional.cross_entropy(self.model(inputs), labels)
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
        loss.item()
        return time.perf_counter() - start


def training(photos: Any, counts: list[int], device: torch.device) -> Table:
    trainer = Trainer(device)
    # This also builds Stoker's kernels.
    first = data.Subset(photos, range(min(BATCH_SIZE, len(photos))))
    ready = [*stoker.DataLoader(first, BATCH_SIZE, device=device)] * -(-len(photos) // BATCH_SIZE)
    list(stoker.DataLoader(first, BATCH_SIZE))
    least = min(trainer.epoch(ready) for _ in range(2))
    loaders = {
        "torch, pin_memory": (data.DataLoader, {"pin_memory": True}),
        "Stoker, pin_memory": (stoker.DataLoader, {"pin_memory": True}),
        "Stoker, device": (stoker.DataLoader, {"device": device}),
        "Stoker, device, cache": (stoker.DataLoader, {"device": device, "cache": "24GB"}),
    }
    title = (
        f"Seconds for the second epoch of ResNet-18 on {len(photos):,} photos, and the share that "
        f"is waiting. With the batches already on the device it takes {least:.2f}."
    )
    table = Table("Workers", *loaders, title=title, box=box.MARKDOWN, title_justify="left")
    for workers in counts:
        cells = []
        for kind, options in loaders.values():
            loader = kind(photos, BATCH_SIZE, shuffle=True, num_workers=workers, **options)
            taken = [trainer.epoch(loader) for _ in range(2)][1]
            cells.append(f"{taken:.2f} ({max(1 - least / taken, 0):.0%})")
        table.add_row(str(workers), *cells)
    return table


def scaling(known: dict[str, workloads.Workload], photos: Any, counts: list[int]) -> Table:
    title = "Milliseconds an epoch with an idle loop, by the number of workers: torch, and Stoker"
    table = Table("Workload", *map(str, counts), "Best over best", title=title, box=box.MARKDOWN)
    for name in (*_SCALED, "photos"):
        workload = known[name]
        dataset = photos if name == "photos" else workload.dataset()
        theirs, ours = [], []
        for workers in counts:
            given = workload.arguments | {"num_workers": workers}
            loader = stoker.DataLoader(dataset, **given, **workload.options)
            theirs.append(seconds(data.DataLoader(dataset, **given)))
            ours.append([seconds(loader) for _ in range(2)][1])
        cells = (f"{a * 1e3:,.0f}, {b * 1e3:,.0f}" for a, b in zip(theirs, ours, strict=True))
        table.add_row(name, *cells, f"{min(theirs) / min(ours):.2f}×")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("part", nargs="?", choices=["training", "cores"], help="both, if not given")
    parser.add_argument("--data", type=Path, help="real images; see benchmarks/vision_data.py")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--photos", type=int, default=16_384, help="how many an epoch has")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    known = {w.name: w for w in (*workloads.WORKLOADS, *vision.workloads(options.data))}
    transform = known["photos"].dataset.args[-1]
    photos = vision_data.photos(options.data, options.photos, transform)
    counts = sorted({max(cores() // share, 1) for share in (4, 2, 1)})
    name = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "no GPU"
    console.print(f"torch {torch.__version__}, Python {platform.python_version()}, {name}")
    if options.part != "cores":
        console.print(training(photos, counts, options.device))
    if options.part != "training":
        console.print(scaling(known, photos, counts))


if __name__ == "__main__":
    main()
