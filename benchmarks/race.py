"""Checking that the contenders give the same batches, and then timing them in turns."""

import dataclasses
import gc
import statistics
import time
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from rich import box
from rich.table import Table

from benchmarks.contenders import WORKERS, Contender, stoker_loader, torch_loader
from benchmarks.workloads import Workload

#: torchdata, SPDL and Grain take most of the time.
PEER_ROUNDS = 2
#: A table, and Stoker's ratios in a line.
Report = tuple[Table, str]


def fingerprint(batch: Any, floats: bool = True) -> Any:
    """Equal for batches that are equal bit for bit, and small enough to keep an epoch of."""
    if isinstance(batch, torch.Tensor):
        counts = floats or not batch.is_floating_point()
        return batch.dtype, batch.shape, counts and zlib.crc32(batch.contiguous().numpy())
    if isinstance(batch, Mapping):
        return {key: fingerprint(value, floats) for key, value in batch.items()}
    return type(batch), [fingerprint(member, floats) for member in batch]


def check(workload: Workload, dataset: Any, contenders: list[Contender]) -> None:
    in_order = dataclasses.replace(workload, arguments=workload.arguments | {"shuffle": False})

    def epoch(contender: Contender, workload: Workload) -> list[Any]:
        torch.manual_seed(0)
        floats = workload is not in_order or not workload.random
        return [fingerprint(batch, floats) for batch in contender.build(workload, dataset)]

    expected: dict[int | None, list[Any]] = {}
    for contender in (contender for contender in contenders if contender.checked):
        twin = contender.twin
        checked = in_order if twin is None else workload
        if twin not in expected:
            expected[twin] = epoch(torch_loader(twin or 0), checked)
        is_reference = contender.name == torch_loader(twin or 0).name
        if not is_reference and epoch(contender, checked) != expected[twin]:
            raise SystemExit(f"{workload.name}: {contender.name} differs from torch")


def seconds(loader: Iterable[Any], epochs: int = 1, *, collect: bool = True) -> float:
    """The time for a whole epoch, with its start and its end."""
    if collect:
        gc.collect()
    start = time.perf_counter()
    for _ in range(epochs):
        for _batch in loader:
            pass
    return (time.perf_counter() - start) / epochs


def race(workload: Workload, contenders: list[Contender], rounds: int) -> Report:
    torch.manual_seed(0)
    dataset = workload.dataset()
    check(workload, dataset, contenders)
    loaders = {contender.name: contender.build(workload, dataset) for contender in contenders}
    times: dict[str, list[float]] = {name: [] for name in loaders}
    names = list(loaders)
    main = {c.name for c in contenders if c.package == "torch" or not c.checked}
    if "cache" in workload.options:
        for name in names:
            if name.startswith("Stoker"):
                seconds(loaders[name])
    for turn in range(rounds):
        # Each round starts one further on, so that nobody always follows the same neighbour.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if name in main or turn < PEER_ROUNDS:
                times[name].append(seconds(loaders[name], workload.epochs))
    return _report(workload, contenders, times)


def _report(
    workload: Workload, contenders: list[Contender], times: dict[str, list[float]]
) -> Report:
    medians = {name: statistics.median(values) for name, values in times.items()}
    stock = {workers: medians[torch_loader(workers).name] for workers in (0, WORKERS)}
    table = Table("Loader", title=workload.title, box=box.MARKDOWN, title_justify="left")
    against = "same arguments" if workload.same_arguments else "better setting"
    for heading in ("Median ms", "Least to most", "First epoch", f"Against torch's {against}"):
        table.add_column(heading, justify="right")
    ratios = {}
    for contender in contenders:
        name, values = contender.name, times[contender.name]
        baseline = min(stock.values())
        if workload.same_arguments:
            baseline = stock[WORKERS if contender.twin is None else contender.twin]
        ratios[name] = baseline / medians[name]
        spread = f"{_ms(min(values))} to {_ms(max(values))}"
        table.add_row(name, _ms(medians[name]), spread, _ms(values[0]), f"{ratios[name]:.2f}×")
    ratio = ratios[stoker_loader(WORKERS).name]
    verdict = f"{workload.name}: {ratio:.2f}×"
    if workload.rival in ratios:
        verdict += f"; {ratio / ratios[workload.rival]:.2f}× {workload.rival}"
    return table, verdict


def _ms(value: float) -> str:
    return f"{value * 1000:,.{2 if value < 0.01 else 0}f}"
