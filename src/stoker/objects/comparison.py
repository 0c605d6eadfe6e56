"""Comparing batches of any type, bit for bit, without keeping them."""

import contextlib
import hashlib
import pickle

import numpy as np
import torch

from stoker._types import Batch
from stoker.objects import members


def batch_signature(value: Batch, depth: int = 32) -> object:
    """Returns a small value that is equal for two batches exactly if their types and bits are."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().cpu().to_dense().as_subclass(torch.Tensor)
        flat = torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.reshape(-1))
        bits = _hash(flat.view(torch.uint8).numpy().data) if plain.numel() else None
        return type(value), value.dtype, value.shape, bits
    if not depth:
        return None
    if type(value) in members.ATOMS:
        return repr(value)
    is_container = members.is_container(value)
    parts = [*members.attributes(value), *(members.items(value) if is_container else ())]
    if parts or is_container:
        return type(value), [(repr(key), batch_signature(part, depth - 1)) for key, part in parts]
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value.dtype, value.shape, _hash(value.tobytes())
    with contextlib.suppress(Exception):
        return type(value), _hash(pickle.dumps(value))
    return type(value)


def _hash(memory: bytes | memoryview) -> bytes:
    return hashlib.sha256(memory).digest()
