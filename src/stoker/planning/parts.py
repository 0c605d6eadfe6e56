"""Declining a `ConcatDataset` whose parts would take too long to plan."""

from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

# Every part is planned again for each epoch, before its first batch.
_MAX_PARTS = 1024
# Beyond a few parts, each has to have enough samples to repay that.
_FEW_PARTS = 64
_MIN_SAMPLES_A_PART = 256
# A plan saves far more on an image file: this many of the smallest repay it.
_MIN_FILES_A_PART = 8


def too_many_parts(dataset: Any) -> str | None:
    """Returns the reason, if `dataset` has too many parts. It visits no more than the limit."""
    parts = 0
    samples = 0
    least = _MIN_FILES_A_PART
    waiting = [dataset]
    while waiting:
        dataset = waiting.pop()
        if type(dataset) is Subset:
            waiting.append(dataset.dataset)
        elif type(dataset) is StackDataset and type(members := dataset.datasets) in (tuple, dict):
            waiting += members.values() if isinstance(members, dict) else members
        elif type(dataset) is ConcatDataset and type(dataset.datasets) is list:
            parts += len(dataset.datasets)
            if parts > _MAX_PARTS:
                return (
                    f"ConcatDataset has over {_MAX_PARTS:,} parts, "
                    "and planning each would delay every epoch"
                )
            samples = max([samples, *dataset.cumulative_sizes[-1:]])
            waiting += dataset.datasets
        elif type(dataset).__module__ != "torchvision.datasets.folder":
            least = _MIN_SAMPLES_A_PART
    if parts > _FEW_PARTS and samples < parts * least:
        return f"ConcatDataset's {parts:,} parts are too small to repay planning each"
    return None
