"""The names that one call of a function sees, while the evaluator runs it."""

import ast
import builtins
import functools
import inspect
import types
from typing import Any

from stoker.planning.reading import FunctionNode, syntax_of
from stoker.planning.source import NoPlan

_NOT_PLAIN = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
)


class Scope:
    """A function's local variables, and the way to its closure and its globals."""

    def __init__(
        self, function: types.FunctionType, variables: dict[str, Any], outer: Any = None
    ) -> None:
        """`outer` is a dict that stands in for the closure, the globals and the builtins."""
        self.function = function
        self.variables = variables
        self._outer = outer

    def read(self, name: str) -> Any:
        """Returns a variable's value. Raises `NoPlan` or `KeyError` if it has none."""
        if name in self.variables:
            return self.variables[name]
        code = self.function.__code__
        if name in code.co_varnames or name in code.co_cellvars:
            raise NoPlan("it has no value yet")
        if self._outer is not None:
            return self._outer[name]
        if name in code.co_freevars:
            cells: Any = self.function.__closure__
            return cells[code.co_freevars.index(name)].cell_contents
        module = self.function.__globals__
        return module[name] if name in module else vars(builtins)[name]


def plain_syntax(function: types.FunctionType) -> FunctionNode:
    """Returns a function's definition. Raises `NoPlan` for a kind that the evaluator cannot run."""
    node = syntax_of(function).node
    if function.__code__.co_flags & _NOT_PLAIN or _has_special_names(node):
        raise NoPlan(
            f"{function.__qualname__} has *args, **kwargs, yield, global, nonlocal or a __name"
        )
    return node


def bind(
    function: types.FunctionType, arguments: list[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    """Returns the parameters' values for a call. Raises `NoPlan` if Python would refuse it."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    values = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    values |= function.__kwdefaults__ or {}
    values |= zip(positional, arguments, strict=False)
    values |= keywords
    by_name = names[max(len(arguments), code.co_posonlyargcount) :]
    if len(arguments) > len(positional) or keywords.keys() - by_name or values.keys() != {*names}:
        raise NoPlan(f"its arguments do not fit {function.__qualname__}")
    return values


@functools.lru_cache(maxsize=256)
def _has_special_names(function: FunctionNode) -> bool:
    """Whether it writes to an outer scope, or has a name that a class around it would mangle."""
    for node in ast.walk(function):
        name = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", "")
        is_private = name and name.startswith("__") and not name.endswith("__")
        if is_private or isinstance(node, ast.Global | ast.Nonlocal):
            return True
    return False
