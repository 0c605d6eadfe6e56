"""Finding what the user's code reads apart from its arguments: closures, defaults and globals."""

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from stoker._types import UserObject

#: The methods through which a loader enters a dataset, a sampler or a transform.
ENTRY_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")

_LIBRARIES = ("builtins", "torch", "torchvision", "typing")


def users_classes(kind: type) -> list[type]:
    """Returns the class and its bases, less those of Python, torch and torchvision."""
    return [
        base for base in kind.__mro__ if str(base.__module__).partition(".")[0] not in _LIBRARIES
    ]


@functools.lru_cache(maxsize=1024)
def is_users_module(name: str | None) -> bool:
    """Returns whether a module is the user's own: neither Python's, nor Stoker's, nor installed."""
    package = str(name).partition(".")[0]
    if package in sys.stdlib_module_names or package in (*_LIBRARIES, "stoker"):
        return False
    file = str(vars(sys.modules[name]).get("__file__")) if name in sys.modules else ""
    return "site-packages" not in file and "dist-packages" not in file


def enclosed(function: types.FunctionType) -> list[tuple[str, UserObject]]:
    """Returns a function's closure variables and default arguments, by name."""
    found = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            found.append((name, cell.cell_contents))
    if function.__defaults__:
        found.append(("__defaults__", function.__defaults__))
    return found


def globals_read(obj: UserObject) -> list[tuple[str, UserObject]]:
    """Returns the globals that a function reads, or the methods through which an object runs."""
    is_function = type(obj) is types.FunctionType
    functions = [obj] if is_function else _reached_methods(type(obj))  # type: ignore[arg-type]
    return [
        (name, function.__globals__[name])
        for function in functions
        for name in global_names(function.__code__)
        if name in function.__globals__
    ]


@functools.lru_cache(maxsize=1024)
def attributes_assigned(kind: type) -> frozenset[str]:
    """Returns the attributes that a class's entry methods, and the methods they name, set."""
    codes = [code for method in _reached_methods(kind) for code in nested_code(method.__code__)]
    instructions = (each for code in codes for each in dis.get_instructions(code))
    return frozenset(each.argval for each in instructions if each.opname == "STORE_ATTR")


def names_used(obj: UserObject) -> frozenset[str]:
    """Returns the attributes that a function, a method or an object's entry methods name."""
    if type(obj) is types.MethodType and type(obj.__func__) is types.FunctionType:
        kind: Any = type(obj.__self__)
        functions = [obj.__func__, *_reached_methods(kind, (obj.__func__.__name__,))]
    else:
        is_function = type(obj) is types.FunctionType
        functions = [obj] if is_function else _reached_methods(type(obj))  # type: ignore[arg-type]
    codes = [code for function in functions for code in nested_code(function.__code__)]
    return frozenset(name for code in codes for name in code.co_names)


@functools.lru_cache(maxsize=1024)
def _reached_methods(
    kind: type, entries: tuple[str, ...] = ENTRY_METHODS
) -> list[types.FunctionType]:
    return reached_methods(tuple(users_classes(kind)), entries)


@functools.lru_cache(maxsize=1024)
def reached_methods(
    classes: tuple[type, ...], entries: tuple[str, ...] = ENTRY_METHODS
) -> list[types.FunctionType]:
    """Returns the methods of `classes` that are named `entries`, and those that they name."""
    names = list(entries)
    methods = []
    for name in names:  # The loop adds to this list.
        for base in classes:
            if type(method := vars(base).get(name)) in (staticmethod, classmethod):
                method = method.__func__  # type: ignore[union-attr]
            if type(method) is types.FunctionType:
                methods.append(method)
                named = [name for code in nested_code(method.__code__) for name in code.co_names]
                names += [name for name in dict.fromkeys(named) if name not in names]
    return methods


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> list[str]:
    """Returns the globals and builtins that some code reads, also in its inner functions."""
    instructions = (each for nested in nested_code(code) for each in dis.get_instructions(nested))
    return list(dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"))


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Returns the code, and that of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested_code(constant)
