"""Pillow images whose pixels are made only when some code first reads them.

Until then a crop or a flip only moves a window, so a file is decoded no further than it is used.
Such an image has Pillow's own class, mode, size and `info`. Only its private `_im` is a stand-in,
which puts the real core in its place when `Image.im` is first read.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from PIL import Image


class DeferredCore:
    """Stands where an image keeps its pixels. `source` is the `Images` that has them."""

    __slots__ = ("_image", "source")
    readonly = 0

    def __init__(self, image: Image.Image, source: Any) -> None:
        self._image: Callable[[], Any] = weakref.ref(image)
        self.source = source

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `Image.im` calls `isinstance` on the core before it returns that, which reads this.
        self._make_real()
        return DeferredCore

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make_real(), name)

    def _make_real(self) -> Any:
        core = self.source.view().to_pillow().im
        if (image := self._image()) is not None and image._im is self:
            image._im = core
        return core


def defer(image: Image.Image, source: Any) -> None:
    """Gives an image that has no pixels yet those of `source`, which must never change."""
    vars(image)["_im"] = DeferredCore(image, source)


def new(mode: str, size: tuple[int, int], source: Any) -> Image.Image:
    """Returns a new image with the pixels of `source`."""
    image = Image.Image()
    image._mode = mode
    image._size = size
    defer(image, source)
    return image


def source_of(image: Image.Image) -> Any:
    """Returns what is to make an image's pixels, or None if it is not waiting for them."""
    core = vars(image).get("_im")
    return core.source if type(core) is DeferredCore else None


@functools.cache
def is_supported() -> bool:
    """Returns whether the installed Pillow reaches an image's core as this module expects."""
    real = Image.new("L", (3, 2), 7)

    class Source:
        def view(self) -> "Source":
            return self

        def to_pillow(self) -> Image.Image:
            return real

    try:
        image = new("L", (3, 2), Source())
        return image.im is real.im and vars(image) == vars(real)
    except (AttributeError, ValueError):
        return False
