"""Collation: torch's walk over the containers and torch's table of types, with faster leaves."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker import _torch
from stoker._types import Batch, Sample
from stoker.diagnostics.explanation import Step
from stoker.fetching.stacking import Stacker, Table
from stoker.transport.pool import Pool

#: A `collate_fn`. It is given a list of samples, or with `batch_size=None` one sample.
Collate = Callable[[Any], Batch]

_NUMPY_SCALARS = (np.bool_, np.number, np.object_)
_TORCH_ENTRIES: Table = {
    torch.Tensor: _torch.collate_tensors,
    np.ndarray: _torch.collate_arrays,
    _NUMPY_SCALARS: _torch.collate_numpy_scalars,
    float: _torch.collate_floats,
    int: _torch.collate_ints,
    str: _torch.collate_strings,
    bytes: _torch.collate_strings,
}


class Collator:
    """A `default_collate` that writes large tensors into `pool`."""

    def __init__(self, pool: Pool | None, *, as_worker: bool = False) -> None:
        self.stacker = Stacker(pool, as_worker=as_worker)
        #: The entries of torch's table, a copy with the stacker's functions, and whether it has
        #: only torch's types.
        self._tables: tuple[list[Any], Table, bool] = ([], {}, False)

    def __call__(self, batch: Sequence[Sample]) -> Batch:
        entries, table, is_usual = self._tables
        # Users may edit torch's table at any time, and its order matters.
        if entries != (current := list(_torch.collate_fn_map.items())):
            table = self._table_for(current)
            is_usual = table.keys() == _TORCH_ENTRIES.keys()
            self._tables = current, table, is_usual
        return _collate(batch, table) if is_usual else _torch.collate(batch, collate_fn_map=table)

    def _table_for(self, entries: list[Any]) -> Table:
        table = dict(entries)
        replacements = self.stacker.replacements
        for kind, original in _TORCH_ENTRIES.items():
            if original in replacements and (table.get(kind) is original or _is_unchanged(kind)):
                table[kind] = replacements[original]
        return table


def _collate(batch: Sequence[Sample], table: Table) -> Batch:
    """Does what torch's `collate` does, but knows a plain tuple or dict without its many checks."""
    kind = type(batch[0])
    if kind in table:
        return table[kind](batch, collate_fn_map=table)
    if (kind is tuple or kind is dict) and len(set(map(type, batch))) == 1:
        if kind is dict:
            return {key: _collate([each[key] for each in batch], table) for key in batch[0]}
        if len(set(map(len, batch))) == 1:
            return [_collate(column, table) for column in zip(*batch, strict=False)]
    return _torch.collate(batch, collate_fn_map=table)


_unpooled = Collator(None)


def default_collate(batch: Sequence[Sample]) -> Batch:
    """Turns a list of samples into a batch, as `torch.utils.data.default_collate` does.

    Tensors, NumPy arrays and numbers are stacked along a new first dimension. Strings are left in a
    list. Dicts, tuples and lists are collated member by member. Entries added to torch's
    `default_collate_fn_map` are honoured.

    Args:
        batch: The samples, which must all have the same structure and shapes.

    Returns:
        One sample's structure, with a stacked tensor in the place of each leaf.

    Raises:
        RuntimeError: If the samples differ in shape or length. `PadCollate` pads such samples.
        TypeError: If a sample holds a type that cannot be collated.

    Example:
        >>> default_collate([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}])
        {'x': tensor([1, 2]), 'name': ['a', 'b']}
    """
    return _unpooled(batch)


def default_convert(data: Sample) -> Batch:
    """Turns the NumPy arrays in one sample into tensors, as torch's function of this name does.

    It is the `collate_fn` of a loader with `batch_size=None`.

    Args:
        data: A sample. Dicts, tuples and lists are converted member by member.

    Returns:
        The sample's structure, with tensors in the place of arrays.

    Example:
        >>> default_convert({"x": np.array([1.0, 2.0]), "name": "a"})
        {'x': tensor([1., 2.], dtype=torch.float64), 'name': 'a'}
    """
    return torch.utils.data.default_convert(data)


def is_default(collate_fn: Collate) -> bool:
    """Returns whether this is Stoker's or torch's own `default_collate`, and not a patched one."""
    if collate_fn is default_collate:
        return True
    return type(collate_fn) is types.FunctionType and (
        collate_fn.__globals__ is _torch.collate.__globals__
        and collate_fn.__code__.co_name == "default_collate"
    )


def describe(collate_fn: Collate) -> Step:
    """Returns the line of `explain()` for collation that no plan has compiled."""
    if is_default(collate_fn):
        return Step("collate", "into pooled memory")
    return Step(getattr(collate_fn, "__name__", type(collate_fn).__name__), "as written")


def draws_nothing(collate: Collate) -> bool:
    """Returns whether a bound function is known to run none of the user's code."""
    is_ours = type(collate) is Collator or collate in (data.default_convert, default_convert)
    return is_ours and not has_additions()


def bind(collate_fn: Collate, pool: Pool, *, as_worker: bool = False) -> Collate:
    """Returns a `Collator` over `pool` for the default `collate_fn`, and any other as it is."""
    return Collator(pool, as_worker=as_worker) if is_default(collate_fn) else collate_fn


def redirect_torch_collation(pool: Pool) -> None:
    """Makes torch's own `default_collate` use a worker's pool, for a `collate_fn` that calls it."""
    replacements = Stacker(pool).replacements
    for kind in (torch.Tensor, np.ndarray):
        if _torch.collate_fn_map.get(kind) is _TORCH_ENTRIES[kind]:
            _torch.collate_fn_map[kind] = replacements[_TORCH_ENTRIES[kind]]


def customised_type(kinds: set[type]) -> type | None:
    """Returns one of `kinds` whose collation the user may have changed in torch's table."""
    for key in _torch.collate_fn_map.keys() | _TORCH_ENTRIES.keys():
        if not _is_unchanged(key):
            for kind in kinds:
                if issubclass(kind, key):
                    return kind
    return None


def has_additions() -> bool:
    """Returns whether torch's table holds any function of the user's."""
    return any(not _is_unchanged(key) for key in _torch.collate_fn_map)


def _is_unchanged(key: Any) -> bool:
    """Returns whether torch's table has its own entry for `key`, or our stand-in for that."""
    entry = _torch.collate_fn_map.get(key)
    return entry is _TORCH_ENTRIES.get(key) or type(getattr(entry, "__self__", None)) is Stacker
