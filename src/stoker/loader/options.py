"""Stoker's own options: their checks, and their values for a loader of any class."""

import functools
import operator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from stoker.execution.protocol import RemoteBackend

Loader = TypeVar("Loader", bound=DataLoader[Any])

DEFAULTS = {"seed": None, "optimize": True, "cache": 0}
DEFAULTS |= {"skip_errors": 0, "concurrency": 1, "device": None, "executor": None}
#: Where `install` leaves its options on a loader that is not ours.
INSTALLED = "_stoker_options"


def option(loader: Any, name: str) -> Any:
    """Another library's loader may mean something else by an attribute such as `device`."""
    if (installed := getattr(loader, "__dict__", {}).get(INSTALLED)) is not None:
        return installed.get(name, DEFAULTS[name])
    return getattr(loader, name, DEFAULTS[name])


def with_workers(loader: Loader, workers: int) -> Loader:
    """The loader's options as they are now, but for the number of workers."""
    twin: Loader = object.__new__(_without_finaliser(type(loader)))  # type: ignore[arg-type]
    changes = {"num_workers": workers, "_iterator": None, "_engine": None}
    vars(twin).update(vars(loader), prefetch_factor=loader.prefetch_factor or 2, **changes)
    return twin


@functools.lru_cache(maxsize=64)
def _without_finaliser(kind: type) -> type:
    has_one = hasattr(kind, "__del__")
    return type(kind.__name__, (kind,), {"__del__": lambda self: None}) if has_one else kind


def check_executor(executor: object, workers: object, cache_bytes: int) -> None:
    if not isinstance(executor, RemoteBackend):
        raise TypeError(
            "executor should be a stoker.integrations.ray.RayExecutor(), but got "
            f"executor={executor!r}"
        )
    if workers in (0, "auto"):
        raise ValueError(f"executor= needs a number of workers, but got num_workers={workers!r}")
    if cache_bytes:
        raise ValueError(
            "cache= is memory that the workers of one machine share, so it cannot go with "
            "executor=. Leave one of them out."
        )


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} should be an integer, but got {name}={value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} should be at least {least}, but got {name}={value!r}")
    return operator.index(value)
