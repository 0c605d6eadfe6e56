"""`Shards`, the blocks of all of a dataset's files, and `ShardRows`, their rows by number."""

import bisect
import functools
import itertools
import re
import zlib
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.files import columnar, records
from stoker.files.block_cache import BlockCache
from stoker.files.formats import (
    REPAIR_OR_SKIP,
    Columns,
    Format,
    NotTokenisedError,
    Row,
    Rows,
    Shard,
    missing_column,
)
from stoker.files.index import Index, IndexWriter, index_all
from stoker.files.patterns import Pattern, find_files
from stoker.files.storage import File, ReadError, reason_of
from stoker.sampling.blocks import Numbers, blocks_with

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), columnar.Parquet()),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), records.JsonLines()),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), columnar.Arrow()),
    ".tar": records.Tar(),
}
_COMPRESSED_SUFFIXES = {".gz", ".tgz", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", ".br"}
# How files begin that gzip, zstd and xz have written.
_COMPRESSED_STARTS = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\x00")
_UTF_16_STARTS = (b"\xff\xfe", b"\xfe\xff")
# How a JSON array begins, or an object that is spread over lines.
_ONE_JSON_VALUE = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)")


class Shards:
    """Numbers the blocks of some files, and reads them.

    The part of a file that is too damaged to count its rows is a block of one row, which raises.
    """

    def __init__(self, shards: list[Shard], columns: Columns) -> None:
        self.shards = shards
        self.columns = columns
        self.is_remote = any(shard.file.remote for shard in shards)
        counts = [
            np.append(shard.contents.blocks[:, 0], [1] if shard.contents.damage else [])
            for shard in shards
        ]
        self.first_blocks = [0, *itertools.accumulate(map(len, counts))]
        #: The number of rows before each block, and after the last.
        self.edges: Numbers = np.concatenate([[0], *counts]).astype(np.int64).cumsum()

    def locate(self, block: int) -> tuple[Shard, int]:
        """Returns a block's file, and its number there."""
        number = bisect.bisect_right(self.first_blocks, block) - 1
        return self.shards[number], block - self.first_blocks[number]

    def is_shared(self, block: int) -> bool:
        if block >= self.first_blocks[-1]:
            return False
        shard, _ = self.locate(block)
        return shard.file.remote is not None or not shard.format.has_row_offsets

    def read_block(self, block: int) -> pa.Table:
        shard, number = self._locate_sound(block)
        return shard.format.read_block(shard, number, self.columns)

    def open_block(self, block: int, table: pa.Table | None) -> Rows:
        shard, number = self._locate_sound(block)
        return shard.format.rows(shard, number, self.columns, table)

    def describe_error(self, error: Exception, block: int, row: int) -> str:
        """Returns the message for an error from a block's row, which names the file and the row."""
        shard, number = self.locate(block)
        row += int(self.edges[block] - self.edges[block - number])
        if isinstance(error, ReadError):
            return f"{error} (at row {row})"
        message = f"cannot read row {row} of {shard.file.name}: {reason_of(error).rstrip('.')}."
        if isinstance(error, NotTokenisedError):
            return message
        return f"{message} {REPAIR_OR_SKIP}"

    def _locate_sound(self, block: int) -> tuple[Shard, int]:
        shard, number = self.locate(block)
        if number == len(shard.contents.blocks):
            raise ValueError(f"the file is damaged from that row on: {shard.contents.damage}")
        return shard, number

    def check_columns(self) -> None:
        """Raises if a table lacks a column, or if no file of records is known to have it."""
        filled = [s for s in self.shards if s.contents.columns and s.contents.blocks[:, 0].any()]
        for name in self.columns or ():
            lacking = [shard for shard in filled if name not in shard.contents.columns]
            if len(lacking) < len(filled):
                lacking = [shard for shard in lacking if not shard.format.has_row_offsets]
            for shard in lacking:
                raise ValueError(
                    f"{shard.file.name} {missing_column(name, shard.contents.columns)}. Name one "
                    "of those, or leave the file out."
                )


class ShardRows:
    """The rows of some files by number. It is the `Layout` of a `ShardedDataset`."""

    def __init__(
        self, patterns: Pattern | Iterable[Pattern], columns: Columns, options: dict[str, Any]
    ) -> None:
        files = find_files(patterns, options)
        formats = list(map(_format_of, files))
        shards = index_all(lambda pair: _shard(*pair), list(zip(files, formats, strict=True)))
        self.shards = Shards(shards, columns)
        self.shards.check_columns()
        self.ends = self.shards.edges[1:]
        self.length = int(self.shards.edges[-1])
        names = (name for shard in shards for name in shard.contents.columns)
        #: The order of a row's keys, which does not depend on its file.
        self._names = None if columns else [n for n in dict.fromkeys(names) if n != records.KEY]
        self._cache = BlockCache(self.shards)

    def read(self, index: int) -> Row:
        """Returns the row with a number that is in range."""
        block = bisect.bisect_right(self.ends.data, index)
        number = index - self.shards.edges.item(block)
        try:
            row = self._cache.get(block)(number)
        except MemoryError:
            raise
        except Exception as error:
            kind = OSError if isinstance(error, ReadError) else ValueError
            raise kind(self.shards.describe_error(error, block, number)) from error
        if self._names is None or list(row) == self._names:
            return row
        return {name: row[name] for name in self._names if name in row} | row

    def indices(self, rows: Numbers) -> Numbers:
        return rows

    def expect(self, now: Numbers, later: Numbers) -> None:
        self._cache.expect(blocks_with(self.ends, now), blocks_with(self.ends, later))

    def describe(self) -> str:
        """Returns the files' counts and a checksum, which a move or a copy does not change."""
        sums = np.array([shard.contents.checksum for shard in self.shards.shards], "<i8")
        checksum = zlib.crc32(self.ends.astype("<i8").data, zlib.crc32(sums.data))
        return f"{len(sums):,} files of {self.length:,} rows, checksum {checksum:08x}"


def _format_of(file: File) -> Format:
    path = file.name if file.remote is None else file.remote[1].partition("?")[0]
    suffix = PurePosixPath(path).suffix.lower()
    if suffix in _COMPRESSED_SUFFIXES:
        raise _compressed_error(file)
    if suffix not in _FORMATS:
        raise ValueError(
            f"cannot tell the format of {file.name} from its extension. Use a pattern that matches "
            f"only {', '.join(_FORMATS)}."
        )
    return _FORMATS[suffix]


def _shard(file: File, kind: Format) -> Shard:
    return Shard(file, kind, Index(file, "rows", functools.partial(_scan, file, kind)))


def _scan(file: File, kind: Format, writer: IndexWriter) -> None:
    if not (start := file.read(0, 8)):
        return
    if start.startswith(_COMPRESSED_STARTS):
        raise _compressed_error(file)
    if file.name.lower().endswith(".json") and _ONE_JSON_VALUE.match(start):
        raise ValueError(
            f"{file.name} is one JSON array or object, so it cannot be read at an offset. Convert "
            "it to JSON Lines, as with jq -c '.[]', or use a pattern that leaves it out."
        )
    if start.startswith(_UTF_16_STARTS) and isinstance(kind, records.JsonLines):
        raise ValueError(f"{file.name} is in UTF-16, and JSON Lines is UTF-8. Save it as that.")
    try:
        kind.scan(file, writer)
    except (ReadError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # From writing the index, not from a parser.
            raise
        writer.summary["damage"] = reason_of(error)


def _compressed_error(file: File) -> ValueError:
    return ValueError(
        f"{file.name} is compressed as a whole, so it cannot be read at an offset. Decompress it, "
        "or convert it to Parquet, which compresses each block by itself."
    )
