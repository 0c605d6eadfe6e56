"""What a bug report needs to say about the machine and the installed packages."""

import contextlib
import importlib.metadata
import platform

from stoker import __version__
from stoker._types import AnyLoader
from stoker.loader.extension import has_memfd, read_config

_PACKAGES = ("torch", "numpy", "torchvision", "pillow", "numba", "simplejpeg", "pandas")


def describe(loader: AnyLoader) -> dict[str, str]:
    """Returns the versions, and how `loader` would start its workers and receive their batches."""
    found = {"python": platform.python_version(), "platform": platform.platform()}
    found["stoker"] = __version__
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    config = read_config(loader)
    found["start method"] = "threads" if config.has_thread_context else config.start_method
    found["transport"] = "memfd" if has_memfd() else "shared_memory"
    return found
