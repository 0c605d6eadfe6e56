"""A user's dataset, with its `__getitem__` as something that can be run on a batch."""

import ast
import builtins
import copy
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.planning.programs import frames
from stoker.planning.programs.evaluator import Evaluator, Refused
from stoker.planning.programs.indexing import ARRAYS
from stoker.planning.programs.pictures import Pictures
from stoker.planning.programs.reading import syntax_of
from stoker.planning.programs.values import Ints
from stoker.planning.source import NoPlan
from stoker.sampling.orders import Block
from stoker.transport.pool import Pool

_PLAIN_LOOKUP: Any = object.__getattribute__


class Program:
    def __init__(self, dataset: Any) -> None:
        self.dataset, self._kind = dataset, type(dataset)
        self.name = self._kind.__name__
        function = getattr(self._kind, "__getitem__", None)
        if type(function) is not types.FunctionType or not hasattr(dataset, "__dict__"):
            raise NoPlan(f"{self.name} is not a known dataset")
        self._function, self.code = function, function.__code__
        if not self._is_current() or hasattr(self._kind, "__del__"):
            raise NoPlan(f"{self.name} has __getitems__, __getattr__, __getattribute__ or __del__")
        self._method = syntax_of(function)
        arguments, code = self._method.args, self.code
        others = (
            arguments.posonlyargs or arguments.kwonlyargs or arguments.vararg or arguments.kwarg
        )
        leaves = ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal
        if (
            len(arguments.args) != 2
            or others
            or any(isinstance(n, leaves) for n in ast.walk(self._method))
        ):
            raise NoPlan(f"{self.name}.__getitem__ is not a plain function of one index")
        self._own_names = {*code.co_varnames, *code.co_cellvars}
        self._bound: dict[str, Any] | None = None
        self._read: set[str] = set()

    def run(self, indices: Block, kind: type, pool: Pool) -> tuple[Any, Pictures | None]:
        """The result, and the images in it that are still to be made."""
        if not self._is_current():
            raise NoPlan("its class has changed")
        evaluator = Evaluator(self.dataset, self._outer, len(indices), pool)
        bound = 1 << 31 if indices.itemsize == 4 else max(int(indices.max()), -int(indices.min()))
        try:
            result = evaluator.run(self._method, Ints(indices.astype(np.int64), bound, kind))
        except Refused as refused:
            text = ast.unparse(refused.node).splitlines()[0]
            where = f"{Path(self.code.co_filename).name}:{refused.node.lineno}"
            raise NoPlan(f"{where} `{text}`: {refused.why}") from refused
        self._read = evaluator.read
        return result, _only_picture(evaluator.pictures)

    def _outer(self, name: str) -> Any:
        """A name from outside the method."""
        if self._bound is not None:
            return self._bound[name]
        if name in self._own_names:
            raise NoPlan("it has no value yet")
        if name in self.code.co_freevars:
            cells: Any = self._function.__closure__
            return cells[self.code.co_freevars.index(name)].cell_contents
        module = self._function.__globals__
        return module[name] if name in module else vars(builtins)[name]

    def snapshot(self) -> "Program":
        """After a `run`: on the dataset as a forked worker would have it, but for its arrays."""
        twin = object.__new__(self._kind)
        vars(twin).update(vars(self.dataset))
        vars(twin).update({name: _bound(getattr(self.dataset, name)) for name in self._read})
        program, names = Program(twin), {}
        for node in ast.walk(self._method):
            if isinstance(node, ast.Name) and node.id not in names:
                try:
                    names[node.id] = _bound(self._outer(node.id))
                except (NoPlan, KeyError, ValueError):
                    continue
        program._bound = names
        return program

    def _is_current(self) -> bool:
        kind: Any = self._kind
        return (
            type(self.dataset) is kind
            and kind.__getitem__ is self._function
            and self._function.__code__ is self.code
            and kind.__getattribute__ is _PLAIN_LOOKUP
            and not hasattr(kind, "__getattr__")
            and not (hasattr(kind, "__getitems__") or "__getitems__" in vars(self.dataset))
        )


def _bound(value: Any) -> Any:
    if type(value) is dict:
        return {key: _bound(member) for key, member in value.items()}
    if type(value) is torch.Tensor and not value.requires_grad:
        return value.detach()
    if frames.is_table(value):
        return value.copy(deep=False)
    return (
        value.view()
        if type(value) in ARRAYS
        else copy.copy(value)
        if type(value) is list
        else value
    )


def _only_picture(steps: list[Pictures]) -> Pictures | None:
    if not steps:
        return None
    is_one_chain = all(step.sources is steps[0].sources for step in steps)
    if (
        not is_one_chain
        or [bool(step.transform) for step in steps].count(True) != 1
        or not steps[-1].transform
    ):
        raise NoPlan("images are compiled if one is opened and given to one transform")
    return steps[-1]
