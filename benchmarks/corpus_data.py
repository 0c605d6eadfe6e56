"""Made-up corpora for `corpus`, and an HTTP server on loopback that counts what it sends."""

import contextlib
import http.server
import multiprocessing
import os
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

VOCABULARY = 50_000
MEAN_TOKENS = 600


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder, which is also the cache folder of Stoker and of Hugging Face."""
    with tempfile.TemporaryDirectory(prefix="stoker-corpus") as folder:
        variables = {"XDG_CACHE_HOME": folder, "HF_HOME": folder, "HF_HUB_OFFLINE": "1"}
        with mock.patch.dict(os.environ, variables):
            yield Path(folder)


def write_tokens(folder: Path, files: int, groups: int, documents: int) -> list[Path]:
    """Parquet files of `groups` row groups, with log-normal lengths and Zipf-like token ids."""
    rng = np.random.default_rng(0)
    paths = [folder / f"{number:04}.parquet" for number in range(files)]
    for path in paths:
        lengths = (rng.lognormal(-0.5, 1, groups * documents) * MEAN_TOKENS).astype(int) + 1
        tokens = (VOCABULARY ** rng.random(lengths.sum(), np.float32)).astype(np.int32)
        lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), tokens)
        pq.write_table(pa.table({"input_ids": lists}), path, row_group_size=documents)
    return paths


def write_photos(folder: Path, samples: list[tuple[str, int]], files: int) -> None:
    """WebDataset shards of an `ImageFolder`'s samples."""
    for number in range(files):
        with tarfile.open(folder / f"{number:04}.tar", "w", dereference=True) as archive:
            for key, (path, label) in enumerate(samples[number::files]):
                (folder / "label").write_text(str(label))
                archive.add(path, f"{number}-{key}.jpg")
                archive.add(folder / "label", f"{number}-{key}.cls")


class Server(NamedTuple):
    """A server's address, and shared numbers: bytes sent, the delay, and how often it fails."""

    url: str
    sent: Any
    delay: Any
    fails_every: Any


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[Server]:
    context = multiprocessing.get_context("fork")
    sent, delay, fails_every, requests = (context.Value(kind) for kind in "qdqq")

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *arguments: Any) -> None:
            pass

        def do_HEAD(self) -> None:
            self._answer(200, (folder / self.path[1:]).stat().st_size)

        def do_GET(self) -> None:
            time.sleep(delay.value)
            with requests.get_lock():
                requests.value += 1
                turn, rest = divmod(requests.value, fails_every.value or 1 << 62)
            if not rest:  # A dropped connection and a 503, in turns.
                self.close_connection = turn % 2 == 0
                return None if self.close_connection else self._answer(503, 0)
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            with sent.get_lock():
                sent.value += last + 1 - first
            self._answer(206, last + 1 - first)
            with (folder / self.path[1:]).open("rb") as file:
                self.connection.sendfile(file, first, last + 1 - first)
            return None

        def _answer(self, status: int, size: int) -> None:
            self.send_response(status)
            self.send_header("Content-Length", str(size))
            self.send_header("ETag", '"0"')  # No file changes while it is served.
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(512)
        server.handle_error = lambda *arguments: None  # A worker may leave in mid-request.
        process = context.Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield Server(f"http://127.0.0.1:{server.server_port}", sent, delay, fails_every)
        finally:
            process.kill()
