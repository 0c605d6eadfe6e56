"""`ShardedDataset`, `PackedDataset` and `ShardSampler`: speed, bytes read, memory and shuffling.

Usage: python -m benchmarks corpus-PART, where PART is the name of a public function here.
"""

import functools
import io
import itertools
import multiprocessing
import os
import re
import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from rich import box
from rich.table import Table
from torch.utils import data

import stoker
from benchmarks import corpus_shuffle
from benchmarks.contenders import WORKERS
from benchmarks.corpus_data import scratch, serve, write_photos, write_tokens
from benchmarks.corpus_peers import installed_peers
from benchmarks.race import fingerprint
from stoker.files.block_cache import BlockCache

LENGTH = 4096
BATCH = 8
SEPARATOR = 0


def _table(title: str, *headings: str) -> Table:
    return Table(*headings, title=title, box=box.MARKDOWN, title_justify="left")


def _packed(files: Any) -> stoker.PackedDataset:
    return stoker.PackedDataset(stoker.ShardedDataset(files), LENGTH, separator=SEPARATOR)


def _loader(dataset: Any, kind: Any = stoker, workers: int = WORKERS, **options: Any) -> Any:
    sampler = stoker.ShardSampler(dataset, **options)
    seed = {"seed": 0} if kind is stoker else {}
    return kind.DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers, **seed)


def _race(
    title: str, loaders: dict[str, Callable[[], Any]], count: Callable[[Any], int], rounds: int
) -> Table:
    """Times an epoch of a new loader, so that no block is left from another. The first is 1×."""
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in loaders}
    for turn in range(rounds):
        for name in list(loaders)[turn >= 2 :]:  # The first takes most of the time.
            loader = loaders[name]()
            start, cpu = time.perf_counter(), sum(os.times()[:4])
            items = sum(map(count, loader))
            seconds = time.perf_counter() - start
            getattr(loader, "close", list)()
            rates[name].append((items / seconds, items / (sum(os.times()[:4]) - cpu)))
    table = _table(title, "Loader", "A second", "Ratio", "A second of CPU", "Ratio")
    medians = {name: np.median(values, 0) for name, values in rates.items()}
    for name, pair in medians.items():
        ratios = pair / next(iter(medians.values()))
        cells = [
            (f"{rate:,.0f}", f"{ratio:.2f}×") for rate, ratio in zip(pair, ratios, strict=True)
        ]
        table.add_row(name, *itertools.chain(*cells))
    return table


class PackedInPython(data.IterableDataset):
    """The usual way to pack a stream, with the same three fields."""

    def __init__(self, stream: Iterable[dict[str, list[int]]]) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        tokens: list[int] = []
        positions: list[int] = []
        for row in self.stream:
            tokens += [*row["input_ids"], SEPARATOR]
            positions += range(len(row["input_ids"]) + 1)
            while len(tokens) >= LENGTH:
                input_ids = torch.tensor(tokens[:LENGTH])
                position_ids = torch.tensor(positions[:LENGTH])
                labels = input_ids.masked_fill(position_ids == 0, -100)
                yield {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}
                del tokens[:LENGTH], positions[:LENGTH]


def _count_tokens(batch: Any) -> int:
    return (batch["input_ids"] if isinstance(batch, dict) else batch).numel()


def tokens(folder: Path | None, rounds: int, *, peers: bool = True) -> Table:
    with scratch() as root:
        import datasets

        files = list(map(str, write_tokens(root, files=8, groups=8, documents=1000)))
        stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
        shuffled = PackedInPython(stream.shuffle(seed=0, buffer_size=corpus_shuffle.BUFFER))
        loaders = {
            "Hugging Face stream": lambda: data.DataLoader(shuffled, BATCH, num_workers=WORKERS),
            "PackedDataset, torch's loader": lambda: _loader(_packed(files), data),
            "PackedDataset, Stoker's loader": lambda: _loader(_packed(files)),
            "The same, with no workers": lambda: _loader(_packed(files), workers=0),
        }
        if peers:
            loaders |= installed_peers(_packed(files), root, BATCH)
        title = f"Tokens of shuffled Parquet, in rows of {LENGTH:,}, {WORKERS} workers"
        return _race(title, loaders, _count_tokens, rounds)


def photos(folder: Path | None, rounds: int) -> Table:
    import webdataset
    from PIL import Image
    from torchvision import transforms as T

    from benchmarks import vision_data
    from benchmarks.image_peers import MEAN, STD

    crop = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    steps = T.Compose([*crop, T.ToTensor(), T.Normalize(MEAN, STD)])

    def decode(row: dict[str, bytes]) -> tuple[torch.Tensor, int]:
        return steps(Image.open(io.BytesIO(row["jpg"])).convert("RGB")), int(row["cls"])

    def ours(kind: Any) -> Any:
        dataset = stoker.ShardedDataset(pattern, transform=decode)
        sampler = stoker.ShardSampler(dataset)
        return kind.DataLoader(dataset, 64, sampler=sampler, num_workers=WORKERS)

    with scratch() as root:
        write_photos(root, vision_data.photos(folder, 1536, None).samples, files=8)
        pattern = f"{root}/{{0000..0007}}.tar"
        stream = webdataset.WebDataset(pattern, shardshuffle=8).shuffle(500).decode("pil")
        stream = stream.to_tuple("jpg", "cls").map_tuple(steps, int)
        next(iter(ours(stoker)))  # This builds the kernels.
        loaders = {
            "WebDataset": lambda: data.DataLoader(stream, 64, num_workers=WORKERS),
            "ShardedDataset, torch's loader": lambda: ours(data),
            "ShardedDataset, Stoker's loader": lambda: ours(stoker),
        }
        title = f"Photos in tar files, augmented, {WORKERS} workers"
        return _race(title, loaders, lambda batch: len(batch[1]), rounds)


def reads(folder: Path | None, rounds: int) -> Table:
    title = "Bytes that a server sent for an epoch of packed Parquet, over the files' size"
    table = _table(title, "Ranks, 4 workers each", "torch's loader", "Stoker's loader")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with scratch() as root, serve(root) as server:
        paths = write_tokens(root, files=8, groups=16, documents=100)
        urls = [f"{server.url}/{path.name}" for path in paths]
        size = sum(path.stat().st_size for path in paths)
        _packed(urls)
        table.add_row("Indexing, once", *[f"{server.sent.value / size:.2f}×"] * 2)
        for ranks in (1, 2, 3, 4):
            cells = []
            for kind in (data, stoker):
                server.sent.value = 0
                for rank in range(ranks):  # Each has a dataset of its own, as on its own machine.
                    for _ in _loader(_packed(urls), kind, 4, num_replicas=ranks, rank=rank):
                        pass
                cells.append(f"{server.sent.value / size:.2f}×")
            table.add_row(str(ranks), *cells)
    return table


def memory(folder: Path | None, rounds: int) -> Table:
    title = f"Peak MiB that an epoch of packed Parquet adds, with {WORKERS} workers"
    table = _table(title, "Files", "Their size", "Window", "All processes' heaps", "Shared blocks")
    with scratch() as root:
        paths = write_tokens(root, files=8, groups=8, documents=125)
        paths += [shutil.copy(paths[n % 8], root / f"{n:04}.parquet") for n in range(8, 80)]
        _packed(paths)
        for count, window in ((8, 32), (80, 32), (80, 8), (80, 128)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(_peak_memory, paths[:count], window).result()
            size = _size_of(map(Path, paths[:count]))
            table.add_row(str(count), f"{size:.0f}", str(window), *(f"{each:.0f}" for each in peak))
    return table


def _peak_memory(paths: list[Path], window: int) -> np.ndarray:
    multiprocessing.set_start_method("fork", force=True)
    _packed(paths[:1])  # This imports pyarrow.
    before = _heaps()
    dataset = _packed(paths)
    blocks = dataset._tokens._cache._folder
    peak = np.zeros(2)
    for step, _ in enumerate(_loader(dataset, window=window)):
        if step % 50 == 0:
            peak = np.maximum(peak, (_heaps() - before, _size_of(blocks.glob("*.arrow"))))
    return peak


def _heaps() -> float:
    """Leaves mapped files out, whose share depends on what else the machine runs. Linux only."""
    processes = [psutil.Process(), *psutil.Process().children()]
    text = "".join(Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in processes)
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))) / 1024


def _size_of(paths: Iterable[Path]) -> float:
    total = 0
    for path in paths:
        try:
            total += path.stat().st_size
        except FileNotFoundError:  # A worker has just dropped it.
            continue
    return total / 2**20


def resume(folder: Path | None, rounds: int) -> Table:
    table = _table("From loading a state to its first batch", "Position", "Median ms")
    with scratch() as root:
        files = write_tokens(root, files=16, groups=32, documents=100)
        loader = _loader(_packed(files), workers=0)
        stops = {len(loader) * percent // 100: percent for percent in (1, 90)}
        states = {stops[n]: loader.state_dict() for n, _ in enumerate(loader) if n in stops}
        times: dict[int, list[float]] = {percent: [] for percent in states}
        for _, (percent, state) in itertools.product(range(rounds), states.items()):
            with _loader(_packed(files)) as resumed:
                start = time.perf_counter()
                resumed.load_state_dict(state)
                next(batches := iter(resumed))
                times[percent].append(time.perf_counter() - start)
                del batches
    for percent, seconds in times.items():
        table.add_row(f"{percent}%", f"{statistics.median(seconds) * 1000:.0f}")
    return table


def http(folder: Path | None, rounds: int) -> Table:
    with scratch() as root, serve(root) as server:
        paths = write_tokens(root, files=6, groups=32, documents=100)
        urls = [f"{server.url}/{path.name}" for path in paths]
        expected = list(map(fingerprint, _loader(_packed(paths))))
        _packed(urls)
        server.delay.value = 0.02
        server.fails_every.value = 5
        if list(map(fingerprint, _loader(_packed(urls)))) != expected:
            raise SystemExit("the batches differ when requests fail")

        def remote(fails_every: int = 0) -> Any:
            server.fails_every.value = fails_every
            return _loader(_packed(urls))

        def on_demand(loader: Any) -> Iterator[Any]:
            with mock.patch.object(BlockCache, "_fetch_ahead"):
                yield from loader

        loaders = {
            "HTTP, without fetching ahead": lambda: on_demand(remote()),
            "HTTP": remote,
            "HTTP, and every fifth request fails": functools.partial(remote, 5),
            "Local files": lambda: _loader(_packed(paths)),
        }
        title = f"Tokens of packed Parquet, with 20 ms for each request, {WORKERS} workers"
        return _race(title, loaders, _count_tokens, min(rounds, 3))


def shuffle(folder: Path | None, rounds: int) -> Table:
    return corpus_shuffle.measure()
