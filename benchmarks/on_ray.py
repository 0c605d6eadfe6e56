"""Workers on another Ray node of this machine, against local workers and Ray Data.

Two nodes on one machine add no cores. What they show is what Ray costs, and above all how much
work is left on the trainer's node, which decides when more machines pay.
"""

import contextlib
import dataclasses
import functools
import gc
import logging
import resource
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import psutil
import torch
from rich import box
from rich.table import Table
from torch.utils import data

import stoker
from benchmarks.contenders import WORKERS, Contender, Epochs, stoker_loader, torch_loader
from benchmarks.quiet_ray import kept_to_loopback
from benchmarks.race import check, seconds
from benchmarks.workloads import Workload

NAMES = ("python", "records", "photos", "images")


@contextlib.contextmanager
def two_nodes() -> Iterator[psutil.Process]:
    """Gives the raylet of the trainer's node, which receives the batches and runs no worker."""
    import ray
    from ray.cluster_utils import Cluster

    with kept_to_loopback():
        cluster, store = Cluster(), {"object_store_memory": 2 << 30}
        try:
            head = cluster.add_node(num_cpus=0, include_dashboard=False, **store)
            cluster.add_node(num_cpus=2 * WORKERS, **store)  # Stoker's actors keep half.
            ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
            yield psutil.Process(head.all_processes["raylet"][0].process.pid)
        finally:
            ray.shutdown()
            cluster.shutdown()


@functools.lru_cache(maxsize=1)
def _fetched(stored: Any) -> Any:
    import ray

    return ray.get(stored)


def _columns(indices: np.ndarray, stored: list[Any]) -> dict[str, np.ndarray]:
    dataset = _fetched(stored[0])
    batch = data.default_collate([dataset[index] for index in indices.tolist()])
    if not isinstance(batch, dict):
        batch = dict(enumerate(batch if isinstance(batch, list) else [batch]))
    return {str(name): column.numpy() for name, column in batch.items()}


def _ray_data(workload: Workload, dataset: Any) -> Iterable[Any]:
    """As tasks, whose processes outlive an epoch. An actor pool would import torch in each."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.execution_options.preserve_order = False, True
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    size, stored = workload.arguments["batch_size"], [ray.put(dataset)]
    kind = type(data.default_collate([dataset[0]]))

    def start() -> Iterator[Any]:
        order = torch.randperm if workload.arguments["shuffle"] else torch.arange
        parts = order(len(dataset)).view(-1, size).chunk(4 * WORKERS)
        rows = ray.data.from_numpy([part.flatten().numpy() for part in parts])
        rows = rows.map_batches(
            lambda block: _columns(block["data"], stored),
            batch_size=size,
            compute=ray.data.TaskPoolStrategy(size=WORKERS),
        )
        for batch in rows.iter_torch_batches(batch_size=size, device="cpu"):
            columns = list(batch.values())
            yield batch if kind is dict else columns if kind is list else columns[0]

    return Epochs(start)


def _host_seconds(raylet: psutil.Process) -> float:
    """CPU time so far: of the trainer, its local workers that have ended, and its node's raylet."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages) + sum(raylet.cpu_times()[:2])


def _size(batch: Any) -> int:
    if isinstance(batch, torch.Tensor):
        return batch.nbytes
    return sum(map(_size, batch.values() if isinstance(batch, dict) else batch))


def measure(workloads: list[Workload], rounds: int, *, peers: bool) -> Table:
    from stoker.integrations.ray import RayExecutor

    headings = ("Workload", "Loader", "Median ms", "Least to most", "Against torch")
    title = f"{WORKERS} workers each; the last column is CPU time on the trainer's node"
    table = Table(*headings, "ms a batch", title=title, box=box.MARKDOWN)
    with two_nodes() as raylet, RayExecutor() as executor:

        def on_ray(workload: Workload, dataset: Any) -> stoker.DataLoader:
            there = dataclasses.replace(workload, options=workload.options | {"executor": executor})
            return stoker_loader(WORKERS).build(there, dataset)

        contenders = [torch_loader(WORKERS), stoker_loader(WORKERS)]
        contenders += [Contender("Stoker on Ray", on_ray, WORKERS)]
        contenders += [Contender("Ray Data", _ray_data)] * peers
        for workload in workloads:
            dataset = workload.dataset()
            check(workload, dataset, contenders)
            loaders = {each.name: each.build(workload, dataset) for each in contenders}
            walls, costs = ({name: [] for name in loaders} for _ in range(2))
            for _ in range(rounds):
                for name, loader in loaders.items():
                    gc.collect()
                    before = _host_seconds(raylet)
                    walls[name].append(seconds(loader, collect=False))
                    costs[name].append(_host_seconds(raylet) - before)
            stock, baseline = loaders[contenders[0].name], walls[contenders[0].name]
            label = f"{workload.name}, {_size(next(iter(stock))) / 1e6:.3g} MB a batch"
            for name, times in walls.items():
                table.add_row(
                    label,
                    name,
                    f"{statistics.median(times) * 1e3:,.0f}",
                    f"{min(times) * 1e3:,.0f} to {max(times) * 1e3:,.0f}",
                    f"{statistics.median(baseline) / statistics.median(times):.2f}×",
                    f"{statistics.median(costs[name]) * 1e3 / len(stock):.2f}",
                )
                label = ""
    return table
