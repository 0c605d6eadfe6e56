"""Strings, paths and lookups, for which each sample's own value is computed as Python would."""

import operator
import pathlib
from collections.abc import Callable
from typing import Any

from stoker.planning.programs.values import ATOMS, Local, Objects, Varying, atoms, each, refusal
from stoker.planning.refusals import NoPlan

STRING_METHODS = (
    *("split", "rsplit", "partition", "rpartition", "strip", "lstrip", "rstrip", "lower", "upper"),
    *("replace", "removeprefix", "removesuffix", "startswith", "endswith", "zfill", "format"),
)
_PATH_ATTRIBUTES = ("name", "stem", "suffix", "parent", "parts")
_PATHS = {pathlib.PosixPath, pathlib.WindowsPath}
# A sequence's members are checked in every batch, so a long one would cost more than it saves.
_MAX_SEARCHED = 1024


def for_each(function: Callable[..., Any], count: int, *arguments: Any) -> Any:
    """Calls a function that has no effect, on arguments that have been checked."""
    if not any(isinstance(argument, Varying) for argument in arguments):
        return function(*arguments)
    return Objects(list(map(function, *(each(argument, count) for argument in arguments))))


def on_atoms(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the operation for a function of numbers, strings and paths that has no effect."""

    def apply(count: int, *arguments: Any) -> Any:
        for argument in arguments:
            if type(argument) not in ATOMS:
                atoms(argument, count)
        return for_each(function, count, *arguments)

    return apply


def interpolate(count: int, template: str, values: Local) -> Any:
    """`template % (a, b)`."""
    if type(values.members) is not tuple:
        raise refusal(values)
    return on_atoms(lambda *members: template % members)(count, *values.members)


def path_attribute(count: int, path: Any, name: str) -> Any:
    """`path.stem` and its like."""
    if name not in _PATH_ATTRIBUTES or not _PATHS.issuperset(map(type, each(path, count))):
        raise refusal(path)
    return for_each(operator.attrgetter(name), count, path)


def get(count: int, mapping: Any, key: Any, default: Any = None, /) -> Any:
    """`dict.get`."""
    if type(mapping) is Local and type(mapping.members) is dict and type(key) is str:
        return mapping.members.get(key, default)
    if set(map(type, each(mapping, count))) != {dict}:
        raise refusal(mapping)
    atoms(key, count)
    atoms(default, count)
    return for_each(dict.get, count, mapping, key, default)


def index(count: int, sequence: Any, member: Any, /) -> Any:
    """`list.index`."""
    atoms(member, count)
    return for_each(operator.indexOf, count, _searched(sequence), member)


def contains(count: int, container: Any, member: Any) -> Any:
    """`member in container`."""
    if type(container) is Local and type(container.members) is dict and type(member) is str:
        return member in container.members
    atoms(member, count)
    if not {str, dict, set, frozenset}.issuperset(map(type, _samples_of(container))):
        container = _searched(container)
    return for_each(operator.contains, count, container, member)


def _samples_of(value: Any) -> list[Any]:
    return value.items if type(value) is Objects else [value]


def _searched(sequence: Any) -> Any:
    """A list or tuple that every sample shares, and whose members compare without user code."""
    members = sequence.members if type(sequence) is Local else sequence
    if type(members) not in (list, tuple):
        raise refusal(sequence)
    if len(members) > _MAX_SEARCHED or not ATOMS.issuperset(map(type, members)):
        raise NoPlan(f"a list is searched if it has up to {_MAX_SEARCHED:,} numbers or strings")
    return members
