"""Compiling a function again, so that it asks a hook what to call. Nothing else in it changes.

    image, label = self.inner[index]
    return self.transform(image), label

becomes

    image, label = hook.indexed(self.inner)[index]
    return hook.callee(self.transform)(image), label

The new code has the original's file, lines and variables, and makes each call from its own frame.
"""

import ast
import builtins
import copy
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.objects.references import nested_code
from stoker.planning.calls.single_use import only_converted
from stoker.planning.reading import FunctionNode, compile_like, syntax_of
from stoker.planning.refusals import NoPlan

# The hook is a constant of the code, as a name would show in `locals()` or `globals()`.
_PLACEHOLDER = "<stoker's hook>"


class Definition(NamedTuple):
    """A function's syntax, the statement of its module that has it, and its code."""

    node: FunctionNode
    statement: ast.stmt
    code: types.CodeType


def definition_of(function: types.FunctionType) -> Definition | None:
    """Returns None if the function's source is absent."""
    try:
        return Definition(*syntax_of(function), function.__code__)
    except NoPlan:
        return None


def with_hook(function: types.FunctionType, hook: type) -> types.CodeType | None:
    """Returns the function's code with its calls handed to `hook`, or None without its source."""
    definition = definition_of(function)
    return definition and _rewritten(definition, hook)


@functools.lru_cache(maxsize=1024)
def _rewritten(definition: Definition, hook: type) -> types.CodeType | None:
    def change(node: FunctionNode) -> None:
        hand_calls_to_hook(node, only_converted(node, definition.code))

    return recompiled(definition, change, hook)


def recompiled(
    definition: Definition, change: Callable[[Any], None], hook: type
) -> types.CodeType | None:
    """Returns the code for a copy of the function's syntax that `change` has changed, if any."""
    node, statement, original = definition
    # The whole statement is compiled, so that closures and private names mean what they did.
    if isinstance(statement, ast.ClassDef) and node in statement.body:
        statement = copy.copy(statement)
        statement.body = [node]  # A library's class can have thousands of lines.
    try:
        node, statement = copy.deepcopy((node, statement))
        change(node)
        module = compile_like(original, ast.fix_missing_locations(ast.Module([statement], [])))
    except SyntaxError:  # A notebook's statement may `await` outside a function.
        return None
    except RecursionError:  # A long chain of `elif` is a deep tree.
        return None
    for code in nested_code(module):
        if (code.co_name, code.co_firstlineno) == (original.co_name, original.co_firstlineno):
            return _with_constant(code, hook) if code.co_freevars == original.co_freevars else None
    return None


def hand_calls_to_hook(node: FunctionNode, openings: set[ast.AST]) -> None:
    """Rewrites a function in place. `openings` ask the hook's `opener`, and not its `callee`."""
    rewriter = _Rewriter(openings)
    if isinstance(node, ast.Lambda):
        node.body = rewriter.visit(node.body)
    else:
        node.body = list(map(rewriter.visit, node.body))


def hook_call(method: str, *arguments: ast.expr) -> ast.Call:
    """Returns the syntax of a call of one of the hook's methods."""
    return ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), method, ast.Load()), [*arguments], [])


def blame_the_method(call: ast.Call) -> None:
    """Keeps a traceback at the line of the method's name, in a chain over several lines."""
    if isinstance(call.func, ast.Attribute) and call.func.end_lineno != call.lineno:
        call.lineno = call.func.end_lineno or call.lineno
        call.col_offset = 0


def _with_constant(code: types.CodeType, hook: type) -> types.CodeType:
    constants = [
        _with_constant(constant, hook) if type(constant) is types.CodeType else constant
        for constant in code.co_consts
    ]
    return code.replace(
        co_consts=tuple(hook if type(c) is str and c == _PLACEHOLDER else c for c in constants)
    )


class _Rewriter(ast.NodeTransformer):
    """Rewrites a function's body in place."""

    def __init__(self, openings: set[ast.AST]) -> None:
        self._openings = openings

    def visit(self, node: ast.AST) -> Any:
        # An inner function may outlive the call, or be pickled. It is rewritten when it is called.
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            return node
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in vars(builtins):
                pass
            case ast.Call():
                blame_the_method(node)
                node.func = _through("opener" if node in self._openings else "callee", node.func)
            case ast.Subscript(slice=ast.Constant() | ast.Slice() | ast.Tuple()):
                pass
            case ast.Subscript(ctx=ast.Load()):
                node.value = _through("indexed", node.value)
        return node


def _through(method: str, value: ast.expr) -> ast.Call:
    return ast.copy_location(hook_call(method, value), value)
