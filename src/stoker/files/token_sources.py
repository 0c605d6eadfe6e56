"""The tokens of all of a dataset's documents by position: from files, or from any other dataset."""

import functools
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa

from stoker._types import UserDataset
from stoker.files import documents
from stoker.files.block_cache import BlockCache
from stoker.files.documents import Documents, Span, edges_of
from stoker.files.formats import Shard, unskippable
from stoker.files.index import Index, IndexWriter, index_all
from stoker.files.shards import Shards
from stoker.files.storage import ReadError, reason_of
from stoker.sampling.blocks import EvenLayout, Layout, Numbers, blocks_with, layout_of

# Lengths up to this share one index.
_MIN_HEAD = 8192
# How many documents of a dataset without files are measured at once.
_BATCH = 1000
# A file that begins with this many rows without token ids is not damaged, but the wrong one.
_MIN_HOPELESS = 100


class TokenSource(Layout, Protocol):
    """The concatenated documents, and the `Layout` of their rows."""

    #: The number of tokens, with separators.
    total: int
    #: Words for the tokens, with a checksum.
    contents: str | None
    #: How many documents there are, and how many of them cannot be read.
    count: int
    damaged: int

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """Yields the tokens of a row, or of the remainder, in pieces."""


class _TokenBlocks:
    """Reads the blocks of some files as `Documents`."""

    def __init__(self, shards: list[Shard], column: str, separator: int | None) -> None:
        self.shards = Shards(shards, [column])
        self.is_remote = self.shards.is_remote
        self._column = column
        self._separator = separator

    def is_shared(self, block: int) -> bool:
        return block < self.shards.first_blocks[-1]

    def read_block(self, block: int) -> pa.Table:
        return self.read(block).separated(self._separator).to_table()

    def open_block(self, block: int, table: pa.Table | None) -> Documents:
        return documents.from_table(table)

    def read(self, block: int) -> Documents:
        """Returns a block's documents, without separators."""
        shards = self.shards
        count = int(shards.edges[block + 1] - shards.edges[block])
        try:
            table = shards.read_block(block)
            is_table = not shards.locate(block)[0].format.has_row_offsets
            if is_table and (found := documents.from_column(table[self._column])) is not None:
                return found
            rows = shards.open_block(block, table)
        except (ReadError, MemoryError):
            raise
        except Exception as error:
            # All of the block is one damaged document, so that no separators stand for the others.
            message = shards.describe_error(error, block, 0)
            return Documents(np.zeros(1, np.int64), edges_of([1]), {0: message})
        return documents.from_samples(
            rows, range(count), self._column, lambda e, row: shards.describe_error(e, block, row)
        )


class FileTokens:
    """The tokens in a column of some files.

    A row belongs to the block in which it begins. The index has the first tokens of every block, so
    a row that runs over into the next ones does not have to read them.
    """

    def __init__(
        self, shards: list[Shard], column: str, length: int, separator: int | None
    ) -> None:
        self._blocks = _TokenBlocks(shards, column, separator)
        self._blocks.shards.check_columns()
        self._separator = separator
        head = max(_MIN_HEAD, 1 << (length - 1).bit_length())

        def index_of(shard: Shard) -> Index:
            scan = functools.partial(_scan, shard, column, head)
            return Index(shard.file, f"the first {head} tokens of {column!r}", scan)

        self._indexes = index_all(index_of, shards)
        counts, sizes, damaged = np.concatenate([index.blocks for index in self._indexes]).T
        self._edges = edges_of(sizes if separator is None else sizes + counts)
        self.total = int(self._edges[-1])
        self.count = int(counts.sum())
        self.damaged = int(damaged.sum())
        self.ends: Numbers = -(-self._edges[1:] // length)
        checksum = zlib.crc32(np.array([index.checksum for index in self._indexes], "<i8").data)
        self.contents: str | None = f"{self.total:,} tokens, checksum {checksum:08x}"
        self._cache = BlockCache(self._blocks)

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        block = bisect_right(self._edges.data, start) - 1
        first = self._edges.item(block)
        found = self._cache.get(block)
        if len(found.tokens) != self._edges.item(block + 1) - first:
            raise ValueError(next(iter(found.errors.values()), None) or self._changed(block))
        yield found.span(start - first, stop - first)
        while (first := self._edges.item(block := block + 1)) < stop:
            yield self._head(block).span(0, stop - first)

    def indices(self, rows: Numbers) -> Numbers:
        return rows

    def expect(self, now: Numbers, later: Numbers) -> None:
        self._cache.expect(blocks_with(self.ends, now), blocks_with(self.ends, later))

    def _head(self, block: int) -> Documents:
        first_blocks = self._blocks.shards.first_blocks
        number = bisect_right(first_blocks, block) - 1
        stored = self._indexes[number].attachment(block - first_blocks[number])
        options = pa.ipc.IpcReadOptions(use_threads=False)
        table = pa.ipc.open_stream(stored, options=options).read_all()
        return documents.from_table(table).separated(self._separator)

    def _changed(self, block: int) -> str:
        name = self._blocks.shards.locate(block)[0].file.name
        return f"{name} has changed since the dataset was made. Make the dataset again."


def _scan(shard: Shard, column: str, head: int, writer: IndexWriter) -> None:
    """Records each block's numbers of documents, tokens and damaged documents, and its head."""
    blocks = _TokenBlocks([shard], column, None)
    for block in range(blocks.shards.first_blocks[-1]):
        found = blocks.read(block)
        is_hopeless = block == 0 and len(found.errors) == len(found.edges) - 1 >= _MIN_HOPELESS
        if is_hopeless and shard.contents.columns:  # One with no columns at all is damaged.
            raise unskippable(found.errors[0])
        writer.add_block(len(found.edges) - 1, len(found.tokens), len(found.errors))
        writer.add_to_checksum(found.tokens.astype("<i8", copy=False).data)
        writer.add_to_checksum(found.edges.astype("<i8", copy=False).data)
        table = found.head(head).to_table()
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
            stream.write_table(table)
        writer.attach(sink.getvalue())


class DatasetTokens:
    """The tokens of any map-style dataset, whose documents are all read once to count them."""

    contents: str | None = None

    def __init__(
        self, dataset: UserDataset, column: str, length: int, separator: int | None
    ) -> None:
        self._dataset = dataset
        self._column = column
        self._length = length
        self._separator = separator
        self._arrow = _arrow_view(dataset, column)
        self.count = len(dataset)
        self.damaged = 0
        lengths = [np.empty(0, np.int64)]
        for first in range(0, self.count, _BATCH):
            found = self._read(first, min(first + _BATCH, self.count))
            lengths.append(np.diff(found.edges) + (separator is not None))
            self.damaged += len(found.errors)
            if self.damaged == first + _BATCH and self._read(self.count - 1, self.count).errors:
                raise unskippable(found.errors[0])  # Not damage, so the rest would fail too.
        self._edges = edges_of(np.concatenate(lengths))
        self.total = int(self._edges[-1])
        # Documents are packed in the dataset's order, which a `Subset` may not store them in.
        self._inner = layout_of(dataset)
        rows = np.arange(self.count)
        if not np.array_equal(self._inner.indices(rows), rows):
            self._inner = EvenLayout(self.count)
        self.ends: Numbers = -(-self._edges[self._inner.ends] // length)

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        first = int(self._edges.searchsorted(start, "right")) - 1
        last = int(self._edges.searchsorted(stop))
        found = self._read(first, last).separated(self._separator)
        offset = self._edges.item(first)
        if not np.array_equal(found.edges + offset, self._edges[first : last + 1]):
            raise ValueError(
                next(iter(found.errors.values()), None)
                or f"one of the documents {first} to {last - 1} has another length than when the "
                "PackedDataset was made. A document must be the same each time that it is read."
            )
        yield found.span(start - offset, stop - offset)

    def indices(self, rows: Numbers) -> Numbers:
        return rows

    def expect(self, now: Numbers, later: Numbers) -> None:
        self._inner.expect(self._end_documents(now), self._end_documents(later))

    def _end_documents(self, rows: Numbers) -> Numbers:
        """Returns the first and the last document of each row."""
        tokens = np.concatenate([rows * self._length, (rows + 1) * self._length - 1])
        return self._edges.searchsorted(tokens.clip(max=self.total - 1), "right") - 1

    def _read(self, first: int, last: int) -> Documents:
        if self._arrow is not None:
            found = documents.from_column(self._arrow[first:last][self._column])
            if found is not None:
                return found
        read = self._dataset.__getitem__
        return documents.from_samples(read, range(first, last), self._column, self._describe)

    def _describe(self, error: Exception, number: int) -> str:
        return f"cannot pack row {number} of {type(self._dataset).__name__}: {reason_of(error)}"


def _arrow_view(dataset: UserDataset, column: str) -> UserDataset:
    """Returns a Hugging Face dataset's column as Arrow tables, unless a transform makes it."""
    kind = type(dataset)
    if (kind.__module__, kind.__name__) != ("datasets.arrow_dataset", "Dataset"):
        return None
    if dataset.format["type"] == "custom" or column not in dataset.column_names:
        return None
    return dataset.with_format("arrow", columns=[column])
