"""pandas: rows by position or label, their columns, and their values."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.planning.programs.conversions import astype
from stoker.planning.programs.indexing import is_fixed, parts_of, positions
from stoker.planning.programs.values import ATOMS, Arrays, Local, Objects, Varying, refusal
from stoker.planning.refusals import NoPlan, within

# The Arrow array that `_names` read last, and what it held.
_last_names: tuple[object, tuple[Any, ...]] = None, ()


@dataclass(slots=True, eq=False)
class Indexer(Varying):
    """`table.iloc` or `table.loc`."""

    table: Any
    by_label: bool


class Taken:
    """The samples' rows of a DataFrame."""

    def __init__(self, frame: Any, places: NDArray[Any], columns: Any = None) -> None:
        """If `columns` are given by position, the rows have only those."""
        self.frame = frame
        self.places = places
        #: In the dtype common to a row, which is a row's Series'; None if that is `object`.
        self.numbers: NDArray[Any] | None = None
        # pandas' own `take` and `to_numpy` would be three quarters of a batch's cost.
        blocks = frame._mgr.blocks
        if columns is not None:
            blocks = [blocks[n] for n in set(frame._mgr.blknos[columns].tolist())]
        dtypes = {block.dtype for block in blocks}
        if all(isinstance(dtype, np.dtype) and dtype.kind in "if" for dtype in dtypes):
            self.numbers = np.empty((len(places), frame.shape[1]), np.result_type(*dtypes))
            for block in blocks:
                self.numbers[:, block.mgr_locs.indexer] = _rows_of(block.values, places)
        elif len(dtypes) < 2 or not all(map(_is_usual, dtypes)):
            raise NoPlan("the dtype of its rows is not compiled")
        else:
            within(places, len(frame))  # A row that is out of range fails even if it is unused.

    def column(self, column: int) -> Varying:
        if self.numbers is None:
            return _scalars(self.frame.iloc[:, column], self.places)
        return Arrays(self.numbers[:, column])


def _rows_of(block: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
    """A block has a row for each column. `take` would first copy one that is not contiguous."""
    return block.take(places, 1).T if block.flags.carray else block.T[places]


@dataclass(slots=True, eq=False)
class Rows(Varying):
    """A Series for each sample: some columns of its row."""

    taken: Taken
    columns: NDArray[np.int64]
    #: The names of those columns.
    names: tuple[Any, ...]


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def handles(value: Any) -> bool:
    return type(value) in (Indexer, Rows) or is_table(value)


def attribute(count: int, value: Any, name: str) -> Any:
    if name in ("iloc", "loc") and type(value) is not Indexer:
        return Indexer(value, by_label=name == "loc")
    if type(value) is Rows:
        if name == "values":
            return _values(value)
        if not hasattr(sys.modules["pandas"].Series, name) and not name.startswith("_"):
            return subscript(count, value, name)
    elif name == "values" and is_table(value) and type(value.values) is np.ndarray:
        return value.values
    raise NoPlan(f".{name} is not compiled for pandas")


def to_numpy(count: int, value: Any, dtype: Any = None) -> Arrays:
    if type(value) is not Rows:
        raise refusal(value)
    return _values(value) if dtype is None else astype(count, _values(value), dtype)


def drop(count: int, value: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Returns the samples' rows, or a whole frame, without some named columns."""
    named = dict(zip(["labels"], arguments, strict=bool(arguments)), **keywords)
    if type(value) is Rows and named.keys() == {"labels"}:
        dropped = _columns(value.names, named["labels"], True)
        kept = np.delete(np.arange(len(value.names)), dropped)
        return Rows(value.taken, value.columns[kept], tuple(value.names[n] for n in kept))
    if type(named.get("axis")) is int and named.pop("axis") == 1 and named.keys() == {"labels"}:
        named = {"columns": named["labels"]}
    if not is_table(value) or value.ndim != 2 or named.keys() != {"columns"}:
        raise NoPlan("it is compiled for the named columns of a row or a frame")
    dropped = _columns(_names(value), named["columns"], True)
    return value.drop(columns=value.columns[np.atleast_1d(dropped)])


def subscript(count: int, value: Any, key: Any) -> Any:
    table, by_label = (value.table, value.by_label) if type(value) is Indexer else (value, True)
    if type(table) is Rows:
        chosen = _columns(table.names, key, by_label, bare=type(value) is Rows)
        if chosen.ndim:
            return Rows(table.taken, table.columns[chosen], tuple(table.names[n] for n in chosen))
        return table.taken.column(int(table.columns[chosen]))
    if table.ndim == 1:
        if type(value) is not Indexer and table.index.dtype.kind != "i":
            raise NoPlan("a Series is indexed by other labels than integers")
        return _scalars(table, _places(table, key, by_label))
    if type(value) is not Indexer:
        return table.iloc[:, int(_columns(_names(table), key, True, bare=True))]
    row, *rest = parts_of(key)
    places = _places(table, row, by_label)
    names = _names(table)
    if not rest:
        return Rows(Taken(table, places), np.arange(len(names)), names)
    (columns,) = rest
    if not (chosen := _columns(names, columns, by_label)).ndim:
        return _scalars(table.iloc[:, int(chosen)], places)
    names = tuple(names[n] for n in chosen)
    picks_first = _picks_columns_first(by_label, type(columns) is slice)
    return Rows(Taken(table, places, chosen if picks_first else None), chosen, names)


def _names(frame: Any) -> tuple[Any, ...]:
    """The names of a frame's columns. Reading them from Arrow is a tenth of a batch's cost."""
    global _last_names
    strings = getattr(frame.columns.array, "_pa_array", None)  # Arrow's arrays never change.
    known, names = _last_names
    if strings is None or strings is not known:
        names = tuple(frame.columns.tolist())
        _last_names = strings, names
    return names


@functools.cache
def _picks_columns_first(by_label: bool, is_slice: bool) -> bool:
    """Whether `table.iloc[row, columns]` ignores the other columns' dtypes. Releases differ."""
    table = sys.modules["pandas"].DataFrame({"a": [1], "b": [2], "c": [0.5]})
    row = table.loc[0, ["a", "b"]] if by_label else table.iloc[0, slice(2) if is_slice else [0, 1]]
    return bool(row.dtype.kind == "i")


def _places(table: Any, key: Any, by_label: bool) -> NDArray[Any]:
    if not by_label:
        return positions(key)
    if table.index.dtype != np.int64 or not table.index.is_unique:
        raise NoPlan("its labels are not unique integers")
    places: NDArray[Any] = table.index.get_indexer(positions(key))
    if places.min() < 0:
        raise NoPlan("a label is missing")
    return places


def _columns(
    names: tuple[Any, ...], key: Any, by_label: bool, *, bare: bool = False
) -> NDArray[np.int64]:
    """Positions in `names`: with no dimension for one column."""
    key = key.members if type(key) is Local else key
    keys = key if type(key) is list else [key]
    if type(key) is slice and is_fixed(key) and (bare or not by_label) and (key.step or 1) > 0:
        return np.arange(len(names))[key]
    if not keys or set(map(type, keys)) != {str if by_label else int}:
        raise NoPlan("its columns are not fixed names or positions")
    if not by_label:
        return np.asarray(np.arange(len(names))[key])
    if len(set(names)) < len(names) or set(map(type, names)) != {str}:
        raise NoPlan("its columns' names are not unique strings")
    return np.array([names.index(k) for k in key] if type(key) is list else names.index(key))


def _is_usual(dtype: Any) -> bool:
    return str(dtype) in ("object", "str") or (isinstance(dtype, np.dtype) and dtype.kind in "bif")


def _values(rows: Rows) -> Arrays:
    if (numbers := rows.taken.numbers) is None:
        raise NoPlan("its rows are not all numbers")
    is_whole_row = rows.columns.tolist() == list(range(numbers.shape[1]))
    return Arrays(numbers if is_whole_row else numbers.take(rows.columns, 1))


def _scalars(series: Any, places: NDArray[Any]) -> Varying:
    if not _is_usual(series.dtype):
        raise NoPlan(f"a column of {series.dtype} is not compiled")
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        return Arrays(series.to_numpy()[places])
    # `take` would first join the pieces of a column that Arrow holds.
    items = list(map(series.array.__getitem__, places.tolist()))
    if not (ATOMS | {list}).issuperset(map(type, items)):
        raise NoPlan("a column holds objects")
    return Objects(items)
