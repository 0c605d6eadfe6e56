"""Telling whether two workers' streams give the same samples, from the first few of each."""

import dataclasses
import itertools
import zlib
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker.fetching.stacking import is_plain
from stoker.saving.members import attributes

#: For each sample, a checksum of each leaf, or None for one of an unknown type.
Digest = list[list[int | None]]

SAMPLES = 16
_MOST_MEMBERS = 16
_MOST_NUMBERS = 1 << 16
_DEEPEST = 6


def of_sample(sample: Any) -> list[int | None]:
    return list(itertools.islice(_leaves(sample, _DEEPEST), _MOST_MEMBERS**2))


def are_repeats(one: Digest, other: Digest, *, may_be_split: bool) -> bool:
    """`may_be_split` says that a worker has asked which one it is."""
    if not one or list(map(len, one)) != list(map(len, other)):
        return False
    pairs = zip(zip(*one, strict=False), zip(*other, strict=False), strict=True)
    known = [(ours, theirs) for ours, theirs in pairs if None not in ours]
    variety = max((len(set(ours)) for ours, theirs in known if ours == theirs), default=0)
    if known and one == other:
        return variety > 1 or not may_be_split
    # Random augmentation changes some fields, and leaves one that tells the samples apart the same.
    return not may_be_split and variety == len(one) > 2


def _leaves(value: Any, depth: int) -> Iterator[int | None]:
    members = value
    if isinstance(value, dict | UserDict):
        members = list((value if isinstance(value, dict) else value.data).values())
    elif dataclasses.is_dataclass(value):
        members = [member for _, member in attributes(value)]
    if depth and isinstance(members, list | tuple):
        for member in members[:_MOST_MEMBERS]:
            yield from _leaves(member, depth - 1)
    else:
        yield _checksum(value)


def _checksum(leaf: Any) -> int | None:
    if is_plain(leaf):
        some = leaf.flatten()[:: leaf.numel() // _MOST_NUMBERS + 1]
        leaf = torch.empty_like(some, memory_format=torch.contiguous_format).copy_(some)
        return zlib.crc32(leaf.view(torch.uint8).numpy()) if leaf.numel() else 0
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufcSUmM":
        return zlib.crc32(np.asarray(leaf).flat[:: leaf.size // _MOST_NUMBERS + 1].tobytes())
    if isinstance(leaf, str | bytes):
        return zlib.crc32(ascii(leaf[:_MOST_NUMBERS]).encode())
    if isinstance(leaf, int | float):
        return zlib.crc32((hex(leaf) if isinstance(leaf, int) else leaf.hex()).encode())
    return 0 if leaf is None else None
