"""Copying a large sample into its batch as soon as it is made, while it is still in the cache.

Its memory is then free for the next sample, so a batch crosses the memory bus once instead of
three times. torch copies only when the last sample is made, and a dataset may change a sample
until then, as one that refills a buffer does. So a leaf is moved early only if nothing else can
reach it, and what takes its place is an equal row, which collation treats like any other sample.
"""

import sys
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker._types import Sample, UserObject
from stoker.fetching.collation import customised_type
from stoker.fetching.stacking import TORCH_DTYPES, has_short_runs, has_stackable_rows, is_plain
from stoker.transport.pool import Pool

_MIN_LEAF_BYTES = 64 << 10
# A smaller batch stays in the cache anyway.
_MIN_BATCH_BYTES = 2 << 20


class Column:
    """One leaf of a batch, filled a row at a time."""

    def __init__(self, first: UserObject, size: int, pool: Pool) -> None:
        self._form = type(first), first.dtype, first.shape
        is_tensor = type(first) is torch.Tensor
        dtype = first.dtype if is_tensor else TORCH_DTYPES[first.dtype]
        self.batch = pool.tensor((size, *first.shape), dtype)
        self._slots: Any = self.batch if is_tensor else self.batch.numpy()
        self.rows = list(self.batch.unbind() if is_tensor else self._slots)

    def adopt(self, holder: UserObject, key: Hashable, position: int) -> None:
        """Moves `holder[key]` to its row, if it fits and nothing else refers to it."""
        if not (_is_ours(holder, key) and _is_movable(leaf := holder[key])):
            return
        if (type(leaf), leaf.dtype, leaf.shape) == self._form:
            row = self.rows[position]
            holder[key] = row
            if leaf.ndim == 2:
                # torch has a slow kernel for a transposed matrix, which `torch.stack` never uses.
                self._slots[position : position + 1] = leaf[None]
            else:
                row[...] = leaf


class EagerStacker:
    """Moves the large leaves of one batch's samples into `columns`, as the samples are made."""

    def __init__(self, size: int, pool: Pool) -> None:
        self._size = size
        self._pool = pool
        self._kind: type = type(None)
        self._keys: list[Hashable] = []
        self.columns: dict[Hashable, Column] = {}

    def take(self, samples: list[Sample]) -> bool:
        """Moves the latest sample's leaves, and returns whether to be called for the next one."""
        position = len(samples) - 1
        if position == 0:
            self._kind = type(samples[0])
            self._keys = _large_leaves(samples[0], self._size)
            kinds: set[type] = {self._kind, torch.Tensor, np.ndarray}
            if not self._keys or _torch.function_modes() or customised_type(kinds):
                return False
        if type(samples[position]) is not self._kind or not _is_ours(samples, position):
            return bool(self.columns)
        if self._kind is tuple:  # Its leaves are held by a list in its place.
            samples[position] = list(samples[position])
            self._move_members(samples[position], position)
            samples[position] = tuple(samples[position])
        elif self._kind in (list, dict):
            self._move_members(samples[position], position)
        else:
            self._move(samples, position, None, position)
        return bool(self.columns)

    def _move_members(self, holder: UserObject, position: int) -> None:
        for key in self._keys:
            if key in (holder if self._kind is dict else range(len(holder))):
                self._move(holder, key, key, position)

    def _move(self, holder: UserObject, key: Hashable, name: Hashable, position: int) -> None:
        if position == 0 and _is_ours(holder, key) and _is_movable(holder[key]):
            self.columns[name] = Column(holder[key], self._size, self._pool)
        if name in self.columns:
            self.columns[name].adopt(holder, key, position)


def _large_leaves(sample: Sample, batch_size: int) -> list[Hashable]:
    kind = type(sample)
    members: Iterable[tuple[Any, Any]] = ((None, sample),)
    if kind in (tuple, list, dict):
        members = sample.items() if kind is dict else enumerate(sample)
    least = max(_MIN_LEAF_BYTES, _MIN_BATCH_BYTES // batch_size)
    return [
        key
        for key, leaf in members
        if (type(leaf) is np.ndarray or is_plain(leaf)) and leaf.nbytes >= least
    ]


def _is_movable(leaf: UserObject) -> bool:
    """Returns whether `leaf` alone has its memory, and a contiguous copy would collate alike."""
    if type(leaf) is np.ndarray:
        is_stackable = leaf.flags.owndata and has_stackable_rows(leaf, leaf.strides)
        return is_stackable and not has_short_runs(leaf)
    return is_plain(leaf) and (leaf.ndim < 4 or leaf.is_contiguous()) and _torch.owns_memory(leaf)


def _references(holder: UserObject, key: Hashable) -> int:
    return sys.getrefcount(holder[key]) + weakref.getweakrefcount(holder[key])


# Measured, because the count that a lone object shows depends on the version of Python.
_ALONE = _references([object()], 0)


def _is_ours(holder: UserObject, key: Hashable) -> bool:
    return _references(holder, key) == _ALONE
