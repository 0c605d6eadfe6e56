"""Keeping the thread pools of BLAS and OpenMP to one core."""

import contextlib
import ctypes
import functools
import os
import sys

import threadpoolctl
import torch
from threadpoolctl import LibController

_SETTINGS = {
    "openmp": ("OMP_NUM_THREADS",),
    "openblas": ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"),
    "mkl": ("MKL_NUM_THREADS", "OMP_NUM_THREADS"),
    "blis": ("BLIS_NUM_THREADS", "OMP_NUM_THREADS"),
}


def libraries() -> list[LibController]:
    """Returns the loaded libraries that have a thread pool. A forked child inherits the answer."""
    return _libraries(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _libraries(modules_imported: int) -> list[LibController]:
    return list(threadpoolctl.ThreadpoolController().lib_controllers)


def limit_thread(known: list[LibController]) -> None:
    """Limits OpenMP to one thread for the calling thread alone, unlike `torch.set_num_threads`."""
    torch.get_num_threads()  # torch sets its own number at a thread's first call.
    for library in known:
        if library.internal_api == "openmp":
            library.set_num_threads(1)


def limit_process() -> None:
    """Limits torch to one thread, and each library for which the environment sets no number."""
    torch.set_num_threads(1)
    unset = [api for api, names in _SETTINGS.items() if not any(map(os.getenv, names))]
    for library in libraries():
        if library.internal_api in unset:
            _limit(library)
    # For libraries that the dataset loads later.
    os.environ.update({_SETTINGS[api][0]: "1" for api in unset})


def _limit(library: LibController) -> None:
    if library.internal_api == "openblas":
        # After a fork its setter first restarts a thread for every core, and they spin.
        with contextlib.suppress(ValueError):
            ctypes.c_int.in_dll(library.dynlib, "blas_cpu_number").value = 1
    if library.num_threads != 1:
        library.set_num_threads(1)
