"""The table of functions and methods that are compiled. Each takes the batch's size first."""

import os.path
import pathlib
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch

from stoker.planning.patches import Attribute, is_original_at
from stoker.planning.programs import arithmetic, conversions, frames, indexing, pictures
from stoker.planning.programs.values import (
    Arrays,
    DictView,
    Local,
    Objects,
    Tensors,
    Varying,
    atoms,
    refusal,
)
from stoker.planning.source import NoPlan

Operation = Callable[..., Any]


def _on_atoms(function: Callable[..., Any]) -> Operation:
    def apply(count: int, *arguments: Any) -> Any:
        if not any(isinstance(argument, Varying) for argument in arguments):
            return function(*(atoms(argument, 1)[0] for argument in arguments))
        return Objects(list(map(function, *(atoms(argument, count) for argument in arguments))))

    return apply


def _length(count: int, value: Any, /) -> int:
    if type(value) in (Tensors, Arrays):
        return int(value.stack.shape[1])
    if type(value) in (*indexing.CONTAINERS, *indexing.ARRAYS, torch.Tensor) or frames.is_table(
        value
    ):
        return len(value)
    raise refusal(value)


def _is_tensor(count: int, value: Any, /) -> bool:
    if type(value) is Objects or not isinstance(value, Varying):
        raise refusal(value)
    return type(value) is Tensors


def _view(name: str) -> Operation:
    def view(count: int, value: Any) -> DictView:
        members = value.members if type(value) is Local else value
        if type(members) is not dict:
            raise refusal(value)
        items = getattr(members, name)()
        return DictView([Local(pair) for pair in items] if name == "items" else list(items))

    return view


def _only(kinds: tuple[type, ...], operation: Operation) -> Operation:
    def apply(count: int, value: Any, *arguments: Any, **keywords: Any) -> Any:
        if type(value := conversions.stacked(value)) not in kinds:
            raise refusal(value)
        return operation(count, value, *arguments, **keywords)

    return apply


_TYPED = {
    "Tensor": None,
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "LongTensor": torch.int64,
    "IntTensor": torch.int32,
}
_CASTS = ("float", "double", "half", "bfloat16", "long", "int", "short", "bool")

#: By where each function is defined.
FUNCTIONS_AT: dict[Attribute, Operation] = {
    (torch, "tensor"): conversions.new_tensor,
    (torch, "as_tensor"): conversions.tensor,
    (torch, "from_numpy"): conversions.from_numpy,
    **{(torch, name): conversions.typed_tensor(dtype) for name, dtype in _TYPED.items()},
    (np, "array"): conversions.array,
    (np, "asarray"): conversions.array,
    (torch, "is_tensor"): _is_tensor,
    (os.path, "join"): _on_atoms(os.path.join),
    (pathlib, "Path"): _on_atoms(pathlib.Path),
}
#: Those that the operations call themselves.
USED_FUNCTIONS = frozenset({"tensor", "from_numpy", "array", "asarray"})

_FUNCTIONS: list[tuple[Any, Operation]] = [
    # One that was replaced before this module was imported is never compiled.
    *((getattr(*at), operation) for at, operation in FUNCTIONS_AT.items() if is_original_at(*at)),
    *((kind, conversions.python_number(kind)) for kind in (int, float, str)),
    (min, lambda count, *arguments: arithmetic.clamp(min, list(arguments), count)),
    (max, lambda count, *arguments: arithmetic.clamp(max, list(arguments), count)),
    (len, _length),
]
# By identity, so that looking a function up runs no code of its own.
FUNCTIONS = {id(function): operation for function, operation in _FUNCTIONS}
PILLOW: dict[str, Operation] = {"open": pictures.open_image, "fromarray": pictures.from_array}

_TENSOR = (Tensors,)
_ARRAY = (Arrays,)
_BOTH = (Tensors, Arrays)
METHODS: dict[str, Operation] = {
    **{name: _only(_TENSOR, conversions.cast_to(getattr(torch, name))) for name in _CASTS},
    "to": _only(_TENSOR, conversions.cast),
    "type": _only(_TENSOR, conversions.cast),
    "astype": _only(_ARRAY, conversions.astype),
    **{
        name: _only(_BOTH, conversions.reshaping(name))
        for name in ("view", "reshape", "flatten", "squeeze", "unsqueeze")
    },
    "permute": _only(_TENSOR, conversions.permute),
    "item": _only(_BOTH, conversions.item),
    "clone": _only(_TENSOR, conversions.copy),
    "detach": _only(_TENSOR, conversions.copy),
    "copy": _only(_ARRAY, conversions.copy),
    **{name: _view(name) for name in ("items", "keys", "values")},
    "to_numpy": frames.to_numpy,
    "convert": pictures.convert,
}


def operation_for(function: Any) -> Operation:
    if found := FUNCTIONS.get(id(function)):
        return found
    pillow = sys.modules.get("PIL.Image")
    is_pillows = pillow and type(function) is FunctionType and function.__globals__ is vars(pillow)
    if is_pillows and function.__name__ in PILLOW:
        return PILLOW[function.__name__]
    if pictures.is_transform(function):
        return lambda count, *arguments: pictures.transformed(function, list(arguments))
    raise NoPlan("it is not a known function")
