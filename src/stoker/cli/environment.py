"""What a bug report needs to say about the machine and the installed packages."""

import contextlib
import importlib.metadata
import platform
from typing import Any

from torch.utils.data import DataLoader

from stoker.loader.compatibility import has_thread_workers
from stoker.runtime.execution_plan import start_method
from stoker.transport.segments import has_memfd

_PACKAGES = ("stoker", "torch", "numpy", "torchvision", "pillow", "numba", "simplejpeg", "pandas")


def describe(loader: DataLoader[Any]) -> dict[str, str]:
    """The versions, and how `loader` would start its workers and receive their batches."""
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    found["start method"] = "threads" if has_thread_workers(loader) else start_method(loader)
    found["transport"] = "memfd" if has_memfd() else "shared_memory"
    return found
