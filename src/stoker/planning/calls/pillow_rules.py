"""Rules for functions that make one of Pillow's images from another.

A rule has its original's parameters, with `Images` in the place of the image, and changes those in
place. It calls `require` before any work. Its examples are compared with the original before use.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from torchvision.transforms import functional

from stoker.kernels import resample
from stoker.kernels.colour import HUE
from stoker.kernels.gather import CONSTANT
from stoker.planning.calls.dispatch import DECLINED, load_later
from stoker.planning.patches import LibraryCode, combined, library_code
from stoker.planning.refusals import NoPlan
from stoker.planning.vision import deferred, rounding
from stoker.planning.vision.images import Images, packed_pixel
from stoker.planning.vision.libraries import of_conversions
from stoker.planning.vision.operations import affine, blur, colour
from stoker.planning.vision.operations.resizing import Resizer, pass_order

#: With fewer pixels, a rule does not repay rewriting the code on the way to it.
MIN_PIXELS = 80 * 80

_BILINEAR, _BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_METHODS = {_BILINEAR: resample.BILINEAR, _BICUBIC: resample.BICUBIC}
_RESIZING = _METHODS | {Image.Resampling.LANCZOS: resample.LANCZOS}
_FLIPS = (
    Image.Transpose.FLIP_LEFT_RIGHT,
    Image.Transpose.FLIP_TOP_BOTTOM,
    Image.Transpose.ROTATE_180,
)
_CLASSES = (Image.Image, JpegImageFile, PngImageFile)


class _Declined(Exception):
    """The arguments are not of the kind that the rule is for."""


@dataclass(frozen=True, eq=False)
class Definition:
    """A rule, where its original is, and arguments to follow the image with."""

    function: Callable[..., None]
    owner: Any
    name: str
    examples: list[tuple[Any, ...]]
    #: A name that code which makes such a call is likely to have.
    cue: str
    #: Further attributes whose code it bypasses.
    bypasses: tuple[tuple[Any, str], ...]
    #: Whether it only moves a window, which gains nothing once an image has its pixels.
    is_window: bool


DEFINITIONS: list[Definition] = []


class PillowRule:
    """Stands in for one function. Raises `NoPlan` if that is replaced, or gives other values."""

    def __init__(self, definition: Definition) -> None:
        roots = ((definition.owner, definition.name), *definition.bypasses)
        self._code = combined(library_code(roots, (Image.Image,)), of_conversions())
        self._function = definition.function
        self._is_window = definition.is_window
        self.original = getattr(definition.owner, definition.name)
        if not _agrees(definition, self._code):
            raise NoPlan(f"{definition.name} is not the one that its kernel was written for")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if not arguments or not is_plain(image := arguments[0]):
            return DECLINED
        is_waiting = deferred.source_of(image) is not None
        if self._is_window and not (is_waiting or type(image) is not Image.Image):
            return DECLINED
        if not self._code.is_unchanged():
            return DECLINED
        if not (is_waiting or load_later(image)):
            if self._is_window:
                return DECLINED
            image.load()
        try:
            self._function(images := Images.of_pillow(image), *arguments[1:], **keywords)
        except (_Declined, TypeError):  # The original has more parameters, or says what is wrong.
            return DECLINED
        return images.to_deferred() if images.can_wait else DECLINED


def is_plain(image: Any) -> bool:
    """Returns whether a value is an L or RGB image of Pillow's own, with no transparent colour."""
    if type(image) not in _CLASSES or image.mode not in ("RGB", "L"):
        return False
    return all(image.size) and "transparency" not in image.info


@functools.lru_cache(maxsize=64)
def _agrees(definition: Definition, code: LibraryCode) -> bool:
    """Compares a rule with its original. `code` makes it compare again after a change."""
    original = getattr(definition.owner, definition.name)
    for shape in ((83, 91, 3), (91, 83)):
        image = Image.fromarray(np.random.default_rng(0).integers(9, 240, shape, np.uint8))
        image.info["dpi"] = 72, 72
        for example in definition.examples:
            arguments = [image.rotate(180) if each is Image.Image else each for each in example]
            try:
                definition.function(images := Images.of_pillow(image), *arguments)
            except _Declined:
                continue
            if images.to_pillow() != original(image, *arguments):
                return False
    return True


def rule(
    owner: Any,
    name: str,
    *examples: tuple[Any, ...],
    cue: str = "",
    bypasses: tuple[tuple[Any, str], ...] = (),
    is_window: bool = False,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Registers a rule. In an example, the class `Image.Image` stands for a second image."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        options = cue or name, bypasses, is_window
        DEFINITIONS.append(Definition(function, owner, name, [*examples], *options))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise _Declined


def _require_large(images: Images, *more_pixels: int) -> None:
    require(images.height * images.width + sum(more_pixels) >= MIN_PIXELS)


def _numbers(values: Any, length: int, *kinds: type) -> tuple[Any, ...]:
    require(type(values) in (tuple, list) and len(values) == length)
    require(all(type(value) in kinds and math.isfinite(value) for value in values))
    return tuple(values)


def _size(size: Any) -> tuple[int, int]:
    """Returns the height and the width."""
    width, height = _numbers(size, 2, int)
    require(0 < width < 1 << 15 and 0 < height < 1 << 15)
    return height, width


def _method(method: Any, known: dict[Any, int] = _METHODS) -> int:
    require(type(method) in (int, Image.Resampling) and method in known)
    return known[method]


def _fill(images: Images, fill: Any) -> int:
    if fill is None:
        return 0
    require(type(fill) is not list)
    values = _numbers((fill,) if type(fill) is int else fill, images.channels, int)
    require(0 <= min(values) <= max(values) <= 255)
    return packed_pixel(values)


@rule(Image.Image, "copy", (), is_window=True)
def copy(images: Images, /) -> None:
    pass


@rule(Image.Image, "convert", ("RGB",), ("L",), is_window=True)
def convert(images: Images, /, mode: Any) -> None:
    require(type(mode) is str and mode in ("RGB", "L"))
    if mode == "L":
        colour.to_grey(images)
    images.channels = len(mode)


@rule(Image.Image, "crop", ((3, 5, 40, 31),), ([-4.5, 60, 100, 99.5],), is_window=True)
def crop(images: Images, /, box: Any) -> None:
    numbers = _numbers(box, 4, int, float, np.int64, np.int32, np.float64, np.float32)
    left, top, right, bottom = (int(round(number)) for number in numbers)  # noqa: RUF046
    beyond = [max(n, 0) for n in (-left, -top, right - images.width, bottom - images.height)]
    height = bottom - top - beyond[1] - beyond[3]
    width = right - left - beyond[0] - beyond[2]
    require(height > 0 and width > 0)
    require((bottom - top) * (right - left) <= (Image.MAX_IMAGE_PIXELS or 1 << 28))
    images.crop(top + beyond[1], left + beyond[0], height, width)
    if any(beyond):
        images.pad(tuple(beyond), CONSTANT)


@rule(Image.Image, "transpose", (0,), (1,), (3,), is_window=True)
def transpose(images: Images, /, method: Any) -> None:
    require(type(method) in (int, Image.Transpose) and method in _FLIPS)
    images.flip_horizontally(method != Image.Transpose.FLIP_TOP_BOTTOM)
    images.flip_vertically(method != Image.Transpose.FLIP_LEFT_RIGHT)


@rule(
    Image.Image,
    "resize",
    ((40, 120),),
    ((130, 30), _BILINEAR),
    ((57, 161), Image.Resampling.LANCZOS),
)
def resize(images: Images, /, size: Any, resample: Any = None) -> None:
    height, width = _size(size)
    _require_large(images, height * width)
    method = _method(_BICUBIC if resample is None else resample, _RESIZING)
    require(pass_order())
    Resizer(method).resize(images, height, width)


@rule(
    Image.Image,
    "transform",
    ((70, 99), Image.Transform.AFFINE, (1, 0.3, -4.2, 0.1, 0.9, 3), _BILINEAR),
    ((99, 70), Image.Transform.AFFINE, (1.1, 0, 4.5, -0.2, 1, 0), _BICUBIC),
    cue="AFFINE",
)
def transform(
    images: Images,
    /,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = None,
    *,
    fillcolor: Any = None,
) -> None:
    require(type(method) in (int, Image.Transform) and method == Image.Transform.AFFINE)
    require(rounding.of_pillow() == "separate")
    _require_large(images)
    matrix = _numbers(data, 6, int, float)
    affine.transform(images, [matrix], _method(resample), _fill(images, fillcolor), _size(size))


@rule(Image.Image, "rotate", (17.3, _BILINEAR), (-250, _BICUBIC, True))
def rotate(
    images: Images,
    /,
    angle: Any,
    resample: Any = None,
    expand: Any = False,
    center: Any = None,
    *,
    fillcolor: Any = None,
) -> None:
    require(rounding.of_pillow() == "separate" and type(expand) in (bool, int))
    _require_large(images)
    _numbers((angle,), 1, int, float)
    centre = None if center is None else _numbers(center, 2, int, float)
    fill = _fill(images, fillcolor)
    affine.rotate(images, angle, _method(resample), fill, centre, expand=bool(expand))


@rule(
    Image.Image,
    "filter",
    *[(ImageFilter.GaussianBlur(radius),) for radius in (0.1, 0.77, 1.9, 5)],
    cue="GaussianBlur",
    bypasses=((ImageFilter.GaussianBlur, "filter"),),
)
def filter(images: Images, /, filter: Any) -> None:
    require(type(filter) is ImageFilter.GaussianBlur and vars(filter).keys() == {"radius"})
    (radius,) = _numbers((filter.radius,), 1, int, float, np.float64)
    require(0.01 <= radius <= blur.MAX_RADIUS and rounding.of_pillow() == "separate")
    require(images.channels == 3)
    blur.gaussian_blur(images, radius)


@rule(Image, "blend", (Image.Image, 0.3), (Image.Image, 1.7), cue="ImageEnhance")
def blend(images: Images, /, im2: Any, alpha: Any) -> None:
    require(is_plain(im2) and images.channels == 3 and rounding.of_pillow())
    _require_large(images)
    _numbers((alpha,), 1, int, float)
    other = Images.of_pillow(im2)
    require((other.height, other.width, other.channels) == (images.height, images.width, 3))
    colour.blend(other, images, alpha)
    images.replace(other.writable())


@rule(ImageOps, "autocontrast", ())
def autocontrast(images: Images, /) -> None:
    colour.autocontrast(images)


@rule(ImageOps, "equalize", ())
def equalize(images: Images, /) -> None:
    colour.equalize(images)


@rule(functional, "adjust_hue", (0.31,), (-0.07,))
def adjust_hue(images: Images, /, hue_factor: Any) -> None:
    require(images.channels == 3 and abs(*_numbers((hue_factor,), 1, int, float)) <= 0.5)
    colour.enhance(images, HUE, hue_factor)
