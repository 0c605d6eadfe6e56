"""A checksum of which samples a dataset's `Subset`s choose, to tell one split from another."""

import zlib
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from stoker.saving import members
from stoker.saving.wrappers import WRAPPERS, parts_of


def selection_checksum(dataset: Any) -> int:
    """Of the indices of every `Subset` and the sizes of every `ConcatDataset`, also in wrappers.

    It is 0 for a dataset that has neither.
    """
    running = 0
    seen = {id(dataset)}
    datasets = [dataset]
    for each in datasets:  # It grows.
        if isinstance(each, Subset):
            running = _with_numbers(running, each.indices)
        elif isinstance(each, ConcatDataset):
            running = _with_numbers(running, each.cumulative_sizes)
        if isinstance(each, WRAPPERS):
            inner = list(parts_of(each))
        else:
            inner = [
                held for _, held in members.attributes(each) if issubclass(type(held), Dataset)
            ]
        datasets += [part for part in inner if id(part) not in seen]
        seen.update(map(id, inner))
    return running


def _with_numbers(running: int, numbers: Any) -> int:
    if type(numbers) is range and len(numbers) > 1 << 24:
        return zlib.crc32(repr(numbers).encode(), running)
    try:
        return zlib.crc32(np.ascontiguousarray(numbers, "<i8").data, running)
    except (TypeError, ValueError, OverflowError):  # Keys, or indices on a device.
        keys = [key for key in numbers if type(key) is str] if type(numbers) is list else []
        return zlib.crc32(ascii(keys).encode(), running)
