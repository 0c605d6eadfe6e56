"""Sizes of memory as text, such as `"8GB"`."""

import re

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


def parse_size(cache: object) -> int:
    """Returns the bytes that a value of `cache=` means, or raises an error that shows it."""
    if type(cache) is int and cache >= 0:
        return cache
    if isinstance(cache, bool) or not isinstance(cache, int | str):
        raise TypeError(f"cache should be a number of bytes or a size like '8GB', not {cache!r}")
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]I?|)B?", str(cache).strip().upper())
    if match is None:
        raise ValueError(f"cache should be a number of bytes or a size like '8GB', not {cache!r}")
    return int(float(match[1]) * _UNITS[match[2]])
