"""Telling whether a transform is still torchvision's own, and whether it has changed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module
from torchvision import transforms
from torchvision.transforms import v2

from stoker import _torch
from stoker.planning.source import NoPlan

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_METHODS = ("__call__", "forward", "transform", "make_params", "get_params", "check_inputs")


def circumstances() -> tuple[Any, ...]:
    """What decides, beside the dataset, what torchvision and collation give."""
    table = _torch.collate_fn_map.copy()
    return torch.get_default_dtype(), _torch.function_modes(), _torch.keeps_tv_tensors(), table


def check_circumstances() -> None:
    if torch.get_default_dtype() is not torch.float32:
        raise NoPlan("with a default dtype other than float32, torchvision draws differently")
    if _torch.keeps_tv_tensors():
        raise NoPlan("tv_tensors.set_return_type is in use")


def is_untouched(transform: Any) -> bool:
    """Whether calling it runs only torch's and torchvision's code."""
    fields = vars(transform)
    if any(fields.get(name) or vars(module)[f"_global{name}"] for name in _HOOKS):
        return False
    return all(
        name not in fields and is_theirs(getattr(transform, name, None)) for name in _METHODS
    )


def is_theirs(function: Any) -> bool:
    """Whether `function` is absent, or was written in torch or torchvision."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function is None or home.startswith(("torch.", "torchvision."))


def flatten(transform: Any) -> Iterator[Any]:
    """The transforms in the order in which they run, with every `Compose` opened."""
    if _is_compose(transform) and is_untouched(transform) and transform.transforms:
        for member in transform.transforms:
            yield from flatten(member)
    else:
        yield transform


def options_of(transform: Any) -> list[tuple[str, Any]]:
    return [(k, _copied(v)) for k, v in vars(transform).items() if k not in _MODULE_FIELDS]


class Watch:
    """Notices a transform that was replaced, moved, hooked or given other options."""

    def __init__(self, transform: Any, fused: list[Any]) -> None:
        self._lists = [(c, c.transforms, list(c.transforms)) for c in _composes(transform)]
        self._hooks = [vars(module)[f"_global{name}"] for name in _HOOKS]
        self._fields, self._arrays = [], []
        for watched in [*fused, *(compose for compose, _, _ in self._lists)]:
            fields = vars(watched)
            self._hooks += [fields[name] for name in _HOOKS if name in fields]
            self._fields.append((fields, {k: _shallow(k, v) for k, v in fields.items()}))
            self._arrays += [(v, _copied(v)) for v in fields.values() if _holds_arrays(v)]
        self._methods = [
            (vars(kind), name, vars(kind).get(name))
            for kind in {type(watched) for watched in fused}
            for name in ("__call__", "forward", "transform")
        ]
        self._hooked = list(map(len, self._hooks))

    def is_unchanged(self) -> bool:
        try:
            return (
                all([fields == before for fields, before in self._fields])
                and all([list(members) == before for _, members, before in self._lists])
                and all([_copied(value) == before for value, before in self._arrays])
                and all([fields.get(name) is was for fields, name, was in self._methods])
                and list(map(len, self._hooks)) == self._hooked
            )
        except (RuntimeError, ValueError):  # An array was replaced, and would not be compared.
            return False


def _is_compose(transform: Any) -> bool:
    is_known = type(transform) in (transforms.Compose, v2.Compose)
    return is_known and type(transform.transforms) in (list, tuple)


def _composes(transform: Any) -> Iterator[Any]:
    if _is_compose(transform):
        yield transform
        for member in transform.transforms:
            yield from _composes(member)


def _shallow(name: str, value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) and name not in _MODULE_FIELDS else value


def _holds_arrays(value: Any) -> bool:
    members = value if type(value) in (list, tuple) else (value,)
    return any(isinstance(member, torch.Tensor | np.ndarray) for member in members)


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
