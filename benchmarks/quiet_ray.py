"""Left to itself, Ray asks cloud metadata services about the machine, and reports its use."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def kept_to_loopback() -> Iterator[None]:
    """For any Ray that this process or a child starts meanwhile."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # Only this stops the asking.
        settings = {
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")),
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # A node's address is then loopback.
            "TPU_NAME": "none",
            "TPU_WORKER_ID": "0",
        }
        with (
            mock.patch.dict(os.environ, settings),
            # Ray read that variable when it was imported, which may have been earlier.
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            os.environ.pop("RAY_ADDRESS", None)
            yield
