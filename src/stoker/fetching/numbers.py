"""Reading Python's lists of numbers into an array, several times faster than torch does."""

import marshal
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Version 2 of marshal's format writes a list as 5 bytes and then its items: an exact int of 32 bits
# as "i" and 4 bytes, and an exact float as "g" and 8. So one pass in C checks types and copies.
_RECORDS = {
    int: (ord("i"), np.dtype([("tag", "u1"), ("value", "<i4")]), np.int64),
    float: (ord("g"), np.dtype([("tag", "u1"), ("value", "<f8")]), np.float64),
}


def read_numbers(rows: Sequence[Any]) -> NDArray[Any] | None:
    """Returns the rows end to end if they are lists or tuples of only ints or only floats."""
    if not {list, tuple}.issuperset(map(type, rows)):
        return None
    first = next((row[0] for row in rows if row), None)
    if type(first) not in _RECORDS:
        return None
    tag, record, dtype = _RECORDS[type(first)]
    try:
        raw = b"".join([marshal.dumps(row, 2)[5:] for row in rows])
    except ValueError:
        return None
    if len(raw) != sum(map(len, rows)) * record.itemsize:
        return None
    # If each record so far was of this kind, the next tag is where it is looked for.
    records = np.frombuffer(raw, record)
    return records["value"].astype(dtype) if (records["tag"] == tag).all() else None
