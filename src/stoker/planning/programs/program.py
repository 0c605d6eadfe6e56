"""A user's dataset, with its `__getitem__` as something that can be run on a batch."""

import ast
import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.diagnostics.explanation import Step
from stoker.objects.references import globals_read, is_users_module, users_classes
from stoker.planning.patches import LibraryCode, combined
from stoker.planning.programs import frames, libraries
from stoker.planning.programs.evaluator import Evaluator
from stoker.planning.programs.indexing import ARRAYS
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.rewriting import with_hook
from stoker.planning.programs.scopes import Scope, plain_syntax
from stoker.planning.programs.values import DEFAULT_DTYPE, Ints
from stoker.planning.reading import FunctionNode
from stoker.planning.source import NoPlan
from stoker.sampling.orders import Block
from stoker.transport.pool import Pool

_PICKLING_METHODS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_OTHER_METHODS = ("__getitems__", "__getattr__", "__del__")
# A larger dict is taken to hold records. As in a list of them, the records are not copied.
_MAX_COLUMNS = 256
_PLAIN_LOOKUP: Any = object.__getattribute__


class Program:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._kind = type(dataset)
        self.name = self._kind.__name__
        function = getattr(self._kind, "__getitem__", None)
        if type(function) is not types.FunctionType or not hasattr(dataset, "__dict__"):
            raise NoPlan(f"{self.name} is not a known dataset")
        self._function = function
        self.code = function.__code__
        if found := [name for name in _OTHER_METHODS if hasattr(self._kind, name)]:
            raise NoPlan(f"{self.name} has {found[0]}, which is not compiled")
        if not self.is_current():
            raise NoPlan(f"{self.name} has __getattribute__, or has been given a __getitems__")
        self._method = plain_syntax(function)
        self._parameters = self.code.co_varnames[: self.code.co_argcount]
        if len(self._parameters) != 2 or self.code.co_kwonlyargcount:
            raise NoPlan(f"{self.name}.__getitem__ is not a plain function of one index")
        self._bound: dict[str, Any] | None = None
        self._fixed: dict[ast.AST, Any] = {}
        self._dtype: torch.dtype | None = None
        # What the last run met.
        self._read: set[str] = set()
        self._images: list[ast.Call] = []
        self._uses_pandas = False
        #: Whether `snapshot` would keep all that it read.
        self.fits_snapshot = True
        #: As for the evaluator.
        self.uses_sequences = False
        self.uses_extensions = False

    def run(self, indices: Block, kind: type, pool: Pool) -> tuple[Any, Pictures | None]:
        """The result, and the images in it that are still to be made."""
        if self._bound is None and not self.is_current():
            raise NoPlan("its class has changed")
        bound = 1 << 31 if indices.itemsize == 4 else max(int(indices.max()), -int(indices.min()))
        this, key = self._parameters
        variables = {this: self.dataset, key: Ints(indices.astype(np.int64), bound, kind)}
        scope = Scope(self._function, variables, self._bound)
        evaluator = Evaluator(self.dataset, scope, self._fixed, len(indices), pool)
        DEFAULT_DTYPE.set(self._dtype or torch.get_default_dtype())
        result = evaluator.run(self._method)
        if self._bound is not None and not evaluator.fits_snapshot:
            raise NoPlan("it reads more than it did when the epoch began")
        self._read = evaluator.read
        self.fits_snapshot = evaluator.fits_snapshot
        self.uses_sequences = evaluator.uses_sequences
        self.uses_extensions = evaluator.uses_extensions
        if evaluator.uses_pandas and not self._uses_pandas:
            libraries.of_pandas()  # Raises if any of it has been replaced.
            self._uses_pandas = True
        if not evaluator.pictures:
            return result, None
        self._images = [call for call, _ in evaluator.pictures]
        return result, _only_picture([pictures for _, pictures in evaluator.pictures])

    def step(self) -> Step:
        """Returns its line for `explain()`."""
        return Step(f"{self.name}.__getitem__", "run on a batch at a time")

    def bypassed(self, *, in_subset: bool) -> LibraryCode:
        """The library code that runs have stood in for. Raises `NoPlan` if it was replaced."""
        code = libraries.bypassed_by(self.code, in_subset=in_subset)
        return combined(code, libraries.of_pandas()) if self._uses_pandas else code

    def one_sample(self, hook: Any = None) -> Callable[[Any], Any]:
        """`dataset[index]`, with the globals of a snapshot. `hook` is given the calls on images."""
        code = self.code
        if hook is not None:
            if not isinstance(self._method, ast.FunctionDef) or self._method.decorator_list:
                raise NoPlan(f"{self.name}.__getitem__ is a lambda, or is decorated")
            code = with_hook(self._method, frozenset(self._images), code)
        names = self._function.__globals__
        cells = self._function.__closure__
        if self._bound is not None:
            names = names | self._bound
            cells = tuple(_cell(self._bound, name) for name in code.co_freevars)
        defaults = None if hook is None else (hook,)
        return types.MethodType(
            types.FunctionType(code, names, None, defaults, cells), self.dataset
        )

    def needs_fork(self) -> str | None:
        """After a `run`: something that it reads, and that pickling the dataset would not carry."""
        classes = users_classes(self._kind)
        if any(name in vars(kind) for kind in classes for name in _PICKLING_METHODS):
            return f"a {self.name}, which pickles itself in its own way"
        if names := sorted(self._read - vars(self.dataset).keys()):
            return f"the class attribute {names[0]}"
        for name, value in globals_read(self._function):
            if not _is_installed_code(value):
                return f"the global {name}"
        return None

    def snapshot(self) -> "Program":
        """After a `run`: on the dataset as a forked worker would have it, but for its arrays."""
        twin = object.__new__(self._kind)
        vars(twin).update(vars(self.dataset))
        vars(twin).update({name: _bound(getattr(self.dataset, name)) for name in self._read})
        program = copy.copy(self)
        program.dataset = twin
        program._bound = {}
        program._fixed = {}
        program._dtype = torch.get_default_dtype()
        names, lookups = _names_and_lookups(self._method)
        outer = Scope(self._function, {})
        for name in names:
            with contextlib.suppress(NoPlan, KeyError, ValueError):
                program._bound[name] = _bound(outer.read(name))
        # Nothing can rebind the twin's attributes, so they are looked up once.
        scope = Scope(self._function, {self._parameters[0]: twin}, program._bound)
        for node in lookups:
            evaluator = Evaluator(twin, scope, {}, 1, Pool())
            with contextlib.suppress(NoPlan):
                value = evaluator.visit(node)
                if evaluator.fits_snapshot and type(value) is not types.MethodType:
                    program._fixed[node] = value
        return program

    def is_current(self) -> bool:
        kind: Any = self._kind
        return (
            type(self.dataset) is kind
            and kind.__getitem__ is self._function
            and self._function.__code__ is self.code
            and kind.__getattribute__ is _PLAIN_LOOKUP
            and not hasattr(kind, "__getattr__")
            and not hasattr(kind, "__getitems__")
            and "__getitems__" not in self.dataset.__dict__
        )


@functools.lru_cache(maxsize=256)
def _names_and_lookups(method: FunctionNode) -> tuple[set[str], list[ast.Attribute]]:
    """Every name in the method, and each `self.name` or `module.name` that it never rebinds."""
    body = method.body if isinstance(method, ast.FunctionDef) else [method.body]
    nodes = [node for statement in body for node in ast.walk(statement)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    rebound = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
    steady = {name for name in names if name.id not in rebound}
    lookups = [node for node in nodes if isinstance(node, ast.Attribute) and node.value in steady]
    return {name.id for name in names}, lookups


def _is_installed_code(value: Any) -> bool:
    """Whether `value` is a library's module, class or function, and so alike in every process."""
    if type(value) is types.ModuleType:
        return not is_users_module(value.__name__)
    is_code = inspect.isroutine(value) or isinstance(value, type | np.ufunc)
    return is_code and not is_users_module(getattr(value, "__module__", None) or "builtins")


def _cell(values: dict[str, Any], name: str) -> types.CellType:
    return types.CellType(values[name]) if name in values else types.CellType()


def _bound(value: Any) -> Any:
    if type(value) is dict and len(value) <= _MAX_COLUMNS:
        return {key: _bound(member) for key, member in value.items()}
    if type(value) is torch.Tensor and not value.requires_grad:
        return value.detach()
    if frames.is_table(value):
        return value.copy(deep=False)
    if type(value) in ARRAYS:
        return value.view()
    return value.copy() if type(value) in (list, dict, set) else value


def _only_picture(steps: list[Pictures]) -> Pictures:
    is_one_chain = all(step.sources is steps[0].sources for step in steps)
    if (
        not is_one_chain
        or [bool(step.transform) for step in steps].count(True) != 1
        or not steps[-1].transform
    ):
        raise NoPlan("images are compiled if one is opened and given to one transform")
    return steps[-1]
