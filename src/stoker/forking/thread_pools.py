"""Keeping the thread pools of BLAS and OpenMP to one core."""

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

import threadpoolctl
import torch

_SETTINGS = {
    "openmp": ("OMP_NUM_THREADS",),
    "openblas": ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"),
    "mkl": ("MKL_NUM_THREADS", "OMP_NUM_THREADS"),
    "blis": ("BLIS_NUM_THREADS", "OMP_NUM_THREADS"),
}


def libraries() -> list[Any]:
    """The loaded libraries that have a pool. Called before a fork, it spares the child a search."""
    return _libraries(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _libraries(modules_imported: int) -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().lib_controllers)


def limit_thread(known: list[Any]) -> None:
    """One OpenMP thread for the calling thread alone, which `torch.set_num_threads` is not."""
    torch.get_num_threads()  # torch sets its own number at a thread's first call.
    for library in known:
        if library.internal_api == "openmp":
            library.set_num_threads(1)


def limit_process() -> None:
    """One thread for torch, and for each library that the environment sets no number for."""
    torch.set_num_threads(1)
    unset = [api for api, names in _SETTINGS.items() if not any(map(os.getenv, names))]
    for library in libraries():
        if library.internal_api in unset:
            _limit(library)
    # For libraries that the dataset loads later.
    os.environ.update({_SETTINGS[api][0]: "1" for api in unset})


def _limit(library: Any) -> None:
    if library.internal_api == "openblas":
        # After a fork its setter first restarts a thread for every core, and they spin.
        with contextlib.suppress(ValueError):
            ctypes.c_int.in_dll(library.dynlib, "blas_cpu_number").value = 1
    if library.num_threads != 1:
        library.set_num_threads(1)
