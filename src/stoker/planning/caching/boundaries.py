"""The places in a function at which its work so far can be stored, and from which it can go on.

There is a boundary after each statement, also inside `if`. A statement that begins with a call of
one argument, as a transform is called, gets two more:

    return self.transform(load(path)), label

    callee = self.transform
    argument = load(path)
    <boundary>
    <if callee is a Compose, apply its first steps that draw nothing>
    <boundary>
    return callee(argument), label
"""

import ast
import builtins
import copy
import types
from collections.abc import Iterable
from typing import NamedTuple

CALLEE = "_stoker_callee"
ARGUMENT = "_stoker_argument"


class Boundary(NamedTuple):
    """One place in a function."""

    #: The last line that has run, at least in part.
    line: int
    #: The local variables that later statements may read.
    live: frozenset[str]


class Boundaries:
    """Marks the boundaries in a function's syntax with `pass` statements, which it knows again."""

    def __init__(self, function: ast.FunctionDef, code: types.CodeType) -> None:
        self._function = function
        self._locals = {*code.co_varnames, *code.co_cellvars, CALLEE, ARGUMENT}
        #: Each boundary's statement and its number, in the order of the source.
        self.numbers: dict[ast.AST, int] = {}
        #: The statements at which a `Compose` may be split.
        self.splits: set[ast.AST] = set()
        self._live: dict[ast.AST, set[str]] = {}
        function.body = self._marked(function.body)
        # `super()` reads the first parameter without naming it.
        self._always = set(code.co_varnames[:1] if "super" in code.co_names else ())
        self._live_before(function.body, set())

    def listed(self) -> list[Boundary]:
        """Returns the boundaries by their numbers."""
        return [
            Boundary(mark.lineno, frozenset((self._live[mark] | self._always) & self._locals))  # type: ignore[attr-defined]
            for mark in self.numbers
        ]

    def cut_at(self, number: int) -> None:
        """Makes the function begin at a boundary."""
        function = self._function
        rest = _after(function.body, [*self.numbers][number])
        # The statements that never run keep each name a local, a cell or a global.
        function.body = [*(rest or ()), ast.Return(None), *copy.deepcopy(function.body)]

    def _marked(self, block: list[ast.stmt]) -> list[ast.stmt]:
        marked: list[ast.stmt] = []
        for statement in block:
            if isinstance(statement, ast.If):
                statement.body = self._marked(statement.body)
                statement.orelse = self._marked(statement.orelse)
            elif (call := _first_call(statement)) is not None:
                marked += [_assignment(CALLEE, call.func), _assignment(ARGUMENT, call.args[0])]
                call.func = ast.copy_location(ast.Name(CALLEE, ast.Load()), call)
                call.args = [ast.copy_location(ast.Name(ARGUMENT, ast.Load()), call)]
                self.splits.add(split := ast.copy_location(ast.Pass(), call))
                marked += [self._mark(statement), split, self._mark(statement)]
            marked.append(statement)
            if not isinstance(statement, ast.Return | ast.Raise):
                marked.append(self._mark(statement))
        return marked

    def _mark(self, statement: ast.stmt) -> ast.Pass:
        line = statement.end_lineno or statement.lineno
        mark = ast.Pass(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
        self.numbers[mark] = len(self.numbers)
        return mark

    def _live_before(self, block: list[ast.stmt], live: set[str]) -> set[str]:
        for statement in reversed(block):
            match statement:
                case ast.Pass():
                    self._live[statement] = live
                case ast.If(test=test, body=body, orelse=orelse):
                    either = self._live_before(body, live) | self._live_before(orelse, live)
                    live = either | _reads([test])
                case ast.Return():
                    live = _reads([statement])
                case ast.Assign(targets=targets):
                    live = live - _bound(targets) | _reads([statement])
                case ast.With(items=[first, *others], body=body):
                    later = live | _reads([*others, *body])
                    live = later - _bound([first.optional_vars]) | _reads([first])
                case _:
                    live = live | _reads([statement])
        return live


def _first_call(statement: ast.stmt) -> ast.Call | None:
    """Returns the call of one argument that a statement evaluates before anything else, if any."""
    node = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
    while node is not None:
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in vars(builtins):
                return None
            case ast.Call(args=[argument], keywords=[]) if _is_dotted(node.func):
                return None if isinstance(argument, ast.Constant | ast.Starred) else node
            case ast.Call(func=inner) | ast.Attribute(value=inner) | ast.Subscript(value=inner):
                node = inner
            case ast.Tuple(elts=[inner, *_]) | ast.List(elts=[inner, *_]) | ast.BinOp(left=inner):
                node = inner
            case ast.Dict(keys=[ast.Constant(), *_], values=[inner, *_]):
                node = inner
            case _:
                return None
    return None


def _is_dotted(node: ast.expr) -> bool:
    return _is_dotted(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def _assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), value)


def _after(block: list[ast.stmt], mark: ast.AST) -> list[ast.stmt] | None:
    """Returns the statements that run after `mark`, or None if it is not in this block."""
    for place, statement in enumerate(block):
        if statement is mark:
            return block[place + 1 :]
        for branch in (statement.body, statement.orelse) if isinstance(statement, ast.If) else ():
            if (rest := _after(branch, mark)) is not None:
                return rest + block[place + 1 :]
    return None


def _reads(trees: Iterable[ast.AST]) -> set[str]:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (node for node in nodes if isinstance(node, ast.Name))
    return {name.id for name in names if name in updated or not isinstance(name.ctx, ast.Store)}


def _bound(targets: Iterable[ast.expr | None]) -> set[str]:
    names = set()
    for target in targets:
        if isinstance(target, ast.Name):
            names.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            names |= _bound(target.elts)
    return names
