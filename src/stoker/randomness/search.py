"""Finding the generators that some objects can reach, at the start of every epoch.

The search goes a level at a time, and reads all objects of one type together, so that the parts of
a large `ConcatDataset` cost no Python call each. It gives no names: `holdings` adds those.
"""

import functools
import itertools
import types
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from stoker.randomness.generators import KINDS, core_of
from stoker.saving import members, references

#: A step in a path, such as `.rng` or `[0]`, and the object that it leads to.
Member = tuple[str, Any]

#: A longer container may be data. Its first `HEAD` members decide whether the rest is searched.
SHORT = 32
HEAD = 2

# Beyond this many objects, only datasets, transforms and their containers are entered.
_MOST_OBJECTS = 50_000
_OBJECTS_FOR_EACH_PART = 16
# A longer list of callable or indexable objects is taken for records.
_MOST_TRANSFORMS = 1000
# How many modules deep a dotted name is followed.
_DEEPEST = 4
_LEAVES = members.ATOMS | {torch.Tensor, np.ndarray}
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)


class Search:
    """The generators that `roots` can reach without going through anything in `apart`."""

    def __init__(self, roots: Iterable[Any], apart: Set[int] = frozenset()) -> None:
        """`apart` has the `id` of each such object."""
        self._apart = apart
        #: The objects that have the states, by `id`.
        self.generators: dict[int, Any] = {}
        #: The `id` of each object that was met, and of each long container that was read whole.
        self.seen: set[int] = set()
        self.whole: set[int] = set()
        #: How many objects had been met after each level.
        self.widths: list[int] = []
        self._limit = _MOST_OBJECTS
        level = list(roots)
        while not _are_leaves(level):
            level = self._next_level(level)

    def _next_level(self, level: list[Any]) -> list[Any]:
        seen, apart = self.seen, self._apart
        by_kind = defaultdict(list)
        for thing in level:
            if type(thing) not in _LEAVES and id(thing) not in seen and id(thing) not in apart:
                seen.add(id(thing))
                by_kind[type(thing)].append(thing)
        self.widths.append(len(seen))
        following: list[Any] = []
        for kind, things in by_kind.items():
            if issubclass(kind, KINDS):
                cores = [core for core in map(core_of, things) if core is not None]
                self.generators |= {id(core): core for core in cores}
                continue
            if len(seen) > self._limit and not _is_code(things[0]):
                things = [thing for thing in things if _begins_with_code(thing)]
            if things and kind not in (list, tuple, dict):
                following += self._attributes(kind, things)
            if issubclass(kind, list | tuple | dict):
                following += self._items(kind, things)
        return following

    def _attributes(self, kind: type, things: list[Any]) -> list[Any]:
        if kind in _FUNCTIONS:
            pairs = [pair for thing in things for pair in (*held_by(thing), *read_by(thing))]
            return [member for _, member in pairs]
        if issubclass(kind, ConcatDataset):
            self.whole |= {id(vars(thing).get("datasets")) for thing in things}
        found = [member for _, member in (*_held_by_class(kind), *read_by(things[0]))]
        if issubclass(kind, torch.nn.Module):
            return found + [
                member for thing in things for _, member in members.own_attributes(thing)
            ]
        return found + members.attribute_values(kind, things)

    def _items(self, kind: type, containers: list[Any]) -> list[Any]:
        base: Any = dict if issubclass(kind, dict) else list if issubclass(kind, list) else tuple
        values = dict.values if base is dict else base.__iter__
        short = [each for each in containers if base.__len__(each) <= SHORT]
        found = list(itertools.chain.from_iterable(map(values, short)))
        if len(short) == len(containers):
            return found
        long = [each for each in containers if base.__len__(each) > SHORT]
        heads = [list(itertools.islice(values(each), HEAD)) for each in long]
        firsts = list(itertools.chain.from_iterable(heads))
        found += firsts
        # Mostly they are all data, which their types or one search show.
        met = set() if all(map(_is_flat, firsts)) else self.seen | self._apart
        may_draw = bool(met and Search(firsts, met).generators)
        for container, head in zip(long, heads, strict=True):
            size = base.__len__(container)
            if (
                id(container) in self.whole
                or (type(head[0]) not in _LEAVES and _is_part(head[0], size))
                or (may_draw and Search(head, met).generators)
                or (base is dict and _is_configuration(container, size))
            ):
                self.whole.add(id(container))
                self._limit += size * _OBJECTS_FOR_EACH_PART
                found += values(container)
        return found


def held_by(thing: Any) -> list[Member]:
    """A function's or an instance's members. Their order decides the names in saved states."""
    kind = type(thing)
    if kind is types.FunctionType:
        return _held_by_function(thing)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [(".__self__", thing.__self__)]
    if kind is functools.partial:
        return [(".func", thing.func), (".args", thing.args), (".keywords", thing.keywords)]
    return [] if kind in (list, tuple, dict) else _attributes_of(thing) + _held_by_class(kind)


def read_by(thing: Any) -> list[Member]:
    """The globals that an object's code reads, apart from installed packages' code."""
    if type(thing) is types.MethodType:
        thing = thing.__func__
    home = thing.__module__ if type(thing) is types.FunctionType else type(thing).__module__
    is_users = references.is_users_module(home)
    found = [(f".{name}", held) for name, held in references.globals_read(thing)]
    followed = []
    for step, held in found:  # It grows.
        kind = type(held)
        if kind is types.ModuleType:
            if (
                is_users
                and step.count(".") < _DEEPEST
                and references.is_users_module(held.__name__)
            ):
                names = sorted(references.names_used(thing) & vars(held).keys())
                found += [(f"{step}.{name}", vars(held)[name]) for name in names]
        elif kind is types.FunctionType:
            if held.__module__ == home or references.is_users_module(held.__module__):
                followed.append((step, held))
        elif not issubclass(kind, type) and (is_users or callable(held) or issubclass(kind, KINDS)):
            followed.append((step, held))
    return followed


def _attributes_of(thing: Any) -> list[Member]:
    return [(f".{name}", held) for name, held in members.own_attributes(thing)]


def _held_by_class(kind: type) -> list[Member]:
    """The generators that are class attributes, or that an entry method names or encloses."""
    found = []
    for base in references.users_classes(kind):
        for name, held in vars(base).items():
            if type(held) is types.FunctionType:
                if name in references.ENTRY_METHODS:
                    pairs = _held_by_function(held)
                    found += [pair for pair in pairs if issubclass(type(pair[1]), KINDS)]
            elif issubclass(type(held), KINDS):
                found.append((f".{name}", held))
    return found


def _held_by_function(function: types.FunctionType) -> list[Member]:
    named = [(name, function.__globals__.get(name)) for name in function.__code__.co_names]
    generators = [pair for pair in named if issubclass(type(pair[1]), KINDS)]
    return [(f".{name}", held) for name, held in generators + references.enclosed(function)]


def _are_leaves(things: Iterable[Any]) -> bool:
    return _LEAVES.issuperset(map(type, things))


def _is_flat(thing: Any) -> bool:
    """Whether `thing` is a leaf, or a small tuple, list or dict of leaves."""
    if (kind := type(thing)) in (tuple, list, dict):
        return len(thing) <= SHORT and _are_leaves(thing.values() if kind is dict else thing)
    return kind in _LEAVES


def _is_code(thing: Any) -> bool:
    return callable(thing) or issubclass(type(thing), (Dataset, *KINDS))


def _begins_with_code(thing: Any) -> bool:
    return members.is_container(thing) and any(_is_code(m) for _, m in members.items(thing, HEAD))


def _is_configuration(mapping: dict[Any, Any], size: int) -> bool:
    """Whether a dict holds things of several types, not all of them leaves, and so no records."""
    kinds = set(map(type, dict.values(mapping))) if size <= _MOST_TRANSFORMS else set()
    return len(kinds) > 1 and not kinds <= _LEAVES


def _is_part(first: Any, size: int) -> bool:
    """Whether a container that begins with `first` holds datasets or transforms, not records."""
    kind = type(first)
    if issubclass(kind, Dataset):
        return True
    is_indexed = type(getattr(kind, "__getitem__", None)) is types.FunctionType
    is_record = issubclass(kind, Mapping)
    is_step = callable(first) or (kind is tuple and any(map(callable, first[:SHORT])))
    return size <= _MOST_TRANSFORMS and (is_step or is_indexed) and not is_record
