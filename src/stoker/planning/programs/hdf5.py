"""HDF5: opening a file, finding an array in it, and reading a batch's rows."""

import sys
from typing import Any

import numpy as np

from stoker.fetching.stacking import TORCH_DTYPES
from stoker.planning.patches import library_code
from stoker.planning.programs.indexing import is_fixed, parts_of, positions
from stoker.planning.programs.values import ATOMS, Arrays
from stoker.planning.refusals import NoPlan, within

# Fewer rows are read sooner one by one than as a selection.
_MIN_SELECTED = 64


def handles(value: Any) -> bool:
    """Returns whether a value is one of h5py's files, groups or arrays."""
    h5py = sys.modules.get("h5py")
    return h5py is not None and type(value) in (h5py.File, h5py.Group, h5py.Dataset)


def is_file_class(value: Any) -> bool:
    """Returns whether a value is `h5py.File`."""
    return "h5py" in sys.modules and value is sys.modules["h5py"].File


def open_file(count: int, path: Any, /, mode: Any = "r") -> Any:
    """Opens a file that all the samples would open, to read it."""
    if type(path) not in ATOMS or type(mode) is not str or mode != "r":
        raise NoPlan("it is compiled for one file that is only read")
    library_code(((sys.modules["h5py"], "File"),))
    return sys.modules["h5py"].File(path, mode)


def close(count: int, file: Any) -> None:
    """Ends the `with` block of a file that `open_file` gave."""
    file.close()


def subscript(count: int, container: Any, key: Any) -> Any:
    """Returns a member of a group, or each sample's row of an array."""
    library_code(((type(container), "__getitem__"),))
    if type(container) is not sys.modules["h5py"].Dataset:
        if type(key) is not str:
            raise NoPlan("a member of an HDF5 group is compiled if it has a fixed name")
        return container[key]
    first, *rest = parts_of(key)
    if container.dtype not in TORCH_DTYPES:
        raise NoPlan(f"an HDF5 array of {container.dtype} is not gathered")
    if not all(type(each) in (int, slice) and is_fixed(each) for each in rest):
        raise NoPlan("only a fixed int or slice is compiled after the first index")
    places = positions(first)
    if len(places) < _MIN_SELECTED:
        return Arrays(np.array([container[(place, *rest)] for place in places.tolist()]))
    # HDF5 selects rows only in increasing order, and each once.
    rows, order = np.unique(within(places, len(container)), return_inverse=True)
    return Arrays(container[(rows, *rest)].take(order, 0))
