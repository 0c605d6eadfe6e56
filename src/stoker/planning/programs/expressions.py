"""Running a function's expressions once, with the index standing for a whole batch.

It is sound by construction. Only the constructs that have a method here or in `evaluator` are
accepted, every operation checks the exact types that it is given, and none has an effect. So
whenever anything is refused, the batch can be left to the dataset's own code.

Whatever depends on a value's content goes through `_run`, so that a `Graph` can repeat it.
"""

import abc
import ast
import contextlib
import operator
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from stoker.planning.programs import (
    arithmetic,
    calls,
    conditions,
    indexing,
    sequences,
    text,
)
from stoker.planning.programs.conditions import Truths
from stoker.planning.programs.findings import Findings
from stoker.planning.programs.graph import Graph
from stoker.planning.programs.reads import Reader
from stoker.planning.programs.scopes import Scope
from stoker.planning.programs.values import (
    DictView,
    Ints,
    Local,
    Objects,
    Operation,
    Ragged,
    refusal,
)
from stoker.planning.refusals import NoPlan
from stoker.transport.pool import Pool

COMPARISONS: dict[type, arithmetic.Operator] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# A loop is run once for each item in every batch, so a long one costs more than it saves.
_MAX_ITERATIONS = 256


class Refused(NoPlan):
    """A piece of syntax that is not compiled. The message begins with its file and line."""

    def __init__(self, function: types.FunctionType, node: Any, why: str) -> None:
        source = ast.unparse(node).splitlines()[0]
        super().__init__(
            f"{Path(function.__code__.co_filename).name}:{node.lineno} `{source}`: {why}"
        )
        self.module = function.__globals__.get("__name__")
        self.why = why


class ExpressionEvaluator(abc.ABC):
    """Gives the value of an expression for all the samples of one batch."""

    #: For each class of syntax, its method `_on_<class name>`.
    _handlers: ClassVar[dict[type, Callable[[Any, Any], Any]]]
    #: Whether it is in a branch that only some of the samples take.
    _is_conditional = False
    #: The function that is being evaluated.
    _scope: Scope

    def __init_subclass__(cls) -> None:
        names = [name for name in dir(cls) if name.startswith("_on_")]
        cls._handlers = {getattr(ast, name[4:]): getattr(cls, name) for name in names}

    def __init__(self, count: int, pool: Pool, reader: Reader, graph: Graph | None = None) -> None:
        self._count = count
        self._pool = pool
        self._reader = reader
        self._graph = graph
        self.found = Findings(reader.reads)

    def visit(self, node: Any) -> Any:
        """Returns an expression's value, or runs a statement. Raises `Refused`."""
        try:
            return self._handlers[type(node)](self, node)
        except Refused:
            raise
        except Exception as error:
            why = str(error) if isinstance(error, NoPlan) else f"it raises {type(error).__name__}"
            if type(node) not in self._handlers:
                why = "this kind of syntax is not compiled"
            elif self._is_conditional and not isinstance(error, NoPlan):
                why = "under a condition on the sample, it has to work for every sample"
            raise Refused(self._scope.function, node, why) from error

    @abc.abstractmethod
    def _assign(self, target: ast.expr, value: Any) -> None:
        """Runs `target = value`."""

    def _run(self, operation: Operation, /, *arguments: Any, **keywords: Any) -> Any:
        """Applies an operation to this batch, and adds it to the graph."""
        if self._is_conditional:
            arguments = operation, *arguments
            operation = conditions.strictly
        if self._graph is None:
            result = operation(self._count, *arguments, **keywords)
        else:
            result = self._graph.call(operation, self._count, arguments, keywords)
        self.found.uses_sequences |= type(result) is Ragged
        return result

    def _on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _on_Name(self, node: ast.Name) -> Any:
        return self._scope.read(node.id, self._reader)

    def _on_IfExp(self, node: ast.IfExp) -> Any:
        if type(truths := self._truths(node.test)) is bool:
            return self.visit(node.body if truths else node.orelse)
        with self._both_ways():
            return self._merged(truths, self.visit(node.body), self.visit(node.orelse))

    def _on_Tuple(self, node: ast.Tuple) -> Local:
        return Local(tuple(self._spread(node.elts)))

    def _on_List(self, node: ast.List) -> Local:
        return Local(self._spread(node.elts))

    def _on_Dict(self, node: ast.Dict) -> Local:
        members: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                members |= self._spread_dict(self.visit(value))
            else:
                name = self._key(key)
                members[name] = self.visit(value)
        return Local(members)

    def _on_DictComp(self, node: ast.DictComp) -> Local:
        turns = self._loop(node, self._iterable(node.generators[0].iter))
        return Local({self._key(node.key): self.visit(node.value) for _ in turns})

    def _on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return self._listed(node, self._iterable(node.generators[0].iter))

    def _listed(self, node: ast.ListComp | ast.GeneratorExp, source: Any) -> Any:
        """The list of a comprehension's items."""
        return Local([self.visit(node.elt) for _ in self._loop(node, source)])

    def _iterable(self, node: ast.expr) -> Any:
        """The value of an expression that is looped over at once, and so may be an iterator."""
        return self._on_ListComp(node) if type(node) is ast.GeneratorExp else self.visit(node)

    def _on_Slice(self, node: ast.Slice) -> Any:
        ends = [part and self.visit(part) for part in (node.lower, node.upper, node.step)]
        return self._run(indexing.window, *ends)

    def _on_BinOp(self, node: ast.BinOp) -> Any:
        return self._combine(node.op, self.visit(node.left), self.visit(node.right))

    def _on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self._run(conditions.negated, self._truths(node.operand))
        return self._negated(node.op, self.visit(node.operand))

    def _negated(self, symbol: ast.unaryop, value: Any) -> Any:
        if not isinstance(symbol, ast.USub):
            raise NoPlan("its operator is not compiled")
        return self._run(sequences.negative, value)

    def _on_Compare(self, node: ast.Compare) -> Any:
        sides = [self.visit(node.left), self.visit(node.comparators[0])]
        for later in node.comparators[1:]:
            with self._both_ways():
                sides.append(self.visit(later))
        result, *links = map(self._compare, node.ops, sides, sides[1:])
        for link in links:
            result = self._run(conditions.both, result, link)
        return result

    def _compare(self, symbol: ast.cmpop, left: Any, right: Any) -> Any:
        kind = type(symbol)
        if kind in COMPARISONS:
            return self._run(conditions.compare, COMPARISONS[kind], left, right)
        if kind in (ast.In, ast.NotIn):
            found = self._run(text.contains, right, left)
        elif right is not None:
            raise NoPlan("`is` is compiled for None")
        else:
            found = self._run(conditions.is_none, left) if type(left) is Objects else left is None
        return found if kind in (ast.In, ast.Is) else self._run(conditions.negated, found)

    def _on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        joined = ""
        for part in node.values:
            joined = self._run(sequences.combine, operator.add, joined, self.visit(part))
        return joined

    def _on_FormattedValue(self, node: ast.FormattedValue) -> Any:
        if node.conversion != -1:
            raise NoPlan("its conversion is not compiled")
        value = self.visit(node.value)
        form = node.format_spec and self.visit(node.format_spec)
        return self._run(text.on_atoms(format), value, "" if form is None else form)

    def _combine(self, symbol: ast.operator, left: Any, right: Any) -> Any:
        if type(symbol) not in arithmetic.OPERATORS:
            raise NoPlan("its operator is not compiled")
        if type(left) is str and type(right) is Local and type(symbol) is ast.Mod:
            return self._run(text.interpolate, left, right)
        if type(left) is Ints and type(right) is int and type(symbol) in (ast.Add, ast.Sub):
            return self._run(arithmetic.shifted, left, right if type(symbol) is ast.Add else -right)
        return self._run(sequences.combine, arithmetic.OPERATORS[type(symbol)], left, right)

    def _spread(self, nodes: list[ast.expr]) -> list[Any]:
        """The values of some expressions, with each `*iterable` among them opened."""
        values = []
        for node in nodes:
            if type(node) is ast.Starred:
                values += self._items(self._iterable(node.value))
            else:
                values.append(self.visit(node))
        return values

    def _spread_dict(self, value: Any) -> dict[Any, Any]:
        """The items of `**value`."""
        self.found.is_complete &= type(value) is not Objects  # Another batch may have other keys.
        members: dict[Any, Any] = self._run(calls.new_dict, value).members
        return members

    def _items(self, source: Any) -> list[Any]:
        """What a loop over `source` gives, if every sample's loop is as long."""
        if type(source) is Local and type(source.members) in (list, tuple):
            return list(source.members)
        if type(source) is tuple and self._graph is not None and self._graph.is_constant(source):
            for member in _items_of(self._count, source).members:
                self._graph.fix(member)
            return list(source)
        return list(self._run(_items_of, source).members)

    def _loop(
        self, node: ast.DictComp | ast.ListComp | ast.GeneratorExp, source: Any
    ) -> Iterator[None]:
        """Yields once for each item of a comprehension, with the loop's variables set."""
        loop, *others = node.generators
        if others or loop.is_async:
            raise NoPlan("only one loop is compiled")
        items = self._items(source)
        outside = self._scope.variables
        self._scope.variables = outside.copy()
        for item in items:
            self._assign(loop.target, item)
            if all(map(self._is_met, loop.ifs)):
                yield
        self._scope.variables = outside

    def _is_met(self, condition: ast.expr) -> bool:
        if type(truths := self._truths(condition)) is not bool:
            raise NoPlan("its condition may differ between samples")
        return truths

    def _key(self, node: ast.expr) -> Any:
        if type(key := self.visit(node)) not in (str, int):
            raise NoPlan("a key is not a fixed string or int")
        return key

    def _truths(self, node: ast.expr) -> Truths:
        """A condition's truth: one bool if every sample has the same, and else each sample's."""
        if not isinstance(node, ast.BoolOp):
            return cast(Truths, self._run(conditions.truths_of, self.visit(node)))
        settles = isinstance(node.op, ast.Or)
        for place, operand in enumerate(node.values):
            if (truths := self._truths(operand)) is settles:
                return settles
            if type(truths) is Objects:
                with self._both_ways():
                    rest = [self._truths(later) for later in node.values[place + 1 :]]
                join = any if settles else all
                return cast(Truths, self._run(conditions.joined, join, truths, *rest))
        return not settles

    @contextlib.contextmanager
    def _both_ways(self) -> Iterator[None]:
        """Marks code that is run for all the samples, although only some would reach it."""
        outer = self._is_conditional
        self._is_conditional = True
        with np.errstate(all="raise"):  # Or it would warn for a sample that never gets here.
            yield
        self._is_conditional = outer

    def _check_unconditional(self) -> None:
        if self._is_conditional:
            raise NoPlan("it is under a condition that may differ between samples")

    def _merged(self, truths: Truths, first: Any, second: Any) -> Any:
        """Each sample's value from `first` where its condition holds, and else from `second`."""
        return first if first is second else self._run(conditions.chosen, truths, first, second)


def _items_of(count: int, source: Any) -> Local:
    members = source.members if type(source) is Local else source
    if type(source) is DictView:
        members = source.listed()
    if type(members) not in (list, tuple, dict, range):
        raise refusal(source)
    if len(members) > _MAX_ITERATIONS:
        raise NoPlan(f"a loop over more than {_MAX_ITERATIONS} items is not compiled")
    return Local(list(members))
