"""Building kernels with Numba: on first use, once a machine, and for fixed types.

Kernels allocate nothing and index flat arrays with unsigned numbers. That keeps reference counts
and checks for negative indices out of their loops, which can then be vectorised.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba import types

from stoker.forking.hooks import no_fork

u: Any = numba.uint64
INT, FLOAT = types.int64, types.float64

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_building = threading.Lock()


def reads(dtype: str, ndim: int = 1) -> Any:
    return types.Array(getattr(types, dtype), ndim, "C", readonly=True)


def writes(dtype: str, ndim: int = 1) -> Any:
    return types.Array(getattr(types, dtype), ndim, "C")


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call. Numba notices a change only in the kernel's own file."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def subroutine(function: Callable[..., Any]) -> Any:
    """Like `helper`, for a function with loops. It is not inlined, which spares compiling time."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


class Kernel:
    def __init__(self, function: Callable[..., None], *arguments: Any) -> None:
        self._function = function
        self._signature = types.void(*arguments)
        self.built: Any = None

    def __call__(self, *arguments: Any) -> None:
        (self.built or self._build())(*arguments)

    def _build(self) -> Any:
        with no_fork(), _building:
            if self.built is None:
                dispatcher = numba.njit(self._function, **_OPTIONS)
                # Numba's cache does not record whether bounds are checked.
                if not numba.config.BOUNDSCHECK:
                    # With nowhere to write, every process compiles for itself.
                    with contextlib.suppress(RuntimeError):
                        dispatcher.enable_caching()
                    _load_without_the_compiler(dispatcher)
                with _one_process_at_a_time(dispatcher.stats.cache_path):
                    dispatcher.compile(self._signature)
                dispatcher.disable_compile()
                self.built = dispatcher
        return self.built


def kernel(*arguments: Any) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, *arguments)


def _load_without_the_compiler(dispatcher: Any) -> None:
    """Numba imports its whole library to load a cached function, which takes 0.3 s.

    Kernels call none of it. If Numba's private names have moved, this is only slower.
    """
    cache = getattr(dispatcher, "_cache", None)
    if cache is not None and hasattr(cache, "_load_overload"):

        def load(signature: Any, context: Any) -> Any:
            with contextlib.suppress(Exception):
                return cache._load_overload(signature, context)

        cache.load_overload = load


@contextlib.contextmanager
def _one_process_at_a_time(folder: str | None) -> Iterator[None]:
    """Ranks that start together wait for the first to compile, and then load its work."""
    with contextlib.ExitStack() as stack:
        if folder is not None and sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                lock = stack.enter_context(Path(folder, "stoker.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield
