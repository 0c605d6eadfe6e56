"""The names that one call of a function sees, while the evaluator runs it."""

import ast
import functools
import inspect
import operator
import types
from typing import Any

from stoker.planning.programs.reads import Reader, outer_variable
from stoker.planning.programs.values import Local
from stoker.planning.reading import FunctionNode, syntax_of
from stoker.planning.refusals import NoPlan

_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Scope:
    """A function's local variables."""

    def __init__(self, function: types.FunctionType, variables: dict[str, Any]) -> None:
        self.function = function
        self.variables = variables

    def read(self, name: str, reader: Reader) -> Any:
        """Returns a variable's value. Raises `NoPlan` or `KeyError` if it has none."""
        if name in self.variables:
            return self.variables[name]
        code = self.function.__code__
        if name in code.co_varnames or name in code.co_cellvars:
            raise NoPlan("it has no value yet")
        return reader.read(outer_variable, self.function, name)


def plain_syntax(function: types.FunctionType) -> FunctionNode:
    """Returns a function's definition. Raises `NoPlan` for a kind that the evaluator cannot run."""
    node = syntax_of(function).node
    if function.__code__.co_flags & _NOT_PLAIN or _has_special_names(node):
        raise NoPlan(f"{function.__qualname__} has yield, async, global, nonlocal or a __name")
    return node


def bind(
    function: types.FunctionType, arguments: list[Any], keywords: dict[str, Any], reader: Reader
) -> dict[str, Any]:
    """Returns the parameters' values for a call. Raises `NoPlan` if Python would refuse it."""
    if (code := function.__code__) is not reader.read(getattr, function, "__code__"):
        raise NoPlan(f"{function.__qualname__} has been given other code")
    positional = code.co_varnames[: code.co_argcount]
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    values: dict[str, Any] = {}
    if len(arguments) < len(positional) or code.co_kwonlyargcount:
        defaults = reader.read(getattr, function, "__defaults__") or ()
        for name, place in zip(positional[::-1], range(-1, -1 - len(defaults), -1), strict=False):
            values[name] = reader.read(operator.getitem, defaults, place)
        named = reader.read(getattr, function, "__kwdefaults__") or {}
        values |= {name: reader.read(operator.getitem, named, name) for name in named}
    values |= zip(positional, arguments, strict=False)
    by_name = names[max(min(len(arguments), len(positional)), code.co_posonlyargcount) :]
    values |= {name: value for name, value in keywords.items() if name in by_name}
    others = {name: value for name, value in keywords.items() if name not in by_name}
    rest = tuple(arguments[len(positional) :])
    takes_rest = code.co_flags & inspect.CO_VARARGS
    takes_others = code.co_flags & inspect.CO_VARKEYWORDS and others.keys().isdisjoint(names)
    if (rest and not takes_rest) or (others and not takes_others) or values.keys() != {*names}:
        raise NoPlan(f"its arguments do not fit {function.__qualname__}")
    starred = [Local(rest)] * bool(takes_rest) + [Local(others)] * bool(takes_others)
    return values | dict(zip(code.co_varnames[len(names) :], starred, strict=False))


@functools.lru_cache(maxsize=256)
def _has_special_names(function: FunctionNode) -> bool:
    """Whether it writes to an outer scope, or has a name that a class around it would mangle."""
    for node in ast.walk(function):
        name = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", "")
        is_private = name and name.startswith("__") and not name.endswith("__")
        if is_private or isinstance(node, ast.Global | ast.Nonlocal):
            return True
    return False
