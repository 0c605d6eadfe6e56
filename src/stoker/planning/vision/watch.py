"""Telling whether a transform is still torchvision's own, and whether it has changed."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module
from torchvision import transforms
from torchvision.transforms import v2

from stoker import _torch
from stoker.planning.patches import LibraryCode
from stoker.planning.refusals import NoPlan
from stoker.planning.shared_memory import is_shared
from stoker.planning.vision import libraries

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_CONTAINERS = (transforms.Compose, v2.Compose, transforms.RandomApply, v2.RandomApply)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")

#: Where a transform is: the list and the index in each `Compose` around it, innermost first.
Position = tuple[tuple[Any, int], ...]


def circumstances() -> tuple[Any, ...]:
    """What decides, beside the dataset, what torchvision and collation give."""
    table = _torch.collate_fn_map.copy()
    return torch.get_default_dtype(), _torch.function_modes(), _torch.keeps_tv_tensors(), table


def check_circumstances() -> None:
    if torch.get_default_dtype() is not torch.float32:
        raise NoPlan("with a default dtype other than float32, torchvision draws differently")
    if _torch.keeps_tv_tensors():
        raise NoPlan("tv_tensors.set_return_type is in use")


def check_untouched(transform: Any) -> LibraryCode:
    """What calling `transform` runs. Raises `NoPlan` unless all of it is the libraries' own."""
    fields = vars(transform)
    if any(fields.get(name) or vars(module)[f"_global{name}"] for name in _HOOKS):
        raise NoPlan("it has a hook")
    code = libraries.of_transform(type(transform))
    for owner, name in code.attributes:
        if name in fields and owner is type(transform):
            raise NoPlan(f"its {name} has been replaced")
    return code


def flatten(transform: Any, around: Position = ()) -> Iterator[tuple[Any, Position]]:
    """The transforms in the order in which they run, with every `Compose` opened."""
    if is_compose(transform) and transform.transforms and is_untouched(transform):
        for place, member in enumerate(transform.transforms):
            yield from flatten(member, ((transform.transforms, place), *around))
    else:
        yield transform, around


def after(position: Position) -> Iterator[Any]:
    """The transforms that follow `position`, from the lists as they are when each is reached."""
    for members, place in position:
        yield from itertools.islice(members, place + 1, None)


def option_fields(transform: Any) -> dict[str, Any]:
    """Returns a transform's attributes, less those that every `Module` has."""
    return {name: value for name, value in vars(transform).items() if name not in _MODULE_FIELDS}


def options_of(transform: Any) -> list[tuple[str, Any]]:
    """Returns copies of a transform's options."""
    return [(name, _copied(value)) for name, value in option_fields(transform).items()]


class Watch:
    """Notices a transform that was replaced, moved, hooked or given other options."""

    def __init__(self, transform: Any, fused: list[Any], called: list[Any]) -> None:
        """The values in the arrays of `called` do not matter, as those transforms read them."""
        self._lists = [(c, members_of(c)) for c in walk(transform) if type(c) in _CONTAINERS]
        tables = [(each, _torch.augmentation_table(each)) for each in fused]
        self._tables = [(each, [*table.items()]) for each, table in tables if table is not None]
        self._hooks = [vars(module)[f"_global{name}"] for name in _HOOKS]
        self._fields = []
        self._classes = []
        self._arrays = []
        for watched in [*fused, *called, *(container for container, _ in self._lists)]:
            fields = vars(watched)
            self._classes.append((watched, type(watched)))
            self._hooks += [fields[name] for name in _HOOKS if name in fields]
            self._fields.append((fields, {k: _shallow(k, v) for k, v in fields.items()}))
        for fields in map(vars, fused):
            self._arrays += [(v, _copied(v)) for v in fields.values() if _holds_arrays(v)]
        self._hooked = list(map(len, self._hooks))
        self._dtype = torch.get_default_dtype()

    @property
    def reads_shared_memory(self) -> bool:
        """Whether another process can change an array of a fused transform."""
        return any(is_shared(array) for value, _ in self._arrays for array in _members(value))

    def needs_fork(self) -> str | None:
        """torch shares tensors with a worker that is not forked, which then sees writes to them."""
        members = [member for value, _ in self._arrays for member in _members(value)]
        return "a transform's tensor" if any(map(torch.is_tensor, members)) else None

    def is_unchanged(self) -> bool:
        try:
            return (
                all([fields == before for fields, before in self._fields])
                and all([type(each) is before for each, before in self._classes])
                and all([members_of(container) == before for container, before in self._lists])
                and all([_table_of(each) == before for each, before in self._tables])
                and all([_copied(value) == before for value, before in self._arrays])
                and torch.get_default_dtype() is self._dtype
                and list(map(len, self._hooks)) == self._hooked
            )
        except (RuntimeError, ValueError):  # An array was replaced, and would not be compared.
            return False


def is_untouched(transform: Any) -> bool:
    try:
        check_untouched(transform)
    except NoPlan:
        return False
    return True


def is_compose(transform: Any) -> bool:
    is_known = type(transform) in (transforms.Compose, v2.Compose)
    return is_known and type(transform.transforms) in (list, tuple)


def members_of(transform: Any) -> list[Any]:
    """Returns what a `Compose` or a `RandomApply` holds, and for anything else nothing."""
    if type(transform) not in _CONTAINERS:
        return []
    members = getattr(transform, "transforms", None)
    return list(members) if type(members) in (list, tuple, torch.nn.ModuleList) else []  # type: ignore[arg-type]


def walk(transform: Any) -> Iterator[Any]:
    """Yields a transform and all that it holds, at any depth."""
    yield transform
    for member in members_of(transform):
        yield from walk(member)


def _table_of(transform: Any) -> list[Any]:
    return [*(_torch.augmentation_table(transform) or {}).items()]


def _shallow(name: str, value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) and name not in _MODULE_FIELDS else value


def _members(value: Any) -> Any:
    return value if type(value) in (list, tuple) else (value,)


def _holds_arrays(value: Any) -> bool:
    return any(isinstance(member, torch.Tensor | np.ndarray) for member in _members(value))


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
