"""Reading a batch's rows of a `datasets.Dataset` from its Arrow buffers, a column at a time."""

import functools
import sys
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from stoker.planning.programs import samples, sequences
from stoker.planning.programs.conversions import to_torch
from stoker.planning.programs.values import Arrays, Lengths, Local, Objects, Ragged, Tensors
from stoker.planning.refusals import NoPlan
from stoker.planning.text import libraries

_KINDS: dict[str | None, type] = {None: list, "torch": torch.Tensor, "numpy": np.ndarray}
_METHODS = ("__getitem__", "__getitems__", "_getitem")
_FORMATTER_METHODS = (
    *("format_row", "format_batch", "recursive_tensorize", "_recursive_tensorize"),
    *("_tensorize", "_consolidate"),
)
_MODULES = (
    *("datasets.arrow_dataset", "datasets.features.features", "datasets.formatting"),
    *(f"datasets.formatting.{name}" for name in ("formatting", "torch_formatter", "np_formatter")),
)
# The views of a chunk take a few hundred bytes, and a column may have millions of chunks.
_MAX_VIEWS = 1 << 14

#: The reader of each live table, by the table's id.
_readers: "dict[int, _Table]" = {}


def rows(dataset: Any, places: Lengths, *, together: bool) -> Local:
    """Returns each `dataset[place]`, or if they are read `together` what `__getitems__` gives."""
    name = dataset._format_type
    if name not in _KINDS or dataset._format_kwargs:
        raise NoPlan("its format or transform is not compiled")
    if replaced := vars(dataset).keys() & _METHODS:
        raise NoPlan(f"Dataset.{replaced.pop()} has been replaced")
    formatter = sys.modules["datasets.formatting"]._FORMAT_TYPES[name]
    kind: Any = type(dataset)
    libraries.check_code(_bypassed(kind, formatter), _MODULES)
    table = _reader(dataset._data)
    key = name, together, dataset._format_columns is None, dataset._output_all_columns
    made = _read(dataset, table, places, together)
    if key not in table.verdicts:
        few = places[:3]
        indices = few.tolist()
        own = dataset.__getitems__(indices) if together else [dataset[i] for i in indices]
        ours = samples.copies(_read(dataset, table, few, together), len(few))
        table.verdicts[key] = libraries.agrees("datasets.Dataset", ours, own)
    if not table.verdicts[key]:
        raise NoPlan("the installed datasets.Dataset gives other values than Stoker's version")
    return made


def _read(dataset: Any, table: "_Table", places: Lengths, together: bool) -> Local:
    if dataset._indices is not None:
        mapping = _reader(dataset._indices)
        places = mapping.columns[0].scalars(mapping.locate(places)).astype(np.int64)
    chosen = dataset._format_columns
    kind = _KINDS[dataset._format_type]
    wanted = [(c, kind) for c in table.columns if chosen is None or c.name in chosen]
    if not wanted:
        raise NoPlan("its format has no columns")
    if chosen is not None and dataset._output_all_columns:
        wanted += [(c, list) for c in table.columns if c.name not in chosen]
    is_decoded = dataset._info.features._column_requires_decoding
    if decoded := [column.name for column, _ in wanted if is_decoded[column.name]]:
        raise NoPlan(f"its column {decoded[0]!r} is decoded for each sample")
    where = table.locate(places)
    return Local({column.name: column.read(where, kind, together) for column, kind in wanted})


@functools.cache
def _bypassed(dataset_class: type, formatter: type) -> tuple[Any, ...]:
    module = sys.modules[dataset_class.__module__]
    return (
        *((dataset_class, name) for name in _METHODS),
        *((module, name) for name in ("query_table", "format_table", "get_formatter")),
        *((formatter, name) for name in ("__call__", *_FORMATTER_METHODS)),
        *((module.Features, name) for name in ("decode_batch", "decode_example")),
    )


def _reader(table: Any) -> "_Table":
    if id(table) not in _readers:
        _readers[id(table)] = _Table(table)
        weakref.finalize(table, _readers.pop, id(table), None)
    return _readers[id(table)]


#: Each sample's chunk, and its row there.
_Places = list[tuple[int, int]]


class _Table:
    """The columns of one of datasets' tables, which never change."""

    def __init__(self, table: Any) -> None:
        self._offsets: Lengths = table._offsets
        self.columns = [_Column(table._batches, n, field) for n, field in enumerate(table.schema)]
        #: For each format that has been compared with the library's, whether it was the same.
        self.verdicts: dict[Hashable, bool] = {}

    def locate(self, places: Lengths) -> _Places:
        if places.min() < 0 or places.max() >= self._offsets[-1]:
            raise NoPlan("an index is negative, or out of range")
        chunks = self._offsets.searchsorted(places, "right") - 1
        return list(zip(chunks.tolist(), (places - self._offsets[chunks]).tolist(), strict=True))


class _Column(dict[int, Any]):
    """One column. As a dict, it has NumPy's views of each chunk that has been read."""

    def __init__(self, chunks: list[Any], number: int, field: Any) -> None:
        self._chunks = chunks
        self._number = number
        self._type = field.type
        self.name: str = field.name
        lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
        self._is_list = type(field.type) in lists
        item = field.type.value_type if self._is_list else field.type
        is_whole = pa.types.is_integer(item) or pa.types.is_boolean(item)
        self._has_numbers = is_whole or item in (pa.float32(), pa.float64())
        self._is_text = field.type in (pa.string(), pa.large_string())
        self._is_unsigned = item == pa.uint64()

    def __missing__(self, chunk: int) -> Any:
        array = self._chunks[chunk].column(self._number)
        views: Any = array
        if self._has_numbers:
            values = array.values if self._is_list else array
            if array.null_count or values.null_count:
                raise NoPlan(f"its column {self.name!r} has nulls")
            views = values.to_numpy(zero_copy_only=False)
            if type(self._type) is pa.FixedSizeListType:
                size = self._type.list_size
                views = range(array.offset * size, len(values) + 1, size), views
            elif self._is_list:
                views = memoryview(array.offsets.to_numpy()), views  # Its items are Python's ints.
        if len(self) >= _MAX_VIEWS:
            self.clear()
        self[chunk] = views
        return views

    def scalars(self, where: _Places) -> NDArray[Any]:
        return np.array([self[chunk][row] for chunk, row in where])

    def read(self, where: _Places, kind: type, together: bool) -> Any:
        """Returns the samples' values in the format whose sequences are of this `kind`."""
        if not self._has_numbers:
            return Objects(self._objects(where, kind))
        if self._is_unsigned or (self._is_list and pa.types.is_boolean(self._type.value_type)):
            # Arrow packs bools into bits, so a view of a chunk would be a copy of it.
            raise NoPlan(f"its column {self.name!r} of {self._type} is not compiled")
        if self._is_list:
            parts = []
            for chunk, row in where:
                offsets, values = self[chunk]
                parts.append(values[offsets[row] : offsets[row + 1]])
            lengths = np.fromiter(map(len, parts), np.int64, len(parts))
            whole = Ragged(np.concatenate(parts), lengths, kind)
            return (
                sequences.as_lists(whole)
                if kind is list
                else Ragged(_cast(whole.flat), lengths, kind)
            )
        numbers = self.scalars(where)
        if kind is list:
            return Objects(numbers.tolist())
        if kind is torch.Tensor:
            return Tensors(to_torch(_cast(numbers)))
        if not together:  # Releases differ in what they give for one row.
            raise NoPlan(f"its column {self.name!r} is compiled for other formats than NumPy's")
        return Arrays(_cast(numbers))

    def _objects(self, where: _Places, kind: type) -> list[Any]:
        if _has_extension(self._type) or not (
            kind is list or (self._is_text and kind is torch.Tensor)
        ):
            raise NoPlan(f"its column {self.name!r} of {self._type} is not compiled in this format")
        if self._type.num_fields:  # One call converts nested values sooner.
            parts = [self[chunk].slice(row, 1) for chunk, row in where]
            return list(pa.concat_arrays(parts).to_pylist())
        items = [self[chunk][row].as_py() for chunk, row in where]
        # They would pass through an array of NumPy's strings, which drops these.
        if kind is not list and any(item is None or item.endswith("\0") for item in items):
            raise NoPlan(f"its column {self.name!r} has nulls")
        return items


@functools.lru_cache(maxsize=256)
def _has_extension(kind: Any) -> bool:
    inner = (kind.field(n).type for n in range(kind.num_fields))
    return isinstance(kind, pa.BaseExtensionType) or any(map(_has_extension, inner))


def _cast(numbers: NDArray[Any]) -> NDArray[Any]:
    """Returns numbers in the dtype that the formats for torch and NumPy give them."""
    dtype = {"i": np.int64, "u": np.int64, "f": np.float32, "b": np.bool_}[numbers.dtype.kind]
    with np.errstate(over="raise", under="ignore"):
        return numbers.astype(dtype, copy=False)
