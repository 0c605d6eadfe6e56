"""A checksum of which samples a dataset's `Subset`s choose, to tell one split from another."""

import types
import zlib

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from stoker._types import Indices, UserDataset
from stoker.objects import members
from stoker.objects.datasets import WRAPPERS, children

# A longer container is taken for records.
_MAX_PARTS = 32


def selection_checksum(dataset: UserDataset) -> int:
    """Returns a checksum of every `Subset`'s indices and `ConcatDataset`'s sizes in a dataset.

    It looks into the user's wrappers too, and covers the rows that a Hugging Face dataset selects.
    It is 0 if there are none of these.
    """
    running = 0
    for each in datasets_within(dataset):
        if isinstance(each, Subset):
            running = _with_numbers(running, each.indices)
        elif isinstance(each, ConcatDataset):
            running = _with_numbers(running, each.cumulative_sizes)
        elif (rows := _hugging_face_rows(each)) is not None:
            running = _with_numbers(running, rows)
    return running


def datasets_within(dataset: UserDataset) -> list[UserDataset]:
    """Returns a dataset, and those inside torch's wrappers and the user's."""
    seen = {id(dataset)}
    datasets = [dataset]
    for each in datasets:  # The loop adds to this list.
        if _is_hugging_faces(each):
            continue
        inner = list(children(each)) if isinstance(each, WRAPPERS) else _held_datasets(each)
        datasets += [part for part in inner if id(part) not in seen]
        seen.update(map(id, inner))
    return datasets


def _held_datasets(wrapper: UserDataset) -> list[UserDataset]:
    """Returns the indexable objects in a wrapper's attributes, and in its short containers."""
    held = [value for _, value in members.attributes(wrapper)]
    for container in [each for each in held if type(each) in (list, tuple, dict)]:
        if len(container) <= _MAX_PARTS:
            held += [value for _, value in members.items(container)]
    return [each for each in held if type(_getitem_of(type(each))) is types.FunctionType]


def _getitem_of(kind: type) -> object:
    return getattr(kind, "__getitem__", None)


def _is_hugging_faces(dataset: UserDataset) -> bool:
    return getattr(_getitem_of(type(dataset)), "__module__", None) == "datasets.arrow_dataset"


def _hugging_face_rows(dataset: UserDataset) -> Indices:
    """Returns the rows that a Hugging Face dataset selects, or None for any other dataset."""
    if not _is_hugging_faces(dataset):
        return None
    table = vars(dataset).get("_indices")
    return () if table is None else table.column(0).to_numpy()


def _with_numbers(running: int, numbers: Indices) -> int:
    if type(numbers) is range and len(numbers) > 1 << 24:
        return zlib.crc32(repr(numbers).encode(), running)
    try:
        return zlib.crc32(np.ascontiguousarray(numbers, "<i8").data, running)
    except (TypeError, ValueError, OverflowError):  # Keys, or indices on a device.
        keys = [key for key in numbers if type(key) is str] if type(numbers) is list else []
        return zlib.crc32(ascii(keys).encode(), running)
