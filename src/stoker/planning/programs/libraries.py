"""The functions and methods of torch, NumPy and pandas that a compiled `__getitem__` bypasses."""

import dis
import functools
import sys
import types

import torch

from stoker.objects.references import nested_code
from stoker.planning.patches import Attribute, LibraryCode, combined, library_code
from stoker.planning.programs import calls

# For each of the compiled operators, the methods of a tensor that it can call.
_OPERATORS = tuple(
    f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r")
)
_NUMBERS = {"int": "__int__", "float": "__float__", "len": "__len__"}
_INDEXING = {"BINARY_SUBSCR", "BINARY_SLICE"}
_PANDAS = ("iloc", "loc", "values", "to_numpy", "drop")


def bypassed_by(code: types.CodeType) -> LibraryCode:
    """Raises `NoPlan` if any of them has been replaced."""
    return library_code(_roots(code))


def of_indexing() -> LibraryCode:
    """What reads a row of a tensor that is itself the dataset."""
    return library_code(((torch.Tensor, "__getitem__"),))


def of_pandas() -> LibraryCode:
    """What reads a row, a column or a value of a DataFrame or a Series."""
    pandas = sys.modules["pandas"]
    tables = (pandas.DataFrame, pandas.Series)
    roots = [(kind, name) for kind in tables for name in ("__getitem__", "__getattr__", *_PANDAS)]
    code = library_code(tuple(roots))
    return combined(code, library_code(tuple((kind, "__getitem__") for kind in _indexers())))


@functools.cache
def _indexers() -> tuple[type, type]:
    frame = sys.modules["pandas"].DataFrame()
    return type(frame.iloc), type(frame.loc)


@functools.lru_cache(maxsize=256)
def _roots(code: types.CodeType) -> tuple[Attribute, ...]:
    names = {name for each in nested_code(code) for name in each.co_names}
    steps = {step.opname for each in nested_code(code) for step in dis.get_instructions(each)}
    has_arithmetic = any(step.startswith(("BINARY_", "INPLACE_")) for step in steps - _INDEXING)
    methods = [name for name in calls.METHODS if name in names and hasattr(torch.Tensor, name)]
    methods += [method for name, method in _NUMBERS.items() if name in names]
    methods += ["__getitem__", *(_OPERATORS if has_arithmetic else ())]
    roots: list[Attribute] = [(torch.Tensor, name) for name in methods]
    # The compiled operations call some of these themselves, whatever the method calls.
    roots += [place for place in calls.FUNCTIONS_AT if place[1] in names | calls.USED_FUNCTIONS]
    if pillow := sys.modules.get("PIL.Image"):
        roots += [(pillow, name) for name in calls.PILLOW if any(name in each for each in names)]
    return tuple(roots)
