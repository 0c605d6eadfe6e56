"""What a call read from outside itself, in a form that can be read again without making the call.

A trace begins with the function and its arguments. Each step reads one more value from an earlier
one, as `self.paths[i]` reads `paths` from `self`, and then an item from that. No step runs any of
the user's code, or changes anything.
"""

import collections
import functools
import itertools
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.objects.references import is_users_module
from stoker.planning.attributes import MISSING, Property, attribute, class_attribute, module_of
from stoker.planning.caching.effects import KEEP_BYTES, is_pure_transform
from stoker.planning.caching.summaries import Limits, Summariser, Summary, Unreadable
from stoker.planning.caching.versions import FileVersion, mapped_for_writing
from stoker.planning.calls.dispatch import callee

# The kinds of step, and what their operands are.
ATTRIBUTE = 0  # Its name.
ITEM = 1  # Its key.
LENGTH = 2
CLASS_ATTRIBUTE = 3  # Its name, and how many of the classes to pass over, as `super()` does.
GLOBAL = 4  # Its name.
CELL = 5  # Its place in the closure.
PART = 6  # 0 for the start of a `Compose` that draws nothing, and 1 for the rest.
SAME = 7  # The number of another value, which is this very object.
CONTENT = 8
HAS_ATTRIBUTE = 9  # Its name.
HAS_ITEM = 10  # Its key.

#: The number of the value that it reads from, its kind, and its operand.
Step = tuple[int, int, Any]

_INDEXED = {list, tuple, dict, collections.OrderedDict, np.ndarray, np.memmap, torch.Tensor}
_WITH_PLAIN_ATTRIBUTES = {*_INDEXED, types.MethodType, types.BuiltinMethodType, types.FunctionType}


class Trace(NamedTuple):
    """The reads of one call, and a digest of what they gave."""

    steps: list[Step]
    #: The numbers of the steps whose values the call itself changed. Only `@cached` allows that.
    ignored: frozenset[int]
    files: dict[str | bytes, FileVersion]
    digest: bytes


class Replay(NamedTuple):
    """What the steps give now. The function and its arguments come first in `values`."""

    values: list[Any]
    summaries: list[Any]
    #: By a value's number, the `members` of its content.
    members: dict[int, list[Any]]


class Rest:
    """A `Compose` without its first `skipped` steps. Like it, this sees a step change the list."""

    def __init__(self, whole: Any, skipped: int) -> None:
        self.whole = whole
        self.skipped = skipped

    def __call__(self, value: Any) -> Any:
        for transform in itertools.islice(self.whole.transforms, self.skipped, None):
            value = callee(transform)(value)
        return value


class Split(NamedTuple):
    """A `Compose`, the members that it had, and two that do the same one after the other."""

    whole: Any
    members: list[Any]
    parts: tuple[Any, Any]


class Reader:
    """Takes the steps of one worker in one epoch."""

    def __init__(self, summariser: Summariser) -> None:
        self.summariser = summariser
        #: By the `id` of the whole.
        self.splits: dict[int, Split] = {}

    @functools.cached_property
    def changing_inodes(self) -> frozenset[int]:
        """Those of the files that may change with no new version."""
        return mapped_for_writing()

    def read(self, owner: Any, kind: int, operand: Any) -> Any:
        """Returns one step's value. Raises `Unreadable`, or the error that reading it gives."""
        if kind == ATTRIBUTE:
            # A library may import a submodule at its first use, which is in each new worker.
            is_library = type(owner) is types.ModuleType and not is_users_module(owner.__name__)
            if is_library or type(owner) in _WITH_PLAIN_ATTRIBUTES or _is_of_pandas(owner):
                return getattr(owner, operand)
            return attribute(owner, operand)
        if kind == GLOBAL:
            return owner.__globals__[operand]
        if kind in (ITEM, LENGTH):
            if type(owner) not in _INDEXED and not _is_of_pandas(owner):
                raise Unreadable
            return owner[operand] if kind == ITEM else len(owner)
        if kind == HAS_ITEM:
            if type(owner) not in (dict, collections.OrderedDict, set, frozenset):
                raise Unreadable
            return operand in owner
        if kind == HAS_ATTRIBUTE:
            return _has_attribute(owner, operand)
        if kind == CELL:
            return owner.__closure__[operand].cell_contents
        if kind == CLASS_ATTRIBUTE:
            name, passed = operand
            after = type(owner).__mro__[passed - 1] if passed else None
            found = class_attribute(type(owner), name, after=after)
            if found is MISSING:
                raise Unreadable
            return found.fget if type(found) is property else found
        split = self.splits.get(id(owner))
        if split is None or [*owner.transforms] != split.members:
            raise Unreadable
        return split.parts[operand]

    def replay(
        self, roots: list[Any], steps: list[Step], ignored: frozenset[int], limits: Limits
    ) -> Replay:
        """Takes all the steps from these roots. Raises if one can no longer be taken."""
        shallow = self.summariser.shallow
        values = roots.copy()
        summaries = [shallow(roots[0])]
        members = {}
        for place, (parent, kind, operand) in enumerate(steps):
            summary: Any = None
            if kind == SAME:
                values.append(None)
                summary = values[parent] is values[operand]
            elif kind == CONTENT:
                values.append(None)
                if place not in ignored:
                    content: Summary = self.summariser.deep(values[parent], limits)
                    members[parent] = content.members
                    summary = content.content
            else:
                values.append(self.read(values[parent], kind, operand))
                summary = shallow(values[-1])
            summaries.append(None if place in ignored else summary)
        return Replay(values, summaries, members)


def is_computed(value: Any) -> bool:
    """Returns whether what `read` gave for an attribute is a property that has yet to run."""
    return type(value) is Property


def split_all(transforms: list[Any]) -> list[Split]:
    """Splits each `Compose` that begins by resizing or the like."""
    splits = []
    for whole in transforms:
        from stoker.planning.vision.watch import is_compose, is_untouched, members_of

        if not is_compose(whole) or not is_untouched(whole):
            continue
        members = members_of(whole)
        keeps = [is_pure_transform(each) and type(each).__name__ in KEEP_BYTES for each in members]
        if 0 < (count := [*keeps, False].index(False)) < len(members):
            rest = type(whole)(members[count:])
            parts = (
                type(whole)(members[:count]),
                rest if is_pure_transform(rest) else Rest(whole, count),
            )
            splits.append(Split(whole, members, parts))
    return splits


def _has_attribute(owner: Any, name: str) -> bool:
    if hasattr(type(owner), "__getattr__") or type(owner) is types.ModuleType:
        raise Unreadable
    try:
        if is_computed(attribute(owner, name)):
            raise Unreadable
    except AttributeError:
        return False
    return True


def _is_of_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    is_table = pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)
    return is_table or module_of(value) == "pandas.core.indexing"
