"""Finding the generators that some objects can reach, at the start of every epoch.

The search goes a level at a time, and reads all objects of one type together, so that the parts of
a large `ConcatDataset` cost no Python call each. It gives no names: `discovered` adds those.
"""

import functools
import itertools
import types
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from stoker._types import UserObject
from stoker.objects import members, references
from stoker.randomness.generators import GENERATOR_TYPES, state_owner

#: A step in a path, such as `.rng` or `[0]`, and the object that it leads to.
Member = tuple[str, UserObject]

#: A longer container may be data. Its first `HEAD` members decide whether the rest is searched.
SHORT = 32
HEAD = 2

# Beyond this many objects, only datasets, transforms and their containers are entered.
_MAX_OBJECTS = 50_000
_OBJECTS_FOR_EACH_PART = 16
# A longer list of callable or indexable objects is taken for records.
_MAX_TRANSFORMS = 1000
# How many modules deep a dotted name is followed.
_MAX_DEPTH = 4
_LEAVES = members.ATOMS | {torch.Tensor, np.ndarray}
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)


class Members(NamedTuple):
    """What an object holds, and the globals that its code reads."""

    held: list[Member]
    read: list[Member]


class Search:
    """One search for the generators that `roots` can reach."""

    def __init__(
        self,
        roots: Iterable[UserObject],
        excluded: Set[int] = frozenset(),
        by_class: dict[type, Members] | None = None,
    ) -> None:
        """Runs the search. `excluded` has the `id` of each object that must not be entered.

        `by_class` keeps what each class holds and reads, for several searches of like objects.
        """
        self._excluded = excluded
        self._by_class = {} if by_class is None else by_class
        #: The objects that hold the generators' states, by `id`.
        self.generators: dict[int, UserObject] = {}
        #: The `id` of each object that was met, and of each long container that was read whole.
        self.seen: set[int] = set()
        self.whole: set[int] = set()
        #: How many objects had been met after each level.
        self.widths: list[int] = []
        self._limit = _MAX_OBJECTS
        level = list(roots)
        while not _are_leaves(level):
            level = self._next_level(level)

    def members_of(self, obj: UserObject) -> Members:
        """Returns a function's or an instance's members, in the order that saved names rest on."""
        kind = type(obj)
        if kind in _FUNCTIONS:
            return Members(_held_by_callable(obj), _read_by(obj))
        if kind in (list, tuple, dict):
            return Members([], [])
        held, read = self._of_class(obj)
        return Members(_attributes_of(obj) + held, read)

    def _of_class(self, obj: UserObject) -> Members:
        if (kind := type(obj)) not in self._by_class:
            self._by_class[kind] = Members(_held_by_class(kind), _read_by(obj))
        return self._by_class[kind]

    def _next_level(self, level: list[UserObject]) -> list[UserObject]:
        seen = self.seen
        excluded = self._excluded
        by_kind = defaultdict(list)
        for obj in level:
            if type(obj) not in _LEAVES and id(obj) not in seen and id(obj) not in excluded:
                seen.add(id(obj))
                by_kind[type(obj)].append(obj)
        self.widths.append(len(seen))
        following: list[UserObject] = []
        for kind, objects in by_kind.items():
            if issubclass(kind, GENERATOR_TYPES):
                owners = [owner for owner in map(state_owner, objects) if owner is not None]
                self.generators |= {id(owner): owner for owner in owners}
                continue
            if len(seen) > self._limit and not _is_code(objects[0]):
                objects = [obj for obj in objects if _begins_with_code(obj)]
            if objects and kind not in (list, tuple, dict):
                following += self._attributes(kind, objects)
            if issubclass(kind, list | tuple | dict):
                following += self._items(kind, objects)
        return following

    def _attributes(self, kind: type, objects: list[UserObject]) -> list[UserObject]:
        if kind in _FUNCTIONS:
            return [
                member for obj in objects for pairs in self.members_of(obj) for _, member in pairs
            ]
        if issubclass(kind, ConcatDataset):
            self.whole |= {id(vars(obj).get("datasets")) for obj in objects}
        found = [member for pairs in self._of_class(objects[0]) for _, member in pairs]
        if issubclass(kind, torch.nn.Module):
            return found + [member for obj in objects for _, member in members.own_attributes(obj)]
        return found + members.attribute_values(kind, objects)

    def _items(self, kind: type, containers: list[UserObject]) -> list[UserObject]:
        base: Any = dict if issubclass(kind, dict) else list if issubclass(kind, list) else tuple
        values = dict.values if base is dict else base.__iter__
        short = [each for each in containers if base.__len__(each) <= SHORT]
        found = list(itertools.chain.from_iterable(map(values, short)))
        if len(short) == len(containers):
            return found
        long = [each for each in containers if base.__len__(each) > SHORT]
        heads = [list(itertools.islice(values(each), HEAD)) for each in long]
        firsts = list(itertools.chain.from_iterable(heads))
        # Mostly they are all data, which their types or one search show.
        is_data = all(map(_is_flat, firsts))
        if is_data and base is not dict and self.whole.isdisjoint(map(id, long)):
            return found
        found += firsts
        met = set() if is_data else self.seen | self._excluded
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


def _held_by_callable(obj: UserObject) -> list[Member]:
    kind = type(obj)
    if kind is types.FunctionType:
        return _held_by_function(obj)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [(".__self__", obj.__self__)]
    return [(".func", obj.func), (".args", obj.args), (".keywords", obj.keywords)]


def _read_by(obj: UserObject) -> list[Member]:
    """Returns the globals that an object's code reads, apart from installed packages' code."""
    if type(obj) is types.MethodType:
        obj = obj.__func__
    home = obj.__module__ if type(obj) is types.FunctionType else type(obj).__module__
    is_users = references.is_users_module(home)
    found = [(f".{name}", held) for name, held in references.globals_read(obj)]
    followed = []
    for step, held in found:  # The loop adds to this list.
        kind = type(held)
        if kind is types.ModuleType:
            if (
                is_users
                and step.count(".") < _MAX_DEPTH
                and references.is_users_module(held.__name__)
            ):
                names = sorted(references.names_used(obj) & vars(held).keys())
                found += [(f"{step}.{name}", vars(held)[name]) for name in names]
        elif kind is types.FunctionType:
            if held.__module__ == home or references.is_users_module(held.__module__):
                followed.append((step, held))
        elif not issubclass(kind, type) and (
            is_users or callable(held) or issubclass(kind, GENERATOR_TYPES)
        ):
            followed.append((step, held))
    return followed


def _attributes_of(obj: UserObject) -> list[Member]:
    return [(f".{name}", held) for name, held in members.own_attributes(obj)]


def _held_by_class(kind: type) -> list[Member]:
    """Returns the generators that are class attributes, or that an entry method can reach."""
    found = []
    for base in references.users_classes(kind):
        for name, held in vars(base).items():
            if type(held) is types.FunctionType:
                if name in references.ENTRY_METHODS:
                    pairs = _held_by_function(held)
                    found += _only_generators(pairs)
            elif issubclass(type(held), GENERATOR_TYPES):
                found.append((f".{name}", held))
    return found


def _held_by_function(function: types.FunctionType) -> list[Member]:
    named = [(name, function.__globals__.get(name)) for name in function.__code__.co_names]
    generators = _only_generators(named)
    return [(f".{name}", held) for name, held in generators + references.enclosed(function)]


def _only_generators(pairs: list[Member]) -> list[Member]:
    return [(name, held) for name, held in pairs if issubclass(type(held), GENERATOR_TYPES)]


def _are_leaves(objects: Iterable[UserObject]) -> bool:
    return _LEAVES.issuperset(map(type, objects))


def _is_flat(obj: UserObject) -> bool:
    """Returns whether `obj` is a leaf, or a small tuple, list or dict of leaves."""
    if (kind := type(obj)) in (tuple, list, dict):
        return len(obj) <= SHORT and _are_leaves(obj.values() if kind is dict else obj)
    return kind in _LEAVES


def _is_code(obj: UserObject) -> bool:
    return callable(obj) or issubclass(type(obj), (Dataset, *GENERATOR_TYPES))


def _begins_with_code(obj: UserObject) -> bool:
    return members.is_container(obj) and any(_is_code(m) for _, m in members.items(obj, HEAD))


def _is_configuration(mapping: dict[Any, UserObject], size: int) -> bool:
    """Returns whether a dict holds values of several types, not all leaves, and so no records."""
    kinds = set(map(type, dict.values(mapping))) if size <= _MAX_TRANSFORMS else set()
    return len(kinds) > 1 and not kinds <= _LEAVES


def _is_part(first: UserObject, size: int) -> bool:
    """Returns whether a container that begins with `first` holds datasets or transforms."""
    kind = type(first)
    if issubclass(kind, Dataset):
        return True
    is_indexed = type(getattr(kind, "__getitem__", None)) is types.FunctionType
    is_record = issubclass(kind, Mapping)
    is_step = callable(first) or (kind is tuple and any(map(callable, first[:SHORT])))
    return size <= _MAX_TRANSFORMS and (is_step or is_indexed) and not is_record
