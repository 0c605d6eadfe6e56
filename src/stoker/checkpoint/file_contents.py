"""Describing the files that a dataset reads, so that a state can tell whether they have changed."""

from stoker._types import UserDataset
from stoker.objects.selection import datasets_within
from stoker.sampling.blocks import BlockDataset


def describe_files(dataset: UserDataset) -> str | None:
    """Returns the counts and checksums of the files, also inside wrappers, or None without any."""
    if not BlockDataset._is_used:
        return None
    found = [each._contents for each in datasets_within(dataset) if isinstance(each, BlockDataset)]
    return "; ".join(filter(None, found)) or None
