"""The check that the packages which image plans need are installed."""

import importlib

from stoker.planning.source import NoPlan


def require_vision() -> None:
    for package in ("numba", "simplejpeg"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise NoPlan(
                f"{package} is needed: install Stoker's [vision] extra ({error})"
            ) from None
