"""Batches whose images travel as bytes, and become floats where they arrive."""

from typing import Any, NamedTuple

import numpy as np
import torch

from stoker._types import Batch
from stoker.transport.pool import Pool, bits_of


class Unconverted(NamedTuple):
    """A batch that has `pixels` in the place of its images. A table gives their very bits."""

    batch: Batch
    #: N×H×W×C bytes.
    pixels: torch.Tensor
    #: C×256 values.
    table: torch.Tensor

    def converted(self, pool: Pool) -> Batch:
        """Returns the batch with its N×C×H×W images, on the device that the pixels are on."""
        planes = self.pixels.permute(0, 3, 1, 2)
        if planes.is_cpu:
            images = pool.tensor(planes.shape, self.table.dtype)
            table = bits_of(self.table).reshape(-1, 256)
            _with_numpy(planes.numpy(), table, bits_of(images).reshape(planes.shape))
        else:
            images = _with_torch(planes, self.table)
        return replaced(self.batch, self.pixels, images)


def replaced(batch: Batch, old: object, new: object) -> Batch:
    """Returns a batch of plain lists and dicts with `new` in the place of `old`."""
    if type(batch) is dict:
        return {key: replaced(member, old, new) for key, member in batch.items()}
    if type(batch) is list:
        return [replaced(member, old, new) for member in batch]
    return new if batch is old else batch


def _with_torch(planes: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    places = planes.to(torch.int32, memory_format=torch.contiguous_format)
    starts = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=places.device)
    places += starts.view(-1, 1, 1)
    images = table.new_empty(places.shape)
    torch.index_select(table.view(-1), 0, places.view(-1), out=images.view(-1))
    return images


def _with_numpy(planes: Any, table: Any, out: Any) -> None:
    # NumPy widens the bytes first, so it is given no more at a time than the cache holds.
    step = max((1 << 16) // planes[0, 0].size, 1)
    for start in range(0, len(planes), step):
        for channel, entries in enumerate(table):
            part = slice(start, start + step), channel
            np.take(entries, planes[part], out=out[part], mode="clip")
