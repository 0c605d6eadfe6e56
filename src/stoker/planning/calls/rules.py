"""Quicker versions of calls on Pillow's images. Each takes and gives real images and tensors."""

import contextlib
import functools
import weakref
from typing import Any

import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from torchvision import transforms
from torchvision.transforms import functional

from stoker import _torch
from stoker.kernels import resample
from stoker.planning.attributes import module_of
from stoker.planning.calls.dispatch import DECLINED, Rule
from stoker.planning.patches import library_code
from stoker.planning.source import NoPlan
from stoker.planning.vision import pillow_memory
from stoker.planning.vision.dice import OneAtATime
from stoker.planning.vision.images import Images
from stoker.planning.vision.pipeline import Pipeline, is_known
from stoker.planning.vision.resizing import Resizer
from stoker.planning.vision.steps import for_user
from stoker.planning.vision.watch import check_circumstances, flatten, is_compose

# A transform that changes more often in an epoch would spend longer on probes than it gains.
_MAX_COMPILES = 4
# With fewer pixels, a function's rule does not repay rewriting the code on the way to it.
_MIN_PIXELS = 160 * 160
_FILTERS = {
    Image.Resampling.BILINEAR: resample.BILINEAR,
    Image.Resampling.BICUBIC: resample.BICUBIC,
}


class TransformRule:
    """Stands in for one of torchvision's transforms, or for a `Compose`."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        #: By the number of channels of the image that they take.
        self._pipelines: dict[int, Pipeline] = {}
        self._compiles = 0

    def pipeline(self, channels: int) -> Pipeline | None:
        """Returns the transform as it is now, compiled, or None if no kernel would help it."""
        pipeline = self._pipelines.get(channels)
        if (pipeline is not None and not pipeline.pays) or _torch.function_modes():
            return None
        try:
            check_circumstances()
            if not (pipeline and pipeline.code.is_unchanged() and pipeline.watch.is_unchanged()):
                if self._compiles == _MAX_COMPILES:
                    return None
                self._compiles += 1
                pipeline = Pipeline(self._transform, channels, collated=False)
                self._pipelines[channels] = pipeline
        except Exception:  # It may lack an option, say, and then fails by itself if it is called.
            return None
        return pipeline if pipeline.pays else None

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords:
            return DECLINED
        (value,) = arguments
        pipeline = self.pipeline(1 if _is_pillows(value) and value.mode == "L" else 3)
        if pipeline is None or not pipeline.steps[0].accepts(value):
            return DECLINED
        return for_user(pipeline.run(value, pipeline.steps, self._dice))

    @functools.cached_property
    def _dice(self) -> OneAtATime:
        return OneAtATime(torch.default_generator)


class ResizeRule:
    """Stands in for `Image.resize`. Raises `NoPlan` if that is replaced, or gives other values."""

    def __init__(self) -> None:
        for method in _FILTERS:
            pipeline = Pipeline(transforms.Resize((24, 31), method), 3, collated=False)
            if not pipeline.is_fused:
                raise NoPlan("Image.resize is not the one that the kernel was written for")
        self._code = pipeline.code
        self._resizers = {theirs: Resizer(ours) for theirs, ours in _FILTERS.items()}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(("self", "size", "resample"), arguments, strict=False), **keywords)
        if len(given) < len(arguments) + len(keywords):
            return DECLINED
        image = given.pop("self", None)
        size = given.pop("size", None)
        method = given.pop("resample", None)
        method = Image.Resampling.BICUBIC if method is None else method
        if given or type(method) not in (int, Image.Resampling) or method not in self._resizers:
            return DECLINED
        if type(size) not in (tuple, list) or [*map(type, size)] != [int, int] or min(size) < 1:
            return DECLINED
        if not _is_plain_rgb(image) or image.size == tuple(size) or not self._code.is_unchanged():
            return DECLINED
        width, height = size
        if image.width * image.height + width * height < _MIN_PIXELS:
            return DECLINED
        image.load()
        if not _is_plain_rgb(image):
            return DECLINED
        images = Images.of_pillow(image)
        self._resizers[method].resize(images, height, width)
        return images.to_pillow()


class OpenRule:
    """Stands in for `Image.open`, where the image is only converted. Its `copy` moves the pixels.

    Raises `NoPlan` if Pillow's `open`, `convert` or `copy` is replaced.
    """

    def __init__(self) -> None:
        library_code(((Image, "open"), (Image.Image, "convert"), (Image.Image, "copy")))
        self.original = Image.open
        self._methods = Image.Image.convert, Image.Image.copy

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        image: Any = self.original(*arguments, **keywords)
        kind = type(image)
        if kind in (JpegImageFile, PngImageFile) and (kind.convert, kind.copy) == self._methods:
            proxy: Any = weakref.proxy(image)  # A cycle would keep its file open.
            image.copy = functools.partial(pillow_memory.moved, proxy)
        return image


def transform_rules(found: list[Any]) -> tuple[list[tuple[Any, Rule]], list[Pipeline]]:
    """Returns a rule for each known transform, and the pipelines of those in no `Compose`."""
    known = [each for each in found if is_compose(each) or is_known(each)]
    rules = [(transform, TransformRule(transform)) for transform in known]
    members = {id(member) for each in known for member, _ in flatten(each) if member is not each}
    pipelines = [rule.pipeline(3) for transform, rule in rules if id(transform) not in members]
    return [*rules], [pipeline for pipeline in pipelines if pipeline is not None]


def function_rules() -> dict[str, tuple[Any, Rule]]:
    """Returns the library functions that have rules, by name, except any that has been replaced."""
    rules: dict[str, tuple[Any, Rule]] = {}
    with contextlib.suppress(NoPlan):
        rules["resize"] = (Image.Image.resize, ResizeRule())
    original = functional.to_tensor
    rule = TransformRule(transforms.ToTensor())

    def to_tensor(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or not _is_plain_rgb(image := arguments[0]):
            return DECLINED
        if image.width * image.height < _MIN_PIXELS or functional.to_tensor is not original:
            return DECLINED
        return rule(image, **keywords)

    if rule.pipeline(3) is not None:
        rules["to_tensor"] = (original, to_tensor)
    return rules


def open_rules() -> list[tuple[Any, Rule]]:
    """Returns the rule for an `Image.open` whose image is only converted, unless it is replaced."""
    try:
        rule = OpenRule()
    except NoPlan:
        return []
    return [(rule.original, rule)]


def _is_pillows(value: Any) -> bool:
    return issubclass(type(value), Image.Image) and module_of(value).startswith("PIL.")


def _is_plain_rgb(image: Any) -> bool:
    return _is_pillows(image) and image.mode == "RGB" and all(image.size)
