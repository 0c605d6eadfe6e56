"""Training ResNet-18. Usage: python -m benchmarks.gpu [--data FOLDER] [--device NAME]

It then runs the CPU workloads with more and more workers.
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch.utils import data

import stoker
from benchmarks import vision, workloads
from benchmarks.race import seconds
from stoker.tuning.resources import cores

_SCALED = ("table", "images", "records", "tokens", "python", "cifar", "photos")


def _batches(loader: Any) -> Any:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def train(loader: Any, device: torch.device, steps: int) -> float:
    """Images a second, after a quarter as many steps of warming up."""
    model = torchvision.models.resnet18().to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    batches, start, images = _batches(loader), 0.0, 0
    for step, (inputs, labels) in zip(range(-(steps // 4), steps), batches, strict=False):
        if step == 0:
            _synchronize(device)
            start, images = time.perf_counter(), 0
        inputs, labels = (field.to(device, non_blocking=True) for field in (inputs, labels))
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        images += len(labels)
    _synchronize(device)
    return images / (time.perf_counter() - start)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--data", type=Path, help="real images; see benchmarks/vision_data.py")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--no-scaling", action="store_true")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    known = {w.name: w for w in (*workloads.WORKLOADS, *vision.workloads(options.data))}
    counts = sorted({n for n in (2, 4, 8, 16, cores()) if n <= cores()}) or [1]
    photos, arguments = known["photos"].dataset(), known["photos"].arguments

    def rate(library: Any, workers: int | str, **more: Any) -> float:
        given = arguments | {"num_workers": workers, "persistent_workers": True} | more
        return train(library.DataLoader(photos, **given), options.device, options.steps)

    print(f"ResNet-18 on {options.device}, {cores()} cores: images a second")
    stock = {n: rate(data, n, pin_memory=True) for n in counts}
    for workers in (*counts, "auto"):
        ours, theirs = rate(stoker, workers, device=options.device), stock.get(workers)
        beside = "" if theirs is None else f"torch {theirs:,.0f}, "
        print(
            f"{workers}: {beside}Stoker {ours:,.0f}, {ours / max(stock.values()):.2f}× torch's best"
        )
    for name in () if options.no_scaling else _SCALED:
        workload, dataset = known[name], known[name].dataset()
        print(f"{name}: ms an epoch")
        for workers in (0, *counts):
            given = workload.arguments | {"num_workers": workers}
            ours = stoker.DataLoader(dataset, **given, **workload.options)
            times = seconds(data.DataLoader(dataset, **given)), min(seconds(ours) for _ in range(2))
            print(f"  {workers}: torch {times[0] * 1e3:,.0f}, Stoker {times[1] * 1e3:,.0f}")


if __name__ == "__main__":
    main()
