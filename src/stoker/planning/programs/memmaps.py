"""`np.memmap` and `np.load(mmap_mode="r")`, which map each file once for a batch."""

import os.path
from typing import Any

import numpy as np

from stoker.planning.programs.conversions import numpy_dtype
from stoker.planning.programs.values import Local, Objects, Varying, atoms, refusal
from stoker.planning.refusals import NoPlan

_READ_ONLY = 'it is compiled for a file that is mapped with the mode "r"'


def memmap(
    count: int,
    filename: Any,
    dtype: Any = np.uint8,
    mode: Any = "r+",
    offset: Any = 0,
    shape: Any = None,
) -> Any:
    """`np.memmap`."""
    if type(mode) is not str or mode != "r":
        raise NoPlan(_READ_ONLY)
    sizes = shape.members if type(shape) is Local else shape
    numbers = sizes if type(sizes) is tuple else () if sizes is None else (sizes,)
    if not {int, np.int64}.issuperset(map(type, (offset, *numbers))):
        raise refusal(offset, shape)
    dtype = numpy_dtype(dtype)
    return _mapped(count, filename, lambda path: np.memmap(path, dtype, "r", offset, sizes))


def load(count: int, file: Any, mmap_mode: Any = None, allow_pickle: Any = False) -> Any:
    """`np.load`."""
    if type(mmap_mode) is not str or mmap_mode != "r" or type(allow_pickle) is not bool:
        raise NoPlan(_READ_ONLY)
    return _mapped(count, file, lambda path: np.lib.format.open_memmap(path, "r"))


def _mapped(count: int, path: Any, open_one: Any) -> Any:
    paths = atoms(path, count if isinstance(path, Varying) else 1)
    distinct = dict.fromkeys(paths)
    # Reading from a pipe could not be undone.
    if not all(isinstance(each, str | os.PathLike) and os.path.isfile(each) for each in distinct):
        raise NoPlan("it is compiled for the path of a file")
    if len(distinct) == count > 2:
        raise NoPlan("each sample maps a file of its own")
    maps = [*map({each: open_one(each) for each in distinct}.__getitem__, paths)]
    return maps[0] if len(distinct) == 1 else Objects(maps)
