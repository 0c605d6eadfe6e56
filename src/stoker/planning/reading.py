"""Reading the syntax of a Python function, checked to be what its bytecode was compiled from."""

import __future__

import ast
import functools
import linecache
import sys
import types
import warnings
from typing import NamedTuple

from stoker.objects.references import is_users_module, nested_code
from stoker.planning.refusals import NoPlan

FunctionNode = ast.FunctionDef | ast.Lambda

_IMAGE_LIBRARIES = ("PIL", "torchvision")
# Modules through which the user's code, or a function with a rule, is called.
_READ_MODULES = {
    *("torch.utils.data.dataset", "PIL.ImageEnhance"),
    *("datasets.arrow_dataset", "datasets.formatting.formatting"),
    *("datasets.features.features", "datasets.features.image"),
    *("stoker", "stoker.files.sharded"),  # `ShardedDataset` says that it is of the first.
}
_FUTURE_FLAGS = __future__.annotations.compiler_flag


class Syntax(NamedTuple):
    """A function's definition, and the statement of its module that has it."""

    node: FunctionNode
    statement: ast.stmt


def syntax_of(function: types.FunctionType) -> Syntax:
    """Returns the function's syntax. Raises `NoPlan` if its source is absent or has changed."""
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    if (syntax := _find(code, code.co_filename)) is None:
        raise NoPlan(f"the source of {code.co_name} is absent, or is not the code that runs")
    return syntax


def is_read(function: types.FunctionType) -> bool:
    """Whether the compiler looks inside this function.

    It reads the user's code, `_READ_MODULES`, and libraries that build on Pillow or torchvision.
    """
    return is_read_module(function.__globals__.get("__name__"))


@functools.lru_cache(maxsize=1024)
def is_read_module(name: str | None) -> bool:
    """Whether the compiler looks inside a module's functions and the instances of its classes."""
    package = str(name).partition(".")[0]
    if is_users_module(name) or name in _READ_MODULES or package == "torchvision":
        return True
    if package in ("PIL", "stoker", "torch") or name not in sys.modules:
        return False
    imported = [v for v in vars(sys.modules[name]).values() if type(v) is types.ModuleType]
    return any(module.__name__.startswith(_IMAGE_LIBRARIES) for module in imported)


@functools.lru_cache(maxsize=2048)
def _find(code: types.CodeType, filename: str) -> Syntax | None:
    source = "".join(linecache.getlines(filename))  # Notebooks put their cells there too.
    flags = code.co_flags & _FUTURE_FLAGS
    try:
        module, codes = _compiled(source, flags)
        line = code.co_firstlineno
        around = [s for s in module.body if _first_line(s) <= line <= (s.end_lineno or 0)]
        statements = ast.Module(around, [])
        # A notebook compiles each statement of a cell alone, which changes the bytecode.
        if code not in codes and code not in _codes_of(statements, flags):
            return None
    except (SyntaxError, ValueError, RecursionError):
        return None
    found = [
        Syntax(node, statement)
        for statement in around
        for node in ast.walk(statement)
        if isinstance(node, FunctionNode)
        and _first_line(node) == line
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    return found[0] if len(found) == 1 else None


@functools.lru_cache(maxsize=16)
def _compiled(source: str, flags: int) -> tuple[ast.Module, set[types.CodeType]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = ast.parse(source)
    try:
        return module, _codes_of(module, flags)
    except SyntaxError:  # A cell may `await` outside a function.
        return module, set()


def _codes_of(module: ast.Module, flags: int) -> set[types.CodeType]:
    return set(nested_code(_compile_quietly(module, "", flags)))


def compile_like(code: types.CodeType, module: ast.Module) -> types.CodeType:
    """Compiles statements with the file name and the `__future__` imports that `code` had."""
    return _compile_quietly(module, code.co_filename, code.co_flags & _FUTURE_FLAGS)


def _compile_quietly(module: ast.Module, filename: str, flags: int) -> types.CodeType:
    """Compiles source again, without repeating the warnings that its import gave."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code: types.CodeType = compile(module, filename, "exec", flags, dont_inherit=True)
    return code


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
