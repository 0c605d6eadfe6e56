"""Comparing batches of any type, without keeping them."""

import contextlib
import pickle
import zlib
from typing import Any

import numpy as np
import torch

from stoker.objects import members


def fingerprint(value: Any, depth: int = 32) -> Any:
    """Equal for batches that are equal bit for bit."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().cpu().to_dense().as_subclass(torch.Tensor)
        flat = torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.reshape(-1))
        bits = plain.numel() and zlib.crc32(flat.view(torch.uint8).numpy().data)
        return value.dtype, value.shape, bits
    if type(value) in members.ATOMS or not depth:
        return repr(value) if depth else None
    parts = [
        *members.attributes(value),
        *(members.items(value) if members.is_container(value) else ()),
    ]
    if parts or members.is_container(value):
        return type(value), [(repr(key), fingerprint(part, depth - 1)) for key, part in parts]
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value.dtype, value.shape, zlib.crc32(value.tobytes())
    with contextlib.suppress(Exception):
        return type(value), zlib.crc32(pickle.dumps(value))
    return type(value)
