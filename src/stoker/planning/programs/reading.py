"""The syntax of a method, checked to be what its bytecode was compiled from."""

import __future__

import ast
import functools
import linecache
import types
import warnings
from collections.abc import Iterator

from stoker.planning.source import NoPlan


def syntax_of(function: types.FunctionType) -> ast.FunctionDef:
    code = function.__code__
    # Notebooks put their cells in linecache too.
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if (node := _find(code, "".join(lines))) is None:
        raise NoPlan("the source of __getitem__ is absent, or is not the code that runs")
    return node


@functools.lru_cache(maxsize=256)
def _find(code: types.CodeType, source: str) -> ast.FunctionDef | None:
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(source)
            line = code.co_firstlineno
            around = [s for s in module.body if s.lineno <= line <= (s.end_lineno or 0)]
            # A notebook compiles each statement of a cell alone, which changes the bytecode.
            units = (ast.Module(body, []) for body in (around, module.body))
            compiled = (compile(unit, "", "exec", flags, dont_inherit=True) for unit in units)
            if not any(code in _nested(unit) for unit in compiled):
                return None
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(ast.Module(around, [])):
        if isinstance(node, ast.FunctionDef) and (node.name, node.lineno) == (code.co_name, line):
            return node
    return None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
