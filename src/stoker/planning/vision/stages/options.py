"""Reading a transform's options. Each function raises `NoPlan` for a value that is not fused."""

import math
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import packed_pixel

# In the order of the kernels' constants.
_METHODS = ("nearest", "bilinear", "bicubic", "lanczos")


def is_v2(transform: Any) -> bool:
    return isinstance(transform, v2.Transform)


def whole_numbers(value: Any, name: str, *lengths: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if type(value) in (list, tuple) else (value,)
    if len(values) not in lengths or not all(type(n) is int and n >= least for n in values):
        raise NoPlan(f"{name}={value!r} is not fused")
    return values


def real_numbers(value: Any, name: str, *lengths: int) -> tuple[float, ...]:
    values = tuple(value) if type(value) in (list, tuple) else (value,)
    are_real = all(isinstance(n, int | float) and math.isfinite(n) for n in values)
    if len(values) not in lengths or not are_real:
        raise NoPlan(f"{name}={value!r} is not fused")
    return tuple(map(float, values))


def chance(value: Any) -> float:
    """Returns a probability in single precision, in which torch compares it with a tensor."""
    return float(np.float32(real_numbers(value, "p", 1)[0]))


def fill_of(transform: Any, channels: int) -> int:
    """Returns the fill as a packed pixel."""
    fill = transform.fill
    if is_v2(transform):
        fills = vars(transform)["_fill"]
        fill = fills["others"] if list(fills) == ["others"] else fills
    values = real_numbers(0 if fill is None else fill, "fill", 1, channels)
    if not all(math.copysign(1, each) > 0 and each in range(256) for each in values):
        raise NoPlan(f"fill={fill!r} is not fused")
    return packed_pixel(values)


def interpolation_of(transform: Any) -> int:
    """Returns the transform's interpolation as one of `resample`'s methods."""
    mode = transform.interpolation
    name = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}.get(
        mode, getattr(mode, "value", mode)
    )
    name = "nearest" if name == "nearest-exact" else name
    if name not in _METHODS:
        raise NoPlan(f"{name} interpolation is not fused")
    return _METHODS.index(name)


def log_ratio_of(transform: Any) -> list[float]:
    """Returns the logarithms of the limits of an aspect ratio, as torch rounds them."""
    if is_v2(transform):
        return list(vars(transform)["_log_ratio"].tolist())
    return torch.tensor(real_numbers(transform.ratio, "ratio", 2)).log().tolist()


def centre_of(transform: Any) -> tuple[float, ...] | None:
    centre = transform.center
    return None if centre is None else real_numbers(centre, "center", 2)
