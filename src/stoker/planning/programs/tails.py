"""`Tail`, the last statements of a function, as a function of the variables that they use."""

import ast
import functools
import types
from collections.abc import Callable
from typing import Any

from stoker.planning.programs.scopes import plain_syntax
from stoker.planning.reading import compile_like
from stoker.planning.refusals import CHANGED, GiveWay

# These would see that the statements are in another function.
_INTROSPECTING = {"locals", "vars", "dir", "eval", "exec", "super", "__class__"}


class Tail:
    """A function's statements from one of them on."""

    #: What the head returns if it has not returned before its end.
    REACHED: Any = object()

    def __init__(self, code: types.CodeType, node: ast.FunctionDef, place: int) -> None:
        self._code = code
        self._statements = node.body[place:]
        self.line = self._statements[0].lineno
        nodes = [each for statement in self._statements for each in ast.walk(statement)]
        #: The variables and globals that it mentions.
        self.names = {each.id for each in nodes if type(each) is ast.Name}
        stored = {n.id for n in nodes if type(n) is ast.Name and type(n.ctx) is not ast.Load}
        #: The function's variables that it reads, and never sets.
        self.inputs = (self.names - stored) & {*code.co_varnames, *code.co_cellvars}
        self._head = _function(
            node, [*node.body[:place], ast.Return(ast.Constant(self.REACHED))], ()
        )
        self._node = node
        self._compiled: dict[tuple[str, ...], types.CodeType] = {}

    @staticmethod
    def all_of(function: types.FunctionType) -> "list[Tail]":
        """Returns the tails that can be run apart, the shortest first."""
        node = plain_syntax(function)
        return _tails(function.__code__, node) if type(node) is ast.FunctionDef else []

    def head_of(self, function: types.FunctionType) -> ast.FunctionDef:
        """Returns the function without this tail. Raises if it is another function."""
        if function.__code__ is not self._code:
            raise GiveWay(CHANGED)
        return self._head

    def with_variables(
        self, function: types.FunctionType, variables: dict[str, Any]
    ) -> Callable[[], Any]:
        """Returns the call that runs the statements, with the function's globals and closure."""
        names = tuple(variables)
        if names not in self._compiled:
            # The enclosing function makes the same names free variables.
            module: Any = ast.parse(f"def outer({', '.join(self._code.co_freevars)}): pass")
            module.body[0].body = [_function(self._node, self._statements, names)]
            compiled = compile_like(self._code, ast.fix_missing_locations(module))
            self._compiled[names] = _last_code(_last_code(compiled))
        code = self._compiled[names]
        cells = dict(zip(self._code.co_freevars, function.__closure__ or (), strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
        tail = types.FunctionType(code, function.__globals__, None, None, closure)
        return functools.partial(tail, *variables.values())


@functools.lru_cache(maxsize=64)
def _tails(code: types.CodeType, node: ast.FunctionDef) -> list[Tail]:
    tails = (Tail(code, node, place) for place in range(len(node.body) - 1, 0, -1))
    # A function that calls itself would find the tail under its name.
    return [tail for tail in tails if tail.names.isdisjoint({*_INTROSPECTING, node.name})]


def _last_code(code: types.CodeType) -> types.CodeType:
    """Returns the code of the last function that `code` defines."""
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)][-1]


def _function(
    model: ast.FunctionDef, body: list[ast.stmt], names: tuple[str, ...]
) -> ast.FunctionDef:
    made: Any = ast.parse(f"def {model.name}({', '.join(names)}): pass").body[0]
    made.body = body
    return ast.copy_location(made, model)  # type: ignore[no-any-return]
