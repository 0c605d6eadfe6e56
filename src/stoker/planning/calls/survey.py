"""Finding the transforms and functions that some objects can reach, without running any of them.

The search is bounded, and what it misses only runs more slowly.
"""

import functools
import itertools
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import torch

from stoker.objects.references import enclosed, nested_code, reached_methods
from stoker.planning.attributes import instance_dict, module_of
from stoker.planning.patches import dotted_names
from stoker.planning.programs.pictures import is_transform
from stoker.planning.programs.values import ATOMS
from stoker.planning.reading import is_read, is_read_module

#: The attribute in which `@stoker.cached` keeps the function that it wraps.
CACHED_MARK = "_stoker_cached"

_MAX_OBJECTS = 1024
# A longer list or dict is taken to hold like members, and only its first are looked at.
_MAX_MEMBERS = 32
_CONTAINERS = (list, tuple, dict, OrderedDict)
_MODULE_FIELDS = vars(torch.nn.Module()).keys() - {"_modules"}


class Survey:
    """What calling or indexing the `roots` may come to use."""

    def __init__(self, roots: Iterable[Any]) -> None:
        #: torchvision's transforms, each `Compose` before its members.
        self.transforms: list[Any] = []
        self.functions: list[types.FunctionType] = []
        #: The names of all the functions that it met, and the globals and attributes in these.
        self.names: set[str] = set()
        #: Whether any of it has or makes one of Pillow's images.
        self.uses_pillow = False
        self._seen: dict[int, Any] = {}
        waiting = deque(roots)
        while waiting and len(self._seen) < _MAX_OBJECTS:
            value = waiting.popleft()
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._referents(value)

    @property
    def objects(self) -> list[Any]:
        """All that the search met, apart from numbers and text, in the order of meeting."""
        return list(self._seen.values())

    def reaches(self, value: object) -> bool:
        """Returns whether the search met this very object."""
        return id(value) in self._seen

    def _referents(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in _CONTAINERS:
            members = value if kind in (list, tuple) else value.values()
            return members if len(value) <= _MAX_MEMBERS else itertools.islice(members, 2)
        if kind is types.FunctionType:
            if (inner := cached_function(value)) is not None:
                return (inner,)
            self.uses_pillow |= str(value.__module__).startswith("PIL.")
            self.names.add(value.__name__)
            return self._read(value) if is_read(value) else ()
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if issubclass(kind, type):
            return _methods(value)
        package = module_of(value).partition(".")[0]
        self.uses_pillow |= package == "PIL" or kind.__name__ == "ToPILImage"
        if is_transform(value):
            self.transforms.append(value)
        if not is_read_module(module_of(value)) and kind is not torch.nn.ModuleList:
            return ()
        fields = instance_dict(value)
        return kind, *(fields[name] for name in fields if name not in _MODULE_FIELDS)

    def _read(self, function: types.FunctionType) -> list[Any]:
        """Records a function, and returns the objects that it names or encloses."""
        self.functions.append(function)
        found = [value for _, value in enclosed(function)]
        for is_global, names in dotted_names(function.__code__):
            self.names.update(names)
            if not is_global or names[0] not in function.__globals__:
                continue
            value = function.__globals__[names[0]]
            for name in names[1:]:
                if type(value) is types.ModuleType:
                    value = vars(value).get(name)
            found.append(value)
        if not str(function.__module__).startswith("torchvision.transforms."):
            names_used = {name for code in nested_code(function.__code__) for name in code.co_names}
            self.uses_pillow |= not names_used.isdisjoint(
                ("PIL", "Image", "to_pil_image", "convert")
            )
        return found


def cached_function(value: Any) -> Any:
    """Returns the function that a `@stoker.cached` wrapper calls, and for anything else None."""
    fields = vars(value) if type(value) is types.FunctionType else {}
    # Another decorator's `functools.wraps` copies the mark.
    return fields.get(CACHED_MARK) if fields.get(CACHED_MARK) is fields.get("__wrapped__") else None


def _methods(kind: type) -> list[types.FunctionType]:
    return reached_methods(
        tuple(base for base in kind.__mro__ if is_read_module(str(base.__module__)))
    )
