"""Saying which sample, file or field an error is about."""

import contextlib
import os
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker._types import Index, UserDataset, UserObject
from stoker.diagnostics.errors import add_note
from stoker.fetching import collation
from stoker.objects.datasets import locate_innermost

_COLLATING_MODULES = (_torch.collate.__module__, collation.__name__)
_MAX_LISTED = 32
_MAX_DEPTH = 64
_short = reprlib.Repr()
_short.maxstring = 200
_short.maxother = 200


def show(index: Index) -> str:
    """Returns an index as short text."""
    is_number = isinstance(index, np.generic | torch.Tensor) and index.ndim == 0
    return _short.repr(index.item() if is_number else index)


def show_many(indices: Sequence[Index]) -> str:
    """Returns the first few indices as text."""
    more = f" and {len(indices) - _MAX_LISTED} more" if len(indices) > _MAX_LISTED else ""
    return ", ".join(map(show, indices[:_MAX_LISTED])) + more


def stop_iteration_error(dataset: UserDataset, cause: StopIteration) -> RuntimeError:
    """Returns the error to raise in place of a `StopIteration` from the user's code."""
    error = RuntimeError(
        f"{type(dataset).__name__} or its collate_fn raised StopIteration, which would end the "
        "epoch early and silently. Catch it where next() is called."
    )
    error.__cause__ = cause
    return error


def describe(dataset: UserDataset, index: Index) -> tuple[str, str | None]:
    """Returns words for a sample, also inside torch's wrappers, and its file if that is known."""
    text = f"sample {show(index)} of {type(dataset).__name__}"
    inner = dataset
    file = None
    with contextlib.suppress(Exception):
        inner, index = locate_innermost(dataset, index)
        if inner is not dataset:
            text += f", which is sample {show(index)} of {type(inner).__name__}"
        # As torchvision's folders have it.
        if any(kind.__name__ == "DatasetFolder" for kind in type(inner).__mro__):
            file = os.fsdecode(inner.samples[index][0])
    return text, file


def name_sample(error: Exception, dataset: UserDataset, index: Index) -> None:
    """Adds notes to an error that name the sample which raised it, and its file."""
    text, file = describe(dataset, index)
    if file is not None:
        add_note(error, f"The sample's file is {file}.")
    add_note(error, f"Raised by {text}.")


def explain_collation(error: Exception, samples: Any, indices: list[Index]) -> None:
    """Adds what is wrong to an error from collation, whose text names neither field nor sample."""
    finding = None
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_default = any(frame.f_globals.get("__name__") in _COLLATING_MODULES for frame in frames)
    if is_default and type(samples) is list and len(samples) == len(indices):
        with contextlib.suppress(Exception):
            finding = _find_fault(samples, list(map(show, indices)), "", ())
    if finding is None:
        add_note(error, f"Raised while collating the samples {show_many(indices)}.")
    elif type(error) in (RuntimeError, TypeError, ValueError, RecursionError):
        error.args = (f"{error}\n{finding}",)
    else:
        add_note(error, finding)


def _find_fault(
    values: list[Any], names: list[str], path: str, above: tuple[Any, ...]
) -> str | None:
    """Says why default collation fails on one field of the samples, or on a field inside it."""
    first = values[0]
    field = f"field {path}" if path else "the samples"
    if any(first is holder for holder in above) or len(above) > _MAX_DEPTH:
        return f"cannot collate {field}: sample {names[0]} contains itself there."
    if isinstance(first, str | bytes):
        return None
    traits = list(map(_shape_or_type, values))
    if isinstance(first, Mapping | Sequence) and all(_fits(value, first) for value in values):
        for key in first if isinstance(first, Mapping) else range(len(first)):
            members = [value[key] for value in values]
            if found := _find_fault(members, names, f"{path}[{key!r}]", (*above, first)):
                return found
        return None
    with contextlib.suppress(Exception):
        _torch.collate(values, collate_fn_map=_torch.collate_fn_map)
        return None
    if len(set(traits)) == 1 and len(dtypes := {str(getattr(v, "dtype", "")) for v in values}) > 1:
        traits = [f"has dtype {value.dtype}" for value in values] if "" not in dtypes else traits
    usual = max(traits, key=lambda each: (each != "is None", traits.count(each)))
    odd = next((position for position, trait in enumerate(traits) if trait != usual), None)
    if odd is None:
        what = f"holds {first.dtype}" if isinstance(first, np.ndarray) else usual
        advice = "Return tensors, arrays, numbers or strings there, or pass a collate_fn."
        return f"cannot collate {field}: sample {names[0]} {what}. {advice}"
    pair = f"sample {names[odd]} {traits[odd]}, sample {names[traits.index(usual)]} {usual}"
    if all(trait.startswith(("has shape", "has length")) for trait in (usual, traits[odd])):
        advice = "Resize in the dataset, or pass collate_fn=stoker.PadCollate()."
        return f"cannot stack {field}: {pair}.\n{advice}"
    return f"cannot collate {field}: {pair}.\nMake every sample alike, or pass a collate_fn."


def _fits(value: UserObject, first: UserObject) -> bool:
    if isinstance(first, Mapping):
        return isinstance(value, Mapping) and all(key in value for key in first)
    return isinstance(value, Sequence) and len(value) == len(first)


def _shape_or_type(value: UserObject) -> str:
    if value is None:
        return "is None"
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"has shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"has the keys {sorted(value, key=str)}"
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return f"has length {len(value)}"
    return f"is of type {type(value).__name__}"
