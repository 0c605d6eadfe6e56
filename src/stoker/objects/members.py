"""Listing what an object holds, without running any of its code."""

import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any

import torch

from stoker._types import UserObject

#: Types that hold nothing.
ATOMS = frozenset({int, float, bool, complex, str, bytes, range, types.NoneType})
# Their objects are machinery, or data that is not reached through attributes.
_CLOSED_PACKAGES = frozenset(
    {"asyncio", "concurrent", "logging", "multiprocessing", "pathlib", "queue", "threading"}
    | {"_io", "_pytest", "io", "numpy", "pandas", "PIL", "pyarrow", "scipy", "stoker", "unittest"}
)

#: What every `torch.nn.Module` has for its hooks, apart from what it was given to hold.
_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {
    "_modules",
    "_parameters",
    "_buffers",
    "training",
}


def own_attributes(obj: UserObject) -> list[tuple[str, UserObject]]:
    """Returns an instance's attributes, less the hooks that every `torch.nn.Module` has."""
    hidden = _MODULE_FIELDS if issubclass(type(obj), torch.nn.Module) else ()
    return [(name, held) for name, held in attributes(obj) if name not in hidden]


def attributes(obj: UserObject) -> list[tuple[str, UserObject]]:
    """Returns an instance's attributes, from its dict and its slots."""
    if (slots := _slots(type(obj))) is None:  # type: ignore[arg-type]
        return []
    found: list[tuple[str, UserObject]] = []
    for getter in slots:
        try:
            value = getter.__get__(obj)
        except AttributeError:
            continue
        is_dict = getter.__name__ == "__dict__"
        found += dict.items(value) if is_dict else [(getter.__name__, value)]
    return found


def attribute_values(kind: type, objects: list[Any]) -> list[Any]:
    """Returns the attributes of many instances of one class, without their names."""
    getters = _slots(kind) or ()
    if any(getter.__name__ != "__dict__" for getter in getters):
        return [value for obj in objects for _, value in attributes(obj)]
    dicts = map(getters[0].__get__, objects) if getters else ()
    return list(itertools.chain.from_iterable(map(dict.values, dicts)))


def items(container: UserObject, most: int | None = None) -> Iterable[tuple[Any, Any]]:
    """Returns the first keys and members of a list, tuple or dict, or of a subclass."""
    if isinstance(container, dict):
        return list(itertools.islice(dict.items(container), most))
    base: Any = list if isinstance(container, list) else tuple
    return enumerate(base.__getitem__(container, slice(most)))


def is_container(obj: object) -> bool:
    """Returns whether `obj` is a list, a tuple or a dict, or of a subclass of one."""
    return issubclass(type(obj), list | tuple | dict)


def size_of(container: UserObject) -> int:
    """Returns a container's length, without calling a subclass's `__len__`."""
    base: Any = next(base for base in (list, tuple, dict) if isinstance(container, base))
    return int(base.__len__(container))


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[Any, ...] | None:
    """Returns the descriptors of a class's `__dict__` and slots, or None to skip the class."""
    package = str(kind.__module__).partition(".")[0]
    # SciPy's distributions hold a generator.
    is_closed = package in _CLOSED_PACKAGES and not kind.__module__.startswith("scipy.stats.")
    # Stoker's own datasets hold the user's transforms and datasets.
    is_closed &= not (package == "stoker" and issubclass(kind, torch.utils.data.Dataset))
    if is_closed or issubclass(kind, type | types.ModuleType):
        return None
    return tuple(
        member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if (name == "__dict__" and isinstance(member, _NATIVE))
        or (type(member) is types.MemberDescriptorType and "__slots__" in vars(base))
    )


_NATIVE = (types.GetSetDescriptorType, types.MemberDescriptorType)
