"""`concurrency=`, against a real HTTP server on loopback that takes 10 ms to answer."""

import asyncio
import contextlib
import http.client
import multiprocessing
import os
import socket
import statistics
import threading
from collections.abc import Iterator
from typing import Any

import torch
from rich import box
from rich.table import Table
from torch.utils import data

import stoker
from benchmarks.contenders import Contender, Epochs
from benchmarks.race import fingerprint, seconds

DELAY = 0.01
WORKERS = 2
CONCURRENCY = 32
BATCH = 32
SAMPLES = 4096


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with (
        contextlib.suppress(asyncio.IncompleteReadError, ConnectionError),
        contextlib.closing(writer),
    ):
        while True:
            request = await reader.readuntil(b"\r\n\r\n")
            body = request.split()[1].ljust(1024)
            await asyncio.sleep(DELAY)
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1024\r\n\r\n" + body)


async def _serve(listener: socket.socket) -> None:
    await (await asyncio.start_server(_answer, sock=listener, backlog=512)).serve_forever()


@contextlib.contextmanager
def server() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        process = multiprocessing.Process(target=lambda: asyncio.run(_serve(listener)), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


class Remote(data.Dataset):
    """Keeps a connection for each thread, as HTTP and S3 clients do."""

    def __init__(self, port: int) -> None:
        self.port, self.local = port, threading.local()

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        if getattr(self.local, "pid", None) != os.getpid():
            self.local.connection = http.client.HTTPConnection("127.0.0.1", self.port)
            self.local.pid = os.getpid()
        self.local.connection.request("GET", f"/{index}")
        body = self.local.connection.getresponse().read()
        return torch.frombuffer(bytearray(body), dtype=torch.uint8)


class AwaitedRemote(Remote):
    def __init__(self, port: int) -> None:
        self.port, self.idle = port, []

    async def __getitem__(self, index: int) -> torch.Tensor:
        idle = self.idle
        reader, writer = (
            idle.pop() if idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        writer.write(b"GET /%d HTTP/1.1\r\nHost: localhost\r\n\r\n" % index)
        await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(1024)
        idle.append((reader, writer))
        return torch.frombuffer(bytearray(body), dtype=torch.uint8)


def _spdl(dataset: Remote, threads: int) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(range(SAMPLES))
    builder = builder.pipe(dataset.__getitem__, concurrency=threads, output_order="input")
    pipeline = (
        builder.aggregate(BATCH).pipe(data.default_collate).add_sink(4).build(num_threads=threads)
    )
    with pipeline.auto_stop():
        yield from pipeline


def _grain(dataset: Remote, threads: int) -> Iterator[Any]:
    import grain

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
    samples = grain.MapDataset.source(dataset).to_iter_dataset(options)
    return iter(samples.batch(BATCH, batch_fn=data.default_collate))


def measure(rounds: int, *, peers: bool) -> Table:
    with server() as port:
        dataset, threads = Remote(port), WORKERS * CONCURRENCY
        options = {"batch_size": BATCH, "num_workers": WORKERS, "concurrency": CONCURRENCY}
        loaders = {
            f"Stoker, {WORKERS} workers, concurrency={CONCURRENCY}": stoker.DataLoader(
                dataset, **options
            ),
            "the same with async def": stoker.DataLoader(AwaitedRemote(port), **options),
        }
        for name, package, start in (("SPDL", "spdl", _spdl), ("Grain", "grain", _grain)):
            if peers and Contender(name, start, package=package).installed:
                loaders[f"{name}, {threads} threads"] = Epochs(
                    lambda start=start: start(dataset, threads)
                )
        # It does nothing but wait, so one epoch is enough to time it by.
        expected = []
        stock = data.DataLoader(dataset, BATCH, num_workers=WORKERS)
        baseline = seconds(Epochs(lambda: (expected.append(fingerprint(b)) for b in stock)))
        title = f"HTTP with {DELAY * 1e3:.0f} ms of delay, {SAMPLES:,} samples"
        table = Table("Loader", "Median ms", "Against torch", title=title, box=box.MARKDOWN)
        table.add_row(f"torch, {WORKERS} workers", f"{baseline * 1e3:,.0f}", "1.0×")
        for name, loader in loaders.items():
            if list(map(fingerprint, loader)) != expected:
                raise SystemExit(f"remote: {name} differs from torch")
            median = statistics.median(seconds(loader) for _ in range(rounds))
            table.add_row(name, f"{median * 1e3:,.0f}", f"{baseline / median:.1f}×")
    return table
