"""Cheap checksums of samples and batches, to tell whether two streams give the same data."""

import ctypes
import itertools
import zlib
from collections import UserDict

import numpy as np
import torch

from stoker._types import Batch, Sample, UserObject
from stoker.fetching.stacking import is_plain
from stoker.objects.members import attributes

#: A checksum of each leaf, or None for one of an unknown type.
Leaves = list[int | None]
#: The leaves of each of a stream's first samples.
Digest = list[Leaves]

SAMPLES = 16
_MAX_MEMBERS = 16
_MAX_DEPTH = 6
# How many of a leaf's numbers are read: for a few samples, and for every batch.
_MAX_OF_A_SAMPLE = 1 << 16
_MAX_OF_A_BATCH = 256


def of_sample(sample: Sample) -> Leaves:
    """Returns the checksums of a sample's leaves."""
    return _leaves(sample, _MAX_OF_A_SAMPLE, _MAX_DEPTH, [])


def of_batch(batch: Batch) -> Leaves:
    """Returns the checksums of a batch's leaves, from a few of each one's numbers."""
    return _leaves(batch, _MAX_OF_A_BATCH, _MAX_DEPTH, [])


def extended(running: list[int], leaves: Leaves) -> list[int]:
    """Returns each leaf's running checksum, with one more batch added."""
    pairs = itertools.zip_longest(running, leaves)
    return [((before or 0) * 1_000_003 + (leaf or 0)) & 0xFFFFFFFF for before, leaf in pairs]


def are_repeats(one: Digest, other: Digest, *, may_be_split: bool) -> bool:
    """Returns whether two workers' streams began with the same samples.

    `may_be_split` says that a stream has asked which worker it is in, so that more evidence is
    needed.
    """
    if not one or list(map(len, one)) != list(map(len, other)):
        return False
    pairs = zip(zip(*one, strict=False), zip(*other, strict=False), strict=True)
    known = [(ours, theirs) for ours, theirs in pairs if None not in ours]
    variety = max((len(set(ours)) for ours, theirs in known if ours == theirs), default=0)
    if known and one == other:
        return variety > 1 or not may_be_split
    # Random augmentation changes some fields, and leaves one that tells the samples apart the same.
    return not may_be_split and variety == len(one) > 2


def _leaves(value: UserObject, limit: int, depth: int, found: Leaves) -> Leaves:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | str | bytes | int | float):
        found.append(_checksum(value, limit))
        return found
    if not isinstance(value, list | tuple):
        fields = value.data if isinstance(value, UserDict) else value
        fields = fields if isinstance(fields, dict) else dict(attributes(value))
        if not fields:
            found.append(0 if value is None else None)
        # The order of keys that came from a set differs between processes.
        value = [fields[key] for key in sorted(itertools.islice(fields, 64), key=str)]
    if depth and len(found) < _MAX_MEMBERS**2:
        for member in value[:_MAX_MEMBERS]:
            _leaves(member, limit, depth - 1, found)
    return found


def _checksum(leaf: UserObject, limit: int) -> int | None:
    if isinstance(leaf, torch.Tensor):
        return _of_tensor(leaf, limit)
    if isinstance(leaf, str | bytes):
        return zlib.crc32(ascii(leaf[: 4 * limit]).encode())
    if isinstance(leaf, int | float):
        return zlib.crc32((hex(leaf) if isinstance(leaf, int) else leaf.hex()).encode())
    if leaf.dtype.kind not in "biufcSUmM":
        return None
    return zlib.crc32(np.asarray(leaf).flat[:: leaf.size // limit + 1].tobytes())


def _of_tensor(tensor: torch.Tensor, limit: int) -> int | None:
    if not is_plain(tensor):
        return None
    if (count := tensor.numel()) > limit:
        tensor = tensor.flatten()[:: count // limit | 1]
    tensor = tensor.contiguous()
    return zlib.crc32(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
