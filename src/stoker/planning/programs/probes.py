"""Reading and comparing the few batches that a plan is tried on."""

from typing import Any

import torch

from stoker.objects.comparison import batch_signature
from stoker.planning.programs import extensions


def own_samples(dataset: Any, indices: list[int]) -> Any:
    """Returns the samples as torch's fetcher reads them."""
    if hasattr(dataset, "__getitems__"):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def tensor_bytes(batch: Any) -> int:
    """Returns the size of the tensors in a collated batch."""
    if isinstance(batch, dict | list):
        return sum(map(tensor_bytes, batch.values() if isinstance(batch, dict) else batch))
    return batch.nbytes if isinstance(batch, torch.Tensor) else 0


def are_same(planned: Any, own: Any) -> bool:
    """Returns whether two batches have the same types and bits."""
    return batch_signature(_comparable(planned)) == batch_signature(_comparable(own))


def _comparable(batch: Any) -> Any:
    """Leaves out a `BatchEncoding`'s `encodings`. Those of pairs never pickle reliably alike."""
    if (items := extensions.as_dict(batch)) is not None:
        return type(batch).__name__, items
    if type(batch) is dict:
        return {key: _comparable(value) for key, value in batch.items()}
    return type(batch)(map(_comparable, batch)) if type(batch) in (list, tuple) else batch
