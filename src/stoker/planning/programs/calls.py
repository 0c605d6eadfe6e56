"""The table of functions and methods that are compiled. Each takes the batch's size first."""

import functools
import inspect
import os.path
import pathlib
import sys
from types import FunctionType
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker.planning.patches import Attribute, is_original_at
from stoker.planning.programs import (
    arithmetic,
    conversions,
    extensions,
    fillings,
    frames,
    hdf5,
    indexing,
    memmaps,
    pictures,
    sequences,
    text,
)
from stoker.planning.programs.sequences import over_numbers
from stoker.planning.programs.values import (
    ATOMS,
    Arrays,
    DictView,
    Ints,
    Local,
    Objects,
    Operation,
    Ragged,
    Tensors,
    Varying,
    atoms,
    each,
    refusal,
)
from stoker.planning.refusals import NoPlan


def length(count: int, value: Any, /) -> int | Ints:
    if type(value) in (Objects, Ragged):
        return sequences.lengths(value, count)
    if type(value) is Local:
        return len(value.members)
    if type(value) in (Tensors, Arrays):
        return int(value.stack.shape[1])
    if type(value) in (*indexing.CONTAINERS, *indexing.ARRAYS, torch.Tensor) or frames.is_table(
        value
    ):
        return len(value)
    raise refusal(value)


def _range(count: int, *arguments: Any) -> range:
    if set(map(type, arguments)) != {int}:
        raise NoPlan("a range may differ between samples")
    return range(*arguments)


def is_instance(count: int, value: Any, wanted: Any, /) -> bool:
    classes = wanted.members if type(wanted) is Local else wanted
    classes = classes if type(classes) is tuple else (classes,)
    if type(value) in (Ints, Ragged):
        kinds = {value.kind}
    elif type(value) is Local and value.first is None and value.members is not None:
        kinds = {type(value.members)}
    elif type(value) is Tensors:
        kinds = {torch.Tensor}
    else:
        kinds = set(map(type, each(value, count)))
    # Another class could have its own `__instancecheck__`, and another object its own `__class__`.
    is_plain = all(type(kind) is type or kind is torch.Tensor for kind in classes)
    if not is_plain or not kinds <= {*ATOMS, *indexing.CONTAINERS, np.ndarray, torch.Tensor}:
        raise refusal(value)
    if len(answers := {issubclass(kind, classes) for kind in kinds}) > 1:
        raise NoPlan("it differs between samples")
    return answers.pop()


def append(count: int, holder: Any, value: Any, /) -> None:
    if type(holder) is not Local or type(holder.members) is not list:
        raise NoPlan("it changes something outside the method")
    holder.members.append(value)


def _is_tensor(count: int, value: Any, /) -> bool:
    if type(value) not in (Ints, Arrays, Tensors, Ragged):
        raise refusal(value)
    return type(value) is Tensors or sequences.kind_of(value) is torch.Tensor


def pop(count: int, holder: Any, key: Any, /, *default: Any) -> Any:
    if type(holder) is not Local or type(holder.members) is not dict or type(key) is not str:
        raise NoPlan("it changes something outside the method")
    return holder.members.pop(key, *default)


def new_dict(count: int, source: Any, /) -> Local:
    return Local(dict(_members_of_dict(source)))


def _members_of_dict(value: Any) -> dict[Any, Any]:
    """Returns the items of each sample's dict, if they all have the same keys in one order."""
    members = value.members if type(value) is Local else value
    if type(members) is dict:
        return members
    if sequences.kind_of(value) is not dict or len(set(map(tuple, value.items))) > 1:
        raise refusal(value)
    keys = atoms(Objects(list(value.items[0])), 0)
    return {key: Objects([item[key] for item in value.items]) for key in keys}


def _copy(count: int, value: Any) -> Any:
    """`copy`, of a list, a dict or an array."""
    if sequences.kind_of(value) is dict and getattr(value, "first", None) is None:
        return new_dict(count, value)
    if type(value) is not Local and sequences.kind_of(value) is list:
        return sequences.copied_list(count, value)
    return over_numbers(_only(_ARRAY, conversions.copy))(count, value)


def _view(name: str) -> Operation:
    def view(count: int, value: Any) -> DictView:
        return DictView(_members_of_dict(value), name, is_local=type(value) is Local)

    return view


def _only(kinds: tuple[type, ...], operation: Operation) -> Operation:
    def apply(count: int, value: Any, *arguments: Any, **keywords: Any) -> Any:
        if type(value := conversions.stacked(value)) not in kinds:
            raise refusal(value)
        return operation(count, value, *arguments, **keywords)

    return apply


_FILLINGS = {"zeros": 0, "ones": 1, "full": None}
_PATH_FUNCTIONS = ("join", "basename", "dirname", "split", "splitext")
_CASTS = ("float", "double", "half", "bfloat16", "long", "int", "short", "bool")

#: By where each function is defined.
FUNCTIONS_AT: dict[Attribute, Operation] = {
    (torch, "tensor"): over_numbers(conversions.new_tensor),
    (torch, "as_tensor"): over_numbers(conversions.tensor),
    (torch, "from_numpy"): over_numbers(conversions.from_numpy),
    **{
        (torch, name): over_numbers(conversions.typed_tensor(dtype), has_dtype=True)
        for name, dtype in conversions.TYPED_TENSORS.items()
    },
    (np, "array"): over_numbers(conversions.array),
    (np, "asarray"): over_numbers(conversions.array),
    **{(torch, name): fillings.filled(value) for name, value in _FILLINGS.items()},
    **{(torch, f"{name}_like"): fillings.filled_like(value) for name, value in _FILLINGS.items()},
    (torch, "cat"): fillings.concatenation(torch.Tensor),
    (np, "concatenate"): fillings.concatenation(np.ndarray),
    (torch.nn.functional, "pad"): fillings.pad,
    (np, "transpose"): _only((Arrays,), conversions.transpose),
    (np, "memmap"): memmaps.memmap,
    (np, "load"): memmaps.load,
    (torch, "is_tensor"): _is_tensor,
    **{(os.path, name): text.on_atoms(getattr(os.path, name)) for name in _PATH_FUNCTIONS},
    (pathlib, "Path"): text.on_atoms(pathlib.Path),
}
#: Those that the operations call themselves.
USED_FUNCTIONS = frozenset({"tensor", "from_numpy", "array", "asarray"})

_FUNCTIONS: list[tuple[Any, Operation]] = [
    # One that was replaced before this module was imported is never compiled.
    *((getattr(*at), operation) for at, operation in FUNCTIONS_AT.items() if is_original_at(*at)),
    *((kind, conversions.python_number(kind)) for kind in (int, float, str)),
    (min, lambda count, *arguments: arithmetic.clamp(min, list(arguments), count)),
    (max, lambda count, *arguments: arithmetic.clamp(max, list(arguments), count)),
    (len, length),
    (dict, new_dict),
    (range, _range),
    (isinstance, is_instance),
    (open, pictures.open_file),
]
# By identity, so that looking a function up runs no code of its own.
FUNCTIONS = {id(function): operation for function, operation in _FUNCTIONS}
PILLOW: dict[str, Operation] = {"open": pictures.open_image, "fromarray": pictures.from_array}

_DATA = {*indexing.CONTAINERS, *indexing.ARRAYS, torch.Tensor}
_TENSOR = (Tensors,)
_ARRAY = (Arrays,)
_BOTH = (Tensors, Arrays)
_ELEMENTWISE_METHODS = {
    **{name: _only(_TENSOR, conversions.cast_to(getattr(torch, name))) for name in _CASTS},
    "to": _only(_TENSOR, conversions.cast),
    "type": _only(_TENSOR, conversions.cast),
    "astype": _only(_ARRAY, conversions.astype),
    "clone": _only(_TENSOR, conversions.copy),
    "detach": _only(_TENSOR, conversions.copy),
}
METHODS: dict[str, Operation] = {
    **{name: over_numbers(method) for name, method in _ELEMENTWISE_METHODS.items()},
    **{
        name: sequences.reshaping(name)
        for name in ("view", "reshape", "flatten", "squeeze", "unsqueeze")
    },
    "permute": _only(_TENSOR, conversions.permute),
    "transpose": _only(_ARRAY, conversions.transpose),
    "numpy": _only(_TENSOR, conversions.to_numpy),
    "item": _only(_BOTH, conversions.item),
    "copy": _copy,
    "size": sequences.size,
    "tolist": sequences.to_list,
    "pop": pop,
    **{name: _view(name) for name in ("items", "keys", "values")},
    "to_numpy": frames.to_numpy,
    "drop": frames.drop,
    "convert": pictures.convert,
    "append": append,
    **{name: text.on_atoms(getattr(str, name)) for name in text.STRING_METHODS},
    "get": text.get,
    "index": text.index,
}
#: The keywords of the operations that take any but `dtype`.
KEYWORDS: dict[Operation, tuple[str, ...]] = {
    pictures.from_array: ("mode",),
    frames.drop: ("labels", "columns", "axis"),
    hdf5.open_file: ("mode",),
    memmaps.memmap: ("filename", "dtype", "mode", "offset", "shape"),
    memmaps.load: ("mmap_mode", "allow_pickle"),
    fillings.pad: ("pad", "mode", "value"),
    FUNCTIONS_AT[torch, "cat"]: ("dim",),
}
#: The operations whose tensor shares its memory with nothing.
ALLOCATING = {
    METHODS["clone"],
    *(FUNCTIONS_AT[torch, name] for name in ("tensor", "cat", *_FILLINGS)),
    *(FUNCTIONS_AT[torch, f"{name}_like"] for name in _FILLINGS),
}


def has_compiled_methods(value: Any) -> bool:
    """Whether a method of `value` is looked up in `METHODS`, and not on the value itself."""
    is_data = type(value) in ATOMS or type(value) in _DATA
    return is_data or isinstance(value, Varying) or frames.is_table(value)


def method_for(name: str) -> Operation:
    """Returns the operation for a method. Raises `NoPlan` if there is none."""
    if name not in METHODS:
        raise NoPlan(f"Stoker has no batched version of .{name}()")
    return METHODS[name]


def operation_for(function: Any) -> Operation | None:
    """Returns the operation for a function, if there is one."""
    if found := FUNCTIONS.get(id(function)):
        return found
    pillow = sys.modules.get("PIL.Image")
    is_pillows = pillow and type(function) is FunctionType and function.__globals__ is vars(pillow)
    if is_pillows and function.__name__ in PILLOW:
        return PILLOW[function.__name__]
    if _torch.is_visions_fromarray(function):
        return pictures.from_array
    if pictures.is_image_reader(function):
        return _reader_for(function)
    if hdf5.is_file_class(function):
        return hdf5.open_file
    if pictures.is_transform(function):
        return lambda count, *arguments: pictures.transformed(function, list(arguments))
    return extensions.rule_for(function)


@functools.cache
def _reader_for(function: Any) -> Operation:
    """Returns the operation for one of the functions with which torchvision reads an image."""
    default = inspect.signature(function).parameters["mode"].default

    def read(count: int, path: Any, /, mode: Any = default) -> Any:
        return pictures.read_image(function, count, path, mode)

    KEYWORDS[read] = ("mode",)
    return read
