"""Checks that more than one kind of plan makes."""

import importlib
from typing import Any

import torch

from stoker.planning.source import NoPlan


def require_vision() -> None:
    for package in ("numba", "simplejpeg"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise NoPlan(
                f"{package} is needed: install Stoker's [vision] extra ({error})"
            ) from None


def identical(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, dict):
        return list(ours) == list(theirs) and identical([*ours.values()], [*theirs.values()])
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(identical, ours, theirs))
    if not isinstance(ours, torch.Tensor):
        return bool(ours == theirs)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    return not ours.numel() or torch.equal(*(t.flatten().view(torch.uint8) for t in (ours, theirs)))
