"""Stoker's own options: their checks, and their values for a loader of any class."""

import operator
from typing import Any

_DEFAULTS = {"seed": None, "optimize": True, "cache": 0, "skip_errors": 0}


def option(loader: Any, name: str) -> Any:
    return getattr(loader, name, _DEFAULTS[name])


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} should be an integer, but got {name}={value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} should be at least {least}, but got {name}={value!r}")
    return operator.index(value)
