"""JSON Lines and WebDataset tar, whose rows lie one after another.

A block is a run of rows, and its attachment in the index says where each of them lies.
"""

import codecs
import contextlib
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.files.formats import Columns, Row, Rows, Shard, missing_column
from stoker.files.index import IndexWriter
from stoker.files.storage import File

# Saved states rest on these sizes, as a `ShardSampler`'s order does.
_JSON_BLOCK_BYTES = 1 << 20
_TAR_BLOCK_BYTES = 4 << 20
# How many of a JSON Lines file's first rows its columns are taken from.
_SAMPLED_ROWS = 100
# How much of each member of a tar file the checksum covers, beside its name and size.
_SAMPLED_BYTES = 256
#: The column of a tar row's name, which is given only if it is asked for.
KEY = "__key__"
# The names that WebDataset keeps for a tar file's own metadata.
_METADATA = re.compile(r"__[^/]*__($|/)")


class _Records:
    """What the formats share whose blocks are ranges of bytes."""

    has_row_offsets = True

    def read_block(self, shard: Shard, block: int, columns: Columns) -> pa.Table:
        _, start, stop = shard.contents.blocks[block].tolist()
        return pa.table({"bytes": np.frombuffer(shard.file.read(start, stop), np.uint8)})

    def _reader(
        self, shard: Shard, block: int, table: pa.Table | None
    ) -> Callable[[int, int], bytes]:
        """Returns a function that gives a range of the file's bytes within the block."""
        if table is None:
            return shard.file.read
        first = int(shard.contents.blocks[block, 1])
        data = table["bytes"].chunk(0).to_numpy()
        return lambda start, stop: data[start - first : stop - first].tobytes()


class JsonLines(_Records):
    """A JSON object on each line. Blank lines are no rows."""

    def scan(self, file: File, writer: IndexWriter) -> None:
        lines: list[tuple[int, int, int]] = []
        columns: Row = {}
        stop = 0
        for number, line in enumerate(file.open(4 * _JSON_BLOCK_BYTES), 1):
            stop += len(line)
            if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            writer.add_to_checksum(text)
            if len(lines) < _SAMPLED_ROWS and not writer.summary["blocks"]:
                with contextlib.suppress(ValueError, RecursionError):
                    columns |= dict.fromkeys(_parse(text, number))
            lines.append((stop - len(line), stop, number))
            if stop - lines[0][0] >= _JSON_BLOCK_BYTES:
                self._add_block(lines, writer)
                lines = []
        if lines:
            self._add_block(lines, writer)
        writer.summary["columns"] = list(columns)

    def _add_block(self, lines: list[tuple[int, int, int]], writer: IndexWriter) -> None:
        writer.add_block(len(lines), lines[0][0], lines[-1][1])
        writer.attach(np.array(lines, "<i8").data)

    def rows(self, shard: Shard, block: int, columns: Columns, table: pa.Table | None) -> Rows:
        lines = np.frombuffer(shard.contents.attachment(block), "<i8").reshape(-1, 3)
        read = self._reader(shard, block, table)

        def row(number: int) -> Row:
            start, stop, line = lines[number].tolist()
            return _select(_parse(read(start, stop), line), columns, f"line {line}")

        return row


class _Sample(NamedTuple):
    """The members of a tar file that share a name: each one's extension, start and end."""

    key: str
    members: list[tuple[str, int, int]]


class Tar(_Records):
    """WebDataset's tar files, in which neighbouring members with one name make a row."""

    def scan(self, file: File, writer: IndexWriter) -> None:
        samples: list[_Sample] = []
        columns: Row = {}
        try:
            for sample in _samples(file, writer):
                columns |= dict.fromkeys(extension for extension, _, _ in sample.members)
                samples.append(sample)
                if sample.members[-1][2] - samples[0].members[0][1] >= _TAR_BLOCK_BYTES:
                    self._add_block(samples, writer)
                    samples = []
        finally:
            if samples:
                self._add_block(samples, writer)
            writer.summary["columns"] = [*columns, KEY] if columns else []

    def _add_block(self, samples: list[_Sample], writer: IndexWriter) -> None:
        # From its first header's last byte, so that a block of empty members is not empty.
        writer.add_block(len(samples), samples[0].members[0][1] - 1, samples[-1].members[-1][2])
        writer.attach(json.dumps(samples).encode())

    def rows(self, shard: Shard, block: int, columns: Columns, table: pa.Table | None) -> Rows:
        samples = json.loads(shard.contents.attachment(block))
        read = self._reader(shard, block, table)

        def row(number: int) -> Row:
            key, members = samples[number]
            spans = {extension: span for extension, *span in members}
            if len(spans) < len(members):
                raise ValueError(f"{key} has two members with the same extension")
            if columns is not None:
                spans = _select({**spans, KEY: None}, columns, key)
            return {name: read(*span) if span else key for name, span in spans.items()}

        return row


def _parse(text: bytes, line: int) -> Row:
    try:
        row = json.loads(text)
    except ValueError as error:
        reason = error
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg}: column {error.pos + 1}"  # type: ignore[assignment]
        raise ValueError(f"line {line} is not JSON ({reason})") from None
    if type(row) is not dict:
        raise ValueError(f"line {line} is a JSON {type(row).__name__}, and not an object")
    return row


def _select(row: Row, columns: Columns, what: str) -> Row:
    try:
        return row if columns is None else {name: row[name] for name in columns}
    except KeyError as error:
        raise ValueError(f"{what} {missing_column(error.args[0], list(row))}") from None


def _samples(file: File, writer: IndexWriter) -> Iterator[_Sample]:
    """Yields a tar file's samples. At damage, the last is left out unless it seems to be whole."""
    sample = _Sample("", [])
    usual_size = None
    try:
        for name, start, stop in _members(file, writer):
            folder, slash, base = name.rpartition("/")
            stem, dot, extension = base.partition(".")
            if not (stem and dot) or _METADATA.match(name):
                continue
            if (key := folder + slash + stem) != sample.key:
                if sample.members:
                    usual_size = len(sample.members)
                    yield sample
                sample = _Sample(key, [])
            sample.members.append((extension.lower(), start, stop))
    except (tarfile.TarError, ValueError):
        if len(sample.members) == usual_size:
            yield sample
        raise
    if sample.members:
        yield sample


def _members(file: File, writer: IndexWriter) -> Iterator[tuple[str, int, int]]:
    """Yields the name, start and end of each regular file in a tar file."""
    # A local file is read at its headers only. For any other, few large requests are quicker.
    stream = file.open(4096 if file.remote is None else _TAR_BLOCK_BYTES)
    archive: Any = tarfile.TarFile(fileobj=stream)
    # An archive with no members stays at 0, where Python 3.10's `next` seeks to -1.
    while archive.offset and (member := archive.next()) is not None:
        archive.members.clear()
        if (stop := member.offset_data + member.size) > file.size:
            raise ValueError(f"it is cut short inside {member.name}")
        if member.issparse() or member.islnk():
            raise ValueError(
                f"{member.name} is stored as a hard link or a sparse file. Make the archive with "
                "tar --hard-dereference, and without --sparse"
            )
        if member.isreg():
            stream.seek(member.offset_data)
            writer.add_to_checksum(ascii((member.name, member.size)).encode())
            writer.add_to_checksum(stream.read(min(member.size, _SAMPLED_BYTES)))
            yield member.name, member.offset_data, stop
    # `tarfile` takes a damaged header for the archive's end, which is marked by zeros.
    stream.seek(archive.offset)
    if stream.read(2 * tarfile.BLOCKSIZE) != bytes(2 * tarfile.BLOCKSIZE):
        raise ValueError(f"it is cut short, or has a damaged header, at byte {archive.offset:,}")
    while rest := stream.read(_TAR_BLOCK_BYTES):
        if rest.count(0) < len(rest):
            raise ValueError(
                f"it goes on after the zeros at byte {archive.offset:,}, which mark its end. If it "
                "was joined with cat, join it with tar --concatenate"
            )
