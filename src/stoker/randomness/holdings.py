"""Finding the generators that a dataset, its transforms or a sampler hold."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from stoker.randomness.generators import KINDS, Generators, adapt, core_of
from stoker.saving import members

_MOST_OBJECTS = 50_000
# A longer container is taken for data, and only begun, unless it begins with one of `_ACTIVE`.
_SHORT = 32
_ACTIVE = (Dataset, *KINDS)
_LEAVES = members.ATOMS | {torch.Tensor, np.ndarray}
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {"_modules"}

Member = tuple[str, Any]


class Holdings(Generators):
    """Named by their paths, such as `dataset.transform.rng`."""

    def __init__(self, apart: Iterable[object] = (), **roots: Any) -> None:
        """Nothing in `apart` is looked into."""
        super().__init__()
        #: Those that are not reached through anything callable, and so belong to no transform.
        self.direct: set[str] = set()
        seen = set(map(id, apart))
        queue = deque((name, root, True) for name, root in roots.items())
        while queue and len(seen) < _MOST_OBJECTS:
            path, thing, is_direct = queue.popleft()
            is_generator = issubclass(type(thing), KINDS)
            if (is_generator and (thing := core_of(thing)) is None) or id(thing) in seen:
                continue
            seen.add(id(thing))
            if is_generator:
                self[path] = adapt(thing)
                if is_direct:
                    self.direct.add(path)
                continue
            is_direct &= not callable(thing) or issubclass(type(thing), Dataset)
            queue += [
                (path + step, member, is_direct)
                for step, member in _members(thing)
                if type(member) not in _LEAVES
            ]


def _members(thing: Any) -> list[Member]:
    kind = type(thing)
    if kind is types.FunctionType:
        return _of_function(thing)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [(".__self__", thing.__self__)]
    if kind is functools.partial:
        return [(".func", thing.func), (".args", thing.args), (".keywords", thing.keywords)]
    found = [] if kind in (list, tuple, dict) else _of_instance(thing)
    if members.is_container(thing):
        first = [member for _, member in members.items(thing, 1)]
        is_short = members.size_of(thing) <= _SHORT
        is_active = any(
            callable(m) or issubclass(type(m), _ACTIVE) or _is_indexed(m) for m in first
        )
        pairs = members.items(thing, _MOST_OBJECTS if is_short or is_active else 2)
        found += [(f"[{key!r}]", member) for key, member in pairs if type(key) in (int, str)]
    return found


def _is_indexed(thing: object) -> bool:
    """A dataset that has no base class."""
    return type(getattr(type(thing), "__getitem__", None)) is types.FunctionType


def _of_instance(thing: Any) -> list[Member]:
    hidden = _MODULE_FIELDS if issubclass(type(thing), torch.nn.Module) else ()
    found = [(f".{name}", held) for name, held in members.attributes(thing) if name not in hidden]
    for kind in type(thing).__mro__:
        if str(kind.__module__).partition(".")[0] in ("builtins", "torch", "torchvision", "typing"):
            continue
        for name, held in vars(kind).items():
            if issubclass(type(held), KINDS):
                found.append((f".{name}", held))
            elif name in _METHODS and type(held) is types.FunctionType:
                found += [pair for pair in _of_function(held) if issubclass(type(pair[1]), KINDS)]
    return found


def _of_function(function: types.FunctionType) -> list[Member]:
    """Its closure and defaults, and any generator that it names in its module."""
    code, module = function.__code__, function.__globals__
    named = ((name, module.get(name)) for name in code.co_names)
    found = [(f".{name}", held) for name, held in named if issubclass(type(held), KINDS)]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            found.append((f".{name}", cell.cell_contents))
    if function.__defaults__:
        found.append((".__defaults__", function.__defaults__))
    return found
