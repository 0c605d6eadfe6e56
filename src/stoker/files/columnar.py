"""Parquet, whose blocks are row groups, and Arrow, whose blocks are record batches."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stoker.files.formats import Columns, Rows, Shard
from stoker.files.index import IndexWriter
from stoker.files.storage import File

_PARQUET_MAGIC = b"PAR1"
_ARROW_MAGIC = b"ARROW1"


class _Columnar:
    """What the formats share whose blocks are tables."""

    has_row_offsets = False

    def rows(self, shard: Shard, block: int, columns: Columns, table: pa.Table | None) -> Rows:
        assert table is not None
        getters = [(name, _getter(table[name])) for name in columns or table.column_names]
        return lambda row: {name: getter(row) for name, getter in getters}


class Parquet(_Columnar):
    """Parquet files. The index has the footer, so that a block costs no other read."""

    def scan(self, file: File, writer: IndexWriter) -> None:
        tail = file.read(max(file.size - 8, 0), file.size)
        size = int.from_bytes(tail[:4], "little")
        if not tail.endswith(_PARQUET_MAGIC) or size + 12 > file.size:
            raise ValueError("it has no Parquet footer, so it is cut short or is not Parquet")
        footer = _PARQUET_MAGIC + file.read(file.size - 8 - size, file.size - 8) + tail
        metadata = pq.read_metadata(pa.BufferReader(footer))
        writer.attach(footer)
        writer.add_to_checksum(footer)
        writer.summary["columns"] = metadata.schema.to_arrow_schema().names
        for group in range(metadata.num_row_groups):
            writer.add_block(metadata.row_group(group).num_rows)

    def read_block(self, shard: Shard, block: int, columns: Columns) -> pa.Table:
        reader = pq.ParquetFile(
            shard.file.open(),
            metadata=pq.read_metadata(pa.BufferReader(shard.contents.attachment(0))),
            pre_buffer=False,
            page_checksum_verification=True,
        )
        return _checked(reader.read_row_group(block, columns, use_threads=False), shard, block)


class Arrow(_Columnar):
    """Arrow's file format, and its stream format, which Hugging Face writes.

    A stream's index lists where its schema and dictionaries lie, which a batch is read after.
    """

    def scan(self, file: File, writer: IndexWriter) -> None:
        if file.read(0, len(_ARROW_MAGIC)) != _ARROW_MAGIC:
            return self._scan_stream(file, writer)
        reader = _open_file(file)
        writer.summary["columns"] = reader.schema.names
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number)
            writer.add_to_checksum(batch.serialize())
            writer.add_block(batch.num_rows)
        return None

    def _scan_stream(self, file: File, writer: IndexWriter) -> None:
        stream = file.open(1 << 20)
        header = b""
        header_spans = []
        start = 0
        try:
            for message in pa.ipc.MessageReader.open_stream(stream):
                data = message.serialize().to_pybytes()
                writer.add_to_checksum(data)
                if message.type == "record batch":
                    writer.add_block(_read_stream(header + data).num_rows, start, stream.tell())
                else:
                    header += data
                    header_spans.append((start, stream.tell()))
                    writer.summary["columns"] = _open_stream(header).schema.names
                start = stream.tell()
        finally:
            writer.attach(json.dumps(header_spans).encode())

    def read_block(self, shard: Shard, block: int, columns: Columns) -> pa.Table:
        _, start, stop = shard.contents.blocks[block].tolist()
        if stop:
            spans = [span for span in json.loads(shard.contents.attachment(0)) if span[0] < start]
            table = _read_stream(b"".join(shard.file.read(*s) for s in (*spans, (start, stop))))
        else:
            table = pa.Table.from_batches([_open_file(shard.file).get_batch(block)])
        table = table.select(columns or table.column_names)
        table.validate(full=True)  # Nothing else checks the offsets in an uncompressed batch.
        return _checked(table, shard, block)


def is_list(kind: pa.DataType) -> bool:
    """Returns whether an Arrow type is any kind of list."""
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def as_array(column: pa.ChunkedArray) -> pa.Array:
    """Returns a column as one array, with no copy if it has one chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _open_file(file: File) -> Any:
    return pa.ipc.open_file(file.open(), options=pa.ipc.IpcReadOptions(use_threads=False))


def _open_stream(data: bytes) -> Any:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False))


def _read_stream(data: bytes) -> pa.Table:
    return _open_stream(data).read_all()


def _checked(table: pa.Table, shard: Shard, block: int) -> pa.Table:
    if table.num_rows != (expected := shard.contents.blocks[block, 0]):
        raise ValueError(f"its block has {table.num_rows:,} rows, and should have {expected:,}")
    return table


def _getter(column: pa.ChunkedArray) -> Callable[[int], Any]:
    """Returns a function that gives what `column[row].as_py()` does, sooner for numbers."""
    if column.num_chunks != 1:
        return lambda row: column[row].as_py()
    array = column.chunk(0)
    is_ragged = pa.types.is_list(array.type) or pa.types.is_large_list(array.type)
    values = array.values if is_ragged else array
    is_number = pa.types.is_integer(values.type) or values.type in (pa.float32(), pa.float64())
    if is_number and not array.null_count:
        with contextlib.suppress(pa.ArrowInvalid):  # A list has a null in it.
            numbers = values.to_numpy()
            if not is_ragged:
                return numbers.item  # type: ignore[no-any-return]
            offsets = array.offsets.to_numpy()
            return lambda row: numbers[offsets[row] : offsets[row + 1]].tolist()
    return lambda row: array[row].as_py()
