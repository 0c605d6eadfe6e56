"""`Reader`, through which the evaluator reads the user's objects, classes and modules.

One list of reads gives a graph its guards, a bound plan its snapshot, and `explain()` the reason
why a plan needs forked workers.
"""

import builtins
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from stoker.planning.attributes import (
    MISSING,
    Property,
    attribute,
    class_attribute,
    instance_dict,
)
from stoker.planning.programs.graph import Graph, Guard
from stoker.planning.refusals import NoPlan

#: Gives a value from its owner and a key, and runs none of the user's code.
Lookup = Callable[[Any, Any], Any]
#: What each read gave when a plan was bound, by its lookup, its owner's `id` and its key.
Frozen = dict[tuple[Lookup, int, Hashable], Any]

#: The flag of a class that can be changed.
IS_HEAP_TYPE = 1 << 9


class Read(NamedTuple):
    """`lookup(owner, key)` gave `value`."""

    lookup: Lookup
    owner: Any
    key: Any
    value: Any

    @property
    def is_field(self) -> bool:
        """Whether the value is in the `__dict__` of an instance."""
        if self.lookup is not attribute or isinstance(self.owner, type | types.ModuleType):
            return False
        return instance_dict(self.owner).get(self.key, MISSING) is self.value

    def holds(self) -> bool:
        """Returns whether reading again gives the same."""
        try:
            now = self.lookup(self.owner, self.key)
        except Exception:
            return False
        is_new_each_time = type(now) is type(self.value) and type(now) in _BOUND
        return now is self.value or (is_new_each_time and now == self.value)


_BOUND = (types.MethodType, Property)


class Reader:
    """Reads for one evaluation: the live objects, or what `frozen` has."""

    def __init__(self, graph: Graph | None = None, frozen: Frozen | None = None) -> None:
        self._graph = graph
        self._frozen = frozen
        self.reads: list[Read] = []

    def read(self, lookup: Lookup, owner: Any, key: Any) -> Any:
        """Returns `lookup(owner, key)`."""
        if self._frozen is None:
            self.reads.append(read := Read(lookup, owner, key, lookup(owner, key)))
            value = read.value
        elif (value := self._frozen.get((lookup, id(owner), key), self)) is self:
            raise NoPlan("it reads more than it did when the epoch began")
        if (graph := self._graph) is not None:
            graph.fix(owner)
            graph.fix(value)
            for guard in _guards(read) if self._frozen is None else ():
                graph.guard(guard)
        return value


def special_method(value: Any, name: str) -> Any:
    """Returns what Python's syntax would call on `value`, or `MISSING`."""
    return class_attribute(type(value), name)


def batch_method(dataset: Any, name: str) -> Any:
    """Returns the function behind a dataset's `__getitems__`, or `MISSING` if it has none."""
    kind = type(dataset)
    if name in instance_dict(dataset):
        raise NoPlan(f"{kind.__name__} has been given a {name}")
    for hook in ("__getattr__", "__getattribute__"):
        if type(class_attribute(kind, hook)) is types.FunctionType:
            raise NoPlan(f"{kind.__name__} has {hook}, which is not compiled")
    return class_attribute(kind, name)


def outer_variable(function: types.FunctionType, name: str) -> Any:
    """Returns a variable of a function's closure, a global or a builtin."""
    if name in (free := function.__code__.co_freevars):
        cells: Any = function.__closure__
        return cells[free.index(name)].cell_contents
    names = function.__globals__
    return names[name] if name in names else vars(builtins)[name]


def _guards(read: Read) -> Iterator[Guard]:
    """Yields what shows that a read still holds. The usual ones need no call."""
    lookup, owner, key, value = read
    if lookup is outer_variable and key not in owner.__code__.co_freevars:
        is_global = key in owner.__globals__
        yield Guard(f"({key!r} in {{}})", owner.__globals__, is_global)
        yield Guard(f"{{}}[{key!r}]", owner.__globals__ if is_global else vars(builtins), value)
    elif lookup is getattr:
        yield Guard(f"{{}}.{key}", owner, value)
    elif lookup is attribute and type(owner) is types.ModuleType:
        yield Guard(f"{{}}.get({key!r}, MISS)", vars(owner), value)
    elif lookup is special_method and type(value) is types.FunctionType:
        yield Guard(f"type({{}}).{key}", owner, value)
    elif lookup is batch_method and value is MISSING:
        yield from _class_guards(owner)
        if type(owner).__dictoffset__:
            yield Guard(f"({key!r} in {{}}.__dict__)", owner, False)
    elif read.is_field and class_attribute(type(owner), key) is MISSING and key.isidentifier():
        yield from _class_guards(owner)
        yield Guard(f"{{}}.__dict__.get({key!r}, MISS)", owner, value)
    else:
        yield Guard("{}.holds()", read, True)


def _class_guards(owner: Any) -> Iterator[Guard]:
    """Yields guards against another class, and against a new attribute of any of its bases."""
    bases = type(owner).__mro__
    yield Guard("type({}).__mro__", owner, bases)
    for base in bases:
        if base.__flags__ & IS_HEAP_TYPE and base.__module__ != "typing":
            yield Guard("len({}.__dict__)", base, len(vars(base)), by_value=True)
