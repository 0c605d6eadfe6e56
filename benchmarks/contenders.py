"""Who loads. Each contender turns a workload into something that yields an epoch's batches."""

import importlib.util
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

import stoker
from benchmarks.workloads import Workload

WORKERS = 2


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[Workload, Any], Iterable[Any]]
    #: The `num_workers` at which torch's loader gives the same batches from the same seed.
    #: None for a peer that shuffles in its own way, which is checked without shuffling.
    twin: int | None = None
    package: str = "torch"
    #: False for a limit, which is not a loader, and for a peer with pixels of its own.
    checked: bool = True

    @property
    def installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.package) is not None
        except ModuleNotFoundError:
            return False


class Epochs:
    """Starts a new pipeline for each epoch, as torch's loader starts new workers."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Any]:
        return self.start()


def torch_loader(workers: int) -> Contender:
    def build(workload: Workload, dataset: Any) -> Iterable[Any]:
        return data.DataLoader(dataset, num_workers=workers, **workload.arguments)

    return Contender(f"torch, {workers} workers", build, workers)


def stoker_loader(workers: int) -> Contender:
    def build(workload: Workload, dataset: Any) -> Iterable[Any]:
        arguments = workload.arguments | workload.options
        return stoker.DataLoader(dataset, num_workers=workers, **arguments)

    return Contender(f"Stoker, {workers} workers", build, workers)


def _torchdata(workload: Workload, dataset: Any) -> Iterable[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    return StatefulDataLoader(dataset, num_workers=WORKERS, **workload.arguments)


def _spdl(workload: Workload, dataset: Any) -> Iterable[Any]:
    from spdl.pipeline import PipelineBuilder

    collate = workload.arguments.get("collate_fn", data.default_collate)
    batches = data.DataLoader(dataset, **workload.arguments).batch_sampler

    def load(indices: list[int]) -> Any:
        return collate([dataset[index] for index in indices])

    def start() -> Iterator[Any]:
        # A task a batch: a task a sample is several times slower on all of these workloads.
        builder = PipelineBuilder().add_source(batches)
        builder = builder.pipe(load, concurrency=WORKERS, output_order="input")
        pipeline = builder.add_sink(2 * WORKERS).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline

    return Epochs(start)


def _grain(workload: Workload, dataset: Any) -> Iterable[Any]:
    import grain

    arguments = workload.arguments

    def start() -> Iterator[Any]:
        samples = grain.MapDataset.source(dataset)
        if arguments["shuffle"]:
            samples = samples.shuffle(seed=int(torch.randint(2**31, ())))
        collate = arguments.get("collate_fn", data.default_collate)
        batches = samples.batch(arguments["batch_size"], batch_fn=collate)
        options = grain.ReadOptions(num_threads=WORKERS, prefetch_buffer_size=2 * WORKERS)
        return iter(batches.to_iter_dataset(options))

    return Epochs(start)


CONTENDERS = [
    torch_loader(0),
    torch_loader(WORKERS),
    stoker_loader(0),
    stoker_loader(WORKERS),
    Contender(f"torchdata, {WORKERS} workers", _torchdata, package="torchdata"),
    Contender(f"SPDL, {WORKERS} threads", _spdl, package="spdl"),
    Contender(f"Grain, {WORKERS} threads", _grain, package="grain"),
]
