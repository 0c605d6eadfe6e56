"""Checking a loader's options, and reading them into a `LoaderConfig`."""

import operator
from typing import Any

from stoker import _torch
from stoker._types import AnyLoader, UserObject
from stoker.config import LoaderConfig
from stoker.execution.protocol import RemoteBackend
from stoker.loader.compatibility import starts_threads

#: The keywords that Stoker adds to torch's, with their defaults.
DEFAULTS: dict[str, Any] = {
    "seed": None,
    "optimize": True,
    "cache": 0,
    "skip_errors": 0,
    "concurrency": 1,
    "device": None,
    "executor": None,
}
#: The attribute in which `install` leaves those options on a loader that is not Stoker's.
INSTALLED = "_stoker_options"


def read_config(loader: AnyLoader) -> LoaderConfig:
    """Returns the options that a loader of any class has now."""
    return LoaderConfig(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        batch_size=loader.batch_size,
        batch_sampler=loader.batch_sampler,
        index_sampler=_torch.index_sampler(loader),
        batched=_torch.is_batched(loader),
        drop_last=loader.drop_last,
        generator=loader.generator,
        reported_length=_torch.reported_length(loader),
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor or 0,
        persistent_workers=loader.persistent_workers,
        in_order=getattr(loader, "in_order", True),  # torch has it only since 2.6.
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        has_thread_context=starts_threads(loader.multiprocessing_context),
        pin_memory=loader.pin_memory,
        pin_memory_device=loader.pin_memory_device,
        **own_options(loader),
    )


def own_options(loader: AnyLoader) -> dict[str, Any]:
    """Returns a loader's value for each of Stoker's own keywords."""
    # Another library's loader may mean something else by an attribute such as `device`.
    if (installed := vars(loader).get(INSTALLED)) is not None:
        return {**DEFAULTS, **installed}
    return {name: getattr(loader, name, default) for name, default in DEFAULTS.items()}


def check_executor(executor: object, workers: object, cache_bytes: int) -> None:
    """Raises an error if `executor=` is of the wrong type, or cannot go with these options."""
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


def whole_number(name: str, value: UserObject, minimum: int | None = None) -> int:
    """Returns an argument as an int, or raises an error that names it."""
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} should be an integer, but got {name}={value!r}")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} should be at least {minimum}, but got {name}={value!r}")
    return operator.index(value)
