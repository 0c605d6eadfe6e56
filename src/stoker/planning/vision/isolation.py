"""Showing that a user's transform can change nothing that the dataset's `__getitem__` reads.

A batch's labels and pixels may then be read before the transform runs. The transform may still
draw, raise, print, and change its own attributes.
"""

import dis
import enum
import functools
import itertools
import re
import types
from collections.abc import Iterable
from typing import Any

import torch

from stoker.objects.references import enclosed, is_users_module, nested_code, users_classes
from stoker.planning.attributes import instance_dict, module_of
from stoker.planning.patches import dotted_names
from stoker.planning.programs.values import ATOMS

# Their functions act only on their arguments and on the global generators.
_PACKAGES = frozenset({"PIL", "math", "numpy", "random", "torch", "torchvision"})
# Names that lead from anything to the dataset or to a process-wide setting.
_ESCAPES = re.compile(
    r"__(?!init__|call__|name__|class__)\w+__|_?set_\w+|sys|os|get_worker_info|collate\w*|_utils"
    r"|eval|exec|globals|vars|getattr|setattr|delattr|open|breakpoint"
)
_ESCAPING_INSTRUCTIONS = ("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_MAX_OBJECTS = 512


def are_isolated(transforms: list[Any], read: set[int]) -> bool:
    """Returns whether transforms can reach no object whose `id` is in `read`, nor any data."""
    seen: dict[int, Any] = {}
    waiting = [each for each in transforms if not _holds_only_options(each)]
    while waiting:
        if _is_unchangeable(value := waiting.pop()) or id(value) in seen:
            continue
        seen[id(value)] = value
        members = _members(value)
        if members is None or id(value) in read or len(seen) + len(waiting) > _MAX_OBJECTS:
            return False
        waiting += members
    return True


def _holds_only_options(transform: Any) -> bool:
    """Whether a transform is torchvision's, with only numbers and lists of them as its options."""
    if not module_of(transform).startswith("torchvision."):
        return False
    members = _members(transform) or [transform]
    values = itertools.chain(*(each if type(each) in (list, tuple) else [each] for each in members))
    return all(map(_is_unchangeable, values))


def _is_unchangeable(value: Any) -> bool:
    """Whether a value is plain, or is a known library's module, class or function."""
    kind = type(value)
    if kind in ATOMS or kind in (range, torch.dtype) or isinstance(value, enum.Enum):
        return True
    if kind is types.ModuleType:
        return value.__name__.partition(".")[0] in _PACKAGES
    if kind is types.FunctionType:
        is_known = _is_known(value.__globals__.get("__name__")) and not value.__closure__
        return is_known and not _ESCAPES.fullmatch(value.__name__)
    if kind is types.BuiltinFunctionType and value.__self__ is not None:
        return _is_unchangeable(value.__self__)
    is_code = isinstance(value, type | types.BuiltinFunctionType) or kind.__name__ == "ufunc"
    return is_code and _is_known(getattr(value, "__module__", "numpy"))


def _is_known(module: Any) -> bool:
    return module == "builtins" or str(module).partition(".")[0] in _PACKAGES


def _members(value: Any) -> Iterable[Any] | None:
    """Returns all that a value leads to, or None if that is not known or may be the dataset's."""
    kind = type(value)
    if kind is tuple or kind is list:
        # A list of anything but transforms may be a record, or another transform's option.
        return value if kind is tuple or (value and all(map(callable, value))) else None
    if kind is types.FunctionType:
        return _members_of_function(value)
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if isinstance(value, type):
        items = [item for base in users_classes(value) for item in vars(base).items()]
        members = [each for name, each in items if callable(each) or not name.startswith("__")]
        return members if is_users_module(value.__module__) else None
    if not (is_users_module(module_of(value)) or module_of(value).startswith("torchvision.")):
        return None
    fields = instance_dict(value)
    if isinstance(value, torch.nn.Module):  # Its hooks, parameters and members, if it has any.
        return [kind, *(v for name, v in fields.items() if name not in _MODULE_FIELDS or v)]
    is_plain = kind.__mro__[-2] in users_classes(kind) or not is_users_module(module_of(value))
    return [kind, *fields.values()] if is_plain else None


def _members_of_function(function: types.FunctionType) -> list[Any] | None:
    if (names := _globals_of(function.__code__)) is None:
        return None
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    defaults = (function.__kwdefaults__ or {}).values()
    return [*found, *defaults, *(each for _, each in enclosed(function))]


@functools.lru_cache(maxsize=256)
def _globals_of(code: types.CodeType) -> list[str] | None:
    """Returns the globals that code names, or None if it could reach more than those."""
    chains = dotted_names(code)
    if any(_ESCAPES.fullmatch(name) for _, names in chains for name in names):
        return None
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
    for before, step in itertools.pairwise(steps):
        is_nonlocal = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        may_patch = step.opname == "STORE_ATTR" and before.opname in ("LOAD_GLOBAL", "LOAD_ATTR")
        if is_nonlocal or may_patch or step.opname in _ESCAPING_INSTRUCTIONS:
            return None
    return [names[0] for is_global, names in chains if is_global]
