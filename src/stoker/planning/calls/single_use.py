"""Finding the calls of `open` whose image serves only to be converted.

    Image.open(path).convert("RGB")

    with Image.open(path) as image:
        return image.convert("RGB")

Converting an image to its own mode copies it, which costs a sixth of decoding it. If nothing can
reach the opened image afterwards, the result may take its pixels instead. No other call comes
between the two, so they can also be made as one.

A call of `image.load()` whose result is dropped is found too, as its pixels are not needed yet.
"""

import ast
import itertools
import types
from collections.abc import Iterator
from typing import Any

from stoker.planning.reading import FunctionNode

_REPEATED = (ast.Lambda, ast.comprehension)


def only_converted(function: FunctionNode, code: types.CodeType) -> set[ast.AST]:
    """Returns those calls in a function. `code` says which of its names are plain locals."""
    nodes = list(ast.walk(function))
    found: set[ast.AST] = set(filter(_is_open, _converted(function)))
    found.update(node.value for node in nodes if type(node) is ast.Expr and _is_load(node.value))
    plain_locals = set(code.co_varnames) - set(code.co_cellvars)
    if {"locals", "vars", "eval", "exec"}.intersection(code.co_names):
        return found
    goes_on_after_errors = any(map(_may_catch, nodes))
    for call, name, statement in _bindings(nodes):
        reads = _reads(statement, name)
        is_converted_once = (
            isinstance(statement, ast.Assign | ast.Return)
            and len(reads) == 1
            and reads[0] in _converted(statement)
            and not any(isinstance(node, _REPEATED) for node in ast.walk(statement))
            and _comes_first(reads[0], statement)
        )
        is_dropped = len(_reads(function, name)) == 1 or (
            _ends_use(statement, name) and not goes_on_after_errors
        )
        if name in plain_locals and is_converted_once and is_dropped:
            found.add(call)
    return found


def _bindings(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, str, ast.stmt]]:
    """Yields each call of `open` that is given a name, that name, and the next statement."""
    for node in nodes:
        match node:
            case ast.With(
                items=[*_, ast.withitem(context_expr=call, optional_vars=ast.Name(id=name))]
            ) if _is_open(call):
                yield call, name, node.body[0]
        for field in ("body", "orelse"):
            block = getattr(node, field, None)
            for statement, following in itertools.pairwise(block if type(block) is list else ()):
                match statement:
                    case ast.Assign(targets=[ast.Name(id=name)], value=call) if _is_open(call):
                        yield call, name, following


def _is_open(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr="open") | ast.Name(id="open")):
            return True
    return False


def _is_load(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr="load"), args=[], keywords=[]):
            return True
    return False


def _converted(tree: ast.AST) -> list[ast.expr]:
    """Returns the `x` of each `x.convert(...)` that has no call among its arguments."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    methods = [call.func for call in calls if not _calls([*call.args, *call.keywords])]
    return [m.value for m in methods if isinstance(m, ast.Attribute) and m.attr == "convert"]


def _calls(trees: list[Any]) -> list[ast.Call]:
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _comes_first(name: ast.Name, statement: ast.stmt) -> bool:
    """Returns whether `name` is always read, and before the statement has made any call."""
    if any(isinstance(node, ast.IfExp | ast.BoolOp) for node in ast.walk(statement)):
        return False
    place = name.lineno, name.col_offset
    return all((call.end_lineno, call.end_col_offset) > place for call in _calls([statement]))


def _reads(tree: ast.AST, name: str) -> list[ast.Name]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name)
    return [node for node in names if isinstance(node.ctx, ast.Load)]


def _ends_use(statement: ast.stmt, name: str) -> bool:
    """Returns whether a statement leaves the function, or gives `name` another value."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=target)]):
            return target == name
    return isinstance(statement, ast.Return)


def _may_catch(node: ast.AST) -> bool:
    if isinstance(node, ast.withitem):
        return not _is_open(node.context_expr)
    return hasattr(node, "finalbody")  # Either kind of `try`.
