"""A quicker `np.load` for a plain `.npy` file, whose header NumPy takes long to parse."""

import functools
import io
import math
import os
import pathlib
import re
import stat
from typing import Any

import numpy as np

from stoker.planning.calls.dispatch import DECLINED

# The header that NumPy writes in format 1.0 for little-endian numbers in C order.
_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '(\|[biu]1|<[iuf][248]|<c8|<c16)', 'fortran_order': False, "
    rb"'shape': \(([1-9]\d*,|[1-9]\d*(?:, [1-9]\d*){1,7})\), \} *\n",
    re.DOTALL,
)
_MAX_HEADER_BYTES = 256
# The signature, the version and the header's length.
_PREFIX_BYTES = 10
_PATHS = (str, pathlib.PosixPath, pathlib.WindowsPath)


def load(*arguments: Any, **keywords: Any) -> Any:
    """The rule for `np.load(path)`. It declines any other file, and whatever NumPy would refuse."""
    allows_pickle = keywords.pop("allow_pickle", False)
    if len(arguments) != 1 or keywords or type(allows_pickle) is not bool:
        return DECLINED
    (path,) = arguments
    try:
        # Reading from a pipe could not be undone.
        if type(path) not in _PATHS or not stat.S_ISREG((status := os.stat(path)).st_mode):
            return DECLINED
        with open(path, "rb", buffering=0) as file:
            return _read(file, status.st_size)
    except (OSError, ValueError):
        return DECLINED


def _read(file: io.FileIO, file_bytes: int) -> Any:
    header = _HEADER.match(file.read(_MAX_HEADER_BYTES))
    if header is None or _PREFIX_BYTES + int.from_bytes(header[1], "little") != header.end():
        return DECLINED
    dtype = np.dtype(header[2].decode())
    shape = tuple(map(int, header[3].rstrip(b",").split(b",")))
    count = math.prod(shape)
    if header.end() + count * dtype.itemsize > file_bytes:
        return DECLINED
    array = np.empty(count, dtype).reshape(shape) if _loads_views() else np.empty(shape, dtype)
    file.seek(header.end())
    return array if file.readinto(array) == array.nbytes else DECLINED  # type: ignore[arg-type]


@functools.cache
def _loads_views() -> bool:
    """Returns whether the installed NumPy loads an array as a view of a flat one."""
    file = io.BytesIO()
    np.lib.format.write_array(file, np.zeros((2, 2)))
    file.seek(0)
    return not np.lib.format.read_array(file).flags.owndata
