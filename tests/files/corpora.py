"""Small corpora in each format, a count of the bytes that are read, and an HTTP server."""

import contextlib
import http.server
import io
import json
import multiprocessing
import socket
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker.files.storage import File

TABLES = ["parquet", "jsonl", "arrow", "feather"]


def documents(count, first=0, longest=40):
    rng = np.random.default_rng(first)
    return [
        {"id": number, "input_ids": rng.integers(2, 50_000, rng.integers(longest)).tolist()}
        for number in range(first, first + count)
    ]


def write(path, rows, block=10):
    """`.arrow` is Arrow's stream format, and `.feather` its file format."""
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=block, write_page_checksum=True)
        return path
    new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=block)
    return path


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def corpus(folder, extension, files=3, count=25, block=10, longest=40):
    """Writes the files, and returns their pattern and all their rows."""
    folder.mkdir(exist_ok=True)
    parts = [documents(count, number * count, longest) for number in range(files)]
    for number, rows in enumerate(parts):
        write(folder / f"{number:03}.{extension}", rows, block)
    return f"{folder}/*.{extension}", [row for rows in parts for row in rows]


def rows_of(dataset):
    return [dataset[index] for index in range(len(dataset))]


def count_reads(monkeypatch):
    """Returns a number that grows by the bytes read from any file, also in forked workers."""
    total = multiprocessing.Value("q")
    original = File.read

    def read(file, start, stop):
        data = original(file, start, stop)
        with total.get_lock():
            total.value += len(data)
        return data

    monkeypatch.setattr(File, "read", read)
    return total


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        path = server.folder / self.path.lstrip("/").partition("?")[0]
        with server.changed:
            server.requests.append((path.name, self.headers["Range"]))
            server.changed.notify_all()
            fault = server.fault(len(server.requests))
        data = path.read_bytes() if path.is_file() else b""
        status = fault if isinstance(fault, int) else 200 if path.is_file() else 404
        if status == 200 and self.headers["Range"] and fault != "whole":
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data = data[first : last + 1]
            status = 206
        self.close_connection = fault in ("reset", "silence", "short")
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif fault == "silence":
            self.rfile.read(1)  # Until the client gives up.
        else:
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data[: len(data) // 2] if fault == "short" else data)


@contextlib.contextmanager
def serve(folder):
    """A server on loopback. Its `fault` maps a request's number to what goes wrong with it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket.listen(128)
        server.folder = Path(folder)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        server.changed = threading.Condition()
        server.fault = lambda number: None
        server.handle_error = lambda *arguments: None
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
