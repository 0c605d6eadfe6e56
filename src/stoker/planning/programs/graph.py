"""`Graph`: the operations of one evaluation, as a function that later batches call instead.

For `return self.x[i : i + self.n], self.y[i]`, it prints as

    def batch(count, index, pool):
        if type(c0).__mro__ is not c1 or c0.x is not c2 or c0.n is not c3 ...: return MISS
        v1 = shifted(count, index, c3)
        if type(v1) is not Ints: return MISS
        ...

The evaluator decides what to do from the types of values, from fixed values, and from what it reads
of the user's objects. The first two are checked after each operation, and the last by guards before
any. No operation has an effect, so after a miss the batch is simply evaluated anew.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stoker.planning.programs.values import ATOMS, DictView, Local, Operation, Varying

#: What the emitted function returns for a batch that would be evaluated in another way.
MISS: Any = object()

_FIXED = ATOMS | {range, slice, torch.dtype}
# An operation on these alone gives the same in every batch.
_FOLDED = _FIXED | {types.FunctionType, types.BuiltinFunctionType}


class Guard(NamedTuple):
    """`source`, with `owner` in the place of its `{}`, must still give `expected`."""

    source: str
    owner: Any
    expected: Any
    #: Whether an equal value will do.
    by_value: bool = False


class Graph:
    """Records operations in order. A value is known again by its identity."""

    def __init__(self, index: Any, pool: Any) -> None:
        #: Every guard once, in the order of reading, so that each is safe after those before it.
        self._guards: dict[tuple[str, int], Guard] = {}
        self._lines: list[str] = []
        #: By `id`, the name of each value that has been met, which is kept alive beside it.
        #: Constants are named `c0`, `c1` and so on, and the results of operations `v1`, `v2`.
        self._names: dict[int, tuple[str, Any]] = {
            id(index): ("index", index),
            id(pool): ("pool", pool),
        }
        self._constants: dict[str, Any] = {}
        self._variables = 0
        self._check(f"type(index) is not {self._constant(type(index))}")

    def guard(self, guard: Guard) -> None:
        """Adds a condition for every later batch."""
        self._guards.setdefault((guard.source, id(guard.owner)), guard)

    def is_constant(self, value: Any) -> bool:
        """Returns whether every batch has this very object."""
        return self._names.get(id(value), ("", None))[0] in self._constants

    def fix(self, value: Any) -> None:
        """Makes a value a constant. If an operation gave it, a later batch must get this object."""
        if id(value) in self._names and not self.is_constant(value):
            known, _ = self._names.pop(id(value))
            self._check(f"{known} is not {self._constant(value)}")
        self._constant(value)

    def call(
        self, operation: Operation, count: int, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """Runs an operation on this batch, and records it for the later ones."""
        if _FOLDED.issuperset(map(type, (*arguments, *keywords.values()))):
            if type(result := operation(count, *arguments, **keywords)) in _FIXED:
                return result
            return self._result(self._call_of(operation, arguments, keywords), result)
        call = self._call_of(operation, arguments, keywords)  # It may change a `Local`.
        return self._result(call, operation(count, *arguments, **keywords))

    def emit(self, *results: Any) -> Callable[[int, Any, Any], Any]:
        """Returns the function from a batch's size, index and pool to `results`, or `MISS`."""
        misses = []
        for guard in self._guards.values():
            actual = guard.source.format(self._constant(guard.owner))
            relation = "!=" if guard.by_value else "is not"
            misses.append(f"{actual} {relation} {self._constant(guard.expected)}")
        guards = f"if {' or '.join(misses) or False}: return MISS"
        built: dict[int, str] = {}
        returned = "".join(f"{self._term(result, built)}, " for result in results)
        lines = [guards, *self._lines, f"return {returned}"]
        code = _compiled("def batch(count, index, pool):\n    " + "\n    ".join(lines))
        return types.FunctionType(code, _HELPERS | self._constants)

    def _call_of(
        self, operation: Operation, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> str:
        built: dict[int, str] = {}
        terms = ["count", *(self._term(each, built) for each in arguments)]
        terms += [f"**{{{name!r}: {self._term(each, built)}}}" for name, each in keywords.items()]
        return f"{self._constant(operation)}({', '.join(terms)})"

    def _result(self, call: str, result: Any) -> Any:
        name = self._new_variable()
        self._lines.append(f"{name} = {call}")
        self._expect(name, result)
        return result

    def _expect(self, name: str, value: Any) -> None:
        """Checks that a variable is like `value` in all that the evaluator can decide by."""
        if type(value) is DictView and value.is_local:
            return
        if type(value) is Local:
            self._check(f"outline({name}) != {self._constant(outline(value))}")
            members = list(value.members.values()) if type(value.members) is dict else value.members
            names = [self._new_variable() for _ in members]
            getter = ".values()" if type(value.members) is dict else ""
            self._lines.append(f"[{', '.join(names)}] = {name}.members{getter}")
            for member_name, member in zip(names, members, strict=True):
                self._expect(member_name, member)
        elif type(value) in _FIXED:
            constant = self._constant(value)
            self._check(f"{name} is not {constant} and not is_same({name}, {constant})")
        elif id(value) in self._names:
            self._check(f"{name} is not {self._names[id(value)][0]}")
        else:
            self._check(f"type({name}) is not {self._constant(type(value))}")
            self._names[id(value)] = name, value

    def _term(self, value: Any, built: dict[int, str]) -> str:
        """Returns the expression for a value. `built` has the statement's containers so far."""
        if type(value) is DictView and value.is_local:
            mapping = self._term(Local(value.mapping), {})
            return f"DictView({mapping}.members, {value.method!r}, True)"
        if type(value) is not Local:
            if id(value) in self._names:
                return self._names[id(value)][0]
            assert not isinstance(value, Varying), "only an operation may make a varying value"
            return self._constant(value)
        if id(value) in built:
            return built[id(value)]
        if type(members := value.members) is dict:
            pairs = (f"{self._constant(k)}: {self._term(v, built)}" for k, v in members.items())
            contents = f"{{{', '.join(pairs)}}}"
        else:
            listed = "".join(f"{self._term(member, built)}, " for member in members)
            contents = f"({listed})" if type(members) is tuple else f"[{listed}]"
        built[id(value)] = self._new_variable()
        return f"({built[id(value)]} := Local({contents}))"

    def _constant(self, value: Any) -> str:
        if self.is_constant(value):
            return self._names[id(value)][0]
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        self._names.setdefault(id(value), (name, value))
        return name

    def _new_variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def _check(self, miss: str) -> None:
        self._lines.append(f"if {miss}: return MISS")


def outline(value: Any) -> Any:
    """Returns a built container's type, with its length or its keys. None for any other value."""
    if type(value) is not Local or value.first is not None:
        return None
    members = value.members
    keys = [*zip(map(type, members), members, strict=True)] if type(members) is dict else None
    return type(members), len(members), keys


def is_same(value: Any, fixed: Any) -> bool:
    """Returns whether nothing but `is` could tell a value from a fixed one."""
    if type(value) is not type(fixed):
        return False
    return bool(value == fixed if type(fixed) in (int, str) else _exact(value) == _exact(fixed))


def _exact(value: Any) -> Any:
    return value.tobytes() if hasattr(value, "tobytes") else repr(value)


_HELPERS = {each.__name__: each for each in (Local, DictView, outline, is_same)} | {"MISS": MISS}


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> types.CodeType:
    code: types.CodeType = compile(source, "<stoker's graph>", "exec").co_consts[0]
    return code
