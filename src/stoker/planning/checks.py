"""The check that the packages which the image kernels need are installed."""

import importlib

from stoker.planning.refusals import NoPlan


def require_vision() -> None:
    for package in ("numba", "simplejpeg"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise NoPlan(
                f"{package} is needed: install Stoker's [vision] extra ({error})"
            ) from None
