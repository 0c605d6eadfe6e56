"""`Index`: what one scan of a file has found, kept in the user's cache folder.

An index file holds attachments, which are read when a block needs one, then a summary in JSON, and
then the summary's length in eight bytes. Its name is a hash of the file's name, size and version.
"""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, TypeVar

import numpy as np
from filelock import FileLock

from stoker.files.storage import File, ReadError
from stoker.sampling.blocks import Numbers

T = TypeVar("T")
Item = TypeVar("Item")

_VERSION = 2
_THREADS = 8


class _Summary(TypedDict):
    """The stored form of an index, less its attachments."""

    blocks: list[tuple[int, int, int]]
    columns: list[str]
    checksum: int
    damage: str | None
    attachment_ends: list[int]


class IndexWriter:
    """Collects what a scan finds."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.summary = _Summary(blocks=[], columns=[], checksum=0, damage=None, attachment_ends=[0])

    def add_block(self, count: int, start: int = 0, stop: int = 0) -> None:
        """Records a block's number of rows, and where it lies if the format needs that."""
        self.summary["blocks"].append((count, start, stop))

    def attach(self, data: Any) -> None:
        """Stores the bytes of the next attachment."""
        self._stream.write(data)
        self.summary["attachment_ends"].append(self._stream.tell())

    def add_to_checksum(self, data: Any) -> None:
        """Makes the checksum depend on these bytes."""
        self.summary["checksum"] = zlib.crc32(data, self.summary["checksum"])


class Index:
    """One file's index. It is made by `scan` unless some process has already done that."""

    def __init__(self, file: File, kind: str, scan: Callable[[IndexWriter], None]) -> None:
        """`kind` tells the file's indexes apart. `scan` must be picklable."""
        identity = repr((_VERSION, kind, file.name, file.size, file.version))
        self._name = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._scan = scan
        summary = self._read_summary() or self._build()
        #: A row for each block, with the arguments of `IndexWriter.add_block`.
        self.blocks: Numbers = np.array(summary["blocks"], np.int64).reshape(-1, 3)
        self.columns = summary["columns"]
        self.checksum = summary["checksum"]
        #: Why the file cannot be read beyond its blocks, if it cannot.
        self.damage = summary["damage"]
        self._attachment_ends = np.array(summary["attachment_ends"], np.int64)

    def attachment(self, number: int) -> bytes:
        """Returns an attachment. On another machine, or if it was deleted, the index is remade."""
        path = cache_folder() / self._name
        if not path.exists():
            self._build()
        start, stop = self._attachment_ends[number : number + 2].tolist()
        with path.open("rb") as stream:
            stream.seek(start)
            return stream.read(stop - start)

    def _read_summary(self) -> _Summary | None:
        with contextlib.suppress(OSError, ValueError), open(cache_folder() / self._name, "rb") as f:
            end = f.seek(-8, os.SEEK_END)
            size = int.from_bytes(f.read(8), "little")
            f.seek(end - size)
            summary: _Summary = json.loads(f.read(size))
            return summary
        return None

    def _build(self) -> _Summary:
        path = cache_folder() / self._name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                return self._read_summary() or self._write(path)
        except ReadError:
            raise
        except OSError as error:
            raise ReadError(
                f"cannot write an index in {path.parent}: {error}. Set XDG_CACHE_HOME to a folder "
                "that can be written to."
            ) from error

    def _write(self, path: Path) -> _Summary:
        # Its name is unique, as a folder that machines share may have no working locks.
        unfinished = path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            with unfinished.open("wb") as stream:
                writer = IndexWriter(stream)
                self._scan(writer)
                text = json.dumps(writer.summary).encode()
                stream.write(text + len(text).to_bytes(8, "little"))
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        return writer.summary


def cache_folder() -> Path:
    """Returns the folder of the indexes."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoker", "indexes")


def index_all(make: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """Returns `make(item)` for each. Processes begin at different ones, and so share the scans."""
    first = int.from_bytes(os.urandom(4), "little") % len(items)
    threads = ThreadPoolExecutor(_THREADS)
    try:
        futures = [threads.submit(make, item) for item in (*items[first:], *items[:first])]
        return [future.result() for future in futures[-first:] + futures[:-first]]
    finally:
        threads.shutdown(cancel_futures=True)
