"""What a fused transform is. To add one: subclass `Stage` in `geometry.py` or `colour.py`."""

import abc
import enum
from typing import Any, ClassVar

from torchvision import transforms
from torchvision.transforms import v2

from stoker.planning.source import NoPlan
from stoker.planning.vision.dice import Dice
from stoker.planning.vision.images import Images


class Form(enum.IntEnum):
    """What an image is at some point of a pipeline."""

    PILLOW = 0
    BYTE_TENSOR = 1
    TENSOR = 2


class Refused(Exception):
    """torchvision raises for an image of this size, before it draws. Let it say why."""


STAGES: dict[type, type["Stage"]] = {}


class Stage(abc.ABC):
    """Named after its transform, and made from one. Raises `NoPlan` for options it cannot match."""

    #: Whether it may draw.
    random: ClassVar[bool] = False
    #: Whether it computes pixels, and does not only move the window.
    computes: ClassVar[bool] = False
    #: Whether on RGB it gains more than copying an image out of Pillow and back costs.
    repays_copies = False
    #: Whether images of one size all take the same number of draws, and end with one size.
    regular = True
    #: The last form in which torchvision gives what this gives.
    accepts = Form.PILLOW

    def __init_subclass__(cls) -> None:
        for library in (transforms, v2):
            if hasattr(library, cls.__name__):
                STAGES[getattr(library, cls.__name__)] = cls

    @abc.abstractmethod
    def __init__(self, transform: Any) -> None: ...

    @abc.abstractmethod
    def apply(self, images: Images, dice: Dice) -> None:
        """Change `images` in place."""

    def loads(self, height: int, width: int) -> bool:
        """Whether it and its transform are sure to decode an open file, after the same draws."""
        return False

    def probe_sizes(self) -> list[tuple[int, int]]:
        """Heights and widths that between them reach every branch."""
        return [(23, 31), (12, 12), (9, 2), (1, 1)]


def is_v2(transform: Any) -> bool:
    return isinstance(transform, v2.Transform)


def whole_numbers(value: Any, name: str, *lengths: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if type(value) in (list, tuple) else (value,)
    if len(values) not in lengths or not all(type(n) is int and n >= least for n in values):
        raise NoPlan(f"{name}={value!r} is not fused")
    return values


def real_numbers(value: Any, name: str, *lengths: int) -> tuple[float, ...]:
    values = tuple(value) if type(value) in (list, tuple) else (value,)
    if len(values) not in lengths or not all(isinstance(n, int | float) for n in values):
        raise NoPlan(f"{name}={value!r} is not fused")
    return values


def fill_of(transform: Any) -> tuple[int, ...]:
    """One value, or one for each of three channels."""
    fill = transform.fill
    if is_v2(transform):
        fills = vars(transform)["_fill"]
        fill = fills["others"] if list(fills) == ["others"] else fills
    values = real_numbers(0 if fill is None else fill, "fill", 1, 3)
    if not all(0 <= value <= 255 and value == int(value) for value in values):
        raise NoPlan(f"fill={fill!r} is not fused")
    return tuple(map(int, values))


def fill_for(images: Images, fill: tuple[int, ...]) -> tuple[int, ...]:
    if len(fill) > images.channels:
        raise Refused
    return fill * (images.channels // len(fill))


def interpolation_of(transform: Any, *known: str) -> int:
    """The place in `known` of the transform's interpolation."""
    mode = transform.interpolation
    name = {0: "nearest", 2: "bilinear", 3: "bicubic"}.get(mode, getattr(mode, "value", mode))
    name = "nearest" if name == "nearest-exact" else name
    if name not in known:
        raise NoPlan(f"{name} interpolation is not fused")
    return known.index(name)
