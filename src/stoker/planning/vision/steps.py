"""The two kinds of step in a pipeline: a run of fused transforms, and one that is called."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from torchvision import tv_tensors

from stoker.planning.calls.dispatch import callee, followed, load_later
from stoker.planning.vision import deferred
from stoker.planning.vision.images import Images
from stoker.planning.vision.lookup import Lookup
from stoker.planning.vision.random_sources import DrawingFrom, OneAtATime, RandomSource
from stoker.planning.vision.stages.base import Form, Refused, Stage
from stoker.planning.vision.watch import Position

# torch's `ToTensor` alone is as quick for a smaller array.
_MIN_BYTES_TO_CONVERT = 96 * 96 * 3


@dataclass
class Pending:
    """Images whose last step, the lookup, waits until it is known where they are wanted."""

    images: Images
    lookup: Lookup
    #: Whether any image of this pipeline may have a part erased.
    erases: bool


@dataclass
class AsWritten:
    transform: Callable[[Any], Any]
    why: str
    position: Position
    #: Whether it is known to run only torchvision's code, which changes nothing but the image.
    is_blind: bool

    def accepts(self, value: Any) -> bool:
        return True

    def __call__(self, value: Any, rng: OneAtATime) -> Any:
        return callee(self.transform)(for_user(value))


@dataclass
class Fused:
    """Neighbouring transforms that are applied as one."""

    takes: Form
    gives: Form
    #: Of the images that it takes.
    channels: int
    #: Copies of the user's objects, as they were when planned.
    transforms: list[Any] = field(default_factory=list)
    #: The stages, with their transforms. Those that may follow a pointwise one commute with it.
    stages: list[tuple[Stage, Any]] = field(default_factory=list)
    pointwise: list[Any] = field(default_factory=list)
    erases: bool = False
    #: By the class of the image that it takes.
    lookups: dict[type, Lookup] = field(default_factory=dict)

    @property
    def pays(self) -> bool:
        """Whether it is worth leaving Pillow for: it ends in a tensor, or repays the copies."""
        return self.gives is not Form.PILLOW or self._repays_copies

    @property
    def pays_alone(self) -> bool:
        """Whether it is quicker than its transforms, even with no batch to write into."""
        has_work = self.channels == 3 or len(self.transforms) > 1
        return self._repays_copies or (self.gives is Form.TENSOR and has_work)

    @property
    def crops(self) -> bool:
        """Whether it drops a part of an image before it computes any pixel."""
        return next(
            (stage.crops for stage, _ in self.stages if stage.crops or stage.computes), False
        )

    @property
    def _repays_copies(self) -> bool:
        return self.channels == 3 and any(stage.repays_copies for stage, _ in self.stages)

    def accepts(self, value: Any) -> bool:
        """Whether what the user's code gave is what this run was planned for."""
        if type(value) is np.ndarray:
            # Of an array's RGB bytes, `ToTensor` makes what it would of their image.
            is_rgb = value.dtype == np.uint8 and value.shape[2:] == (3,) == (self.channels,)
            is_usual = is_rgb and min(value.shape) > 1 and min(value.strides) >= 0
            pays = len(self.transforms) > 1 or value.size >= _MIN_BYTES_TO_CONVERT
            converts = self.takes is Form.PILLOW and type(self.transforms[0]).__name__ == "ToTensor"
            return is_usual and pays and converts
        if self.takes is Form.PILLOW:
            if type(value) in (JpegImageFile, PngImageFile):
                # Decoding can fail, so it has to come where torchvision's would among the draws.
                loads = not self.stages or self.stages[0][0].loads(value.height, value.width)
                if loads or self.gives is not Form.PILLOW:
                    load_later(value)
                # Loading a PNG may add to its `info`.
                is_sure = loads and type(value) is JpegImageFile
                if not is_sure and deferred.source_of(value) is None:
                    return False
            elif type(value) is not Image.Image or _is_closed(value):
                return False
            # Each of Pillow's operations has its own way with a transparent colour.
            fits = (
                value.mode == ("RGB" if self.channels == 3 else "L")
                and "transparency" not in value.info
            )
            return fits and all(value.size)
        if type(value) not in (torch.Tensor, tv_tensors.Image):
            return False
        plain = value.as_subclass(torch.Tensor)
        is_image = (plain.dtype, plain.ndim, plain.is_cpu) == (torch.uint8, 3, True)
        return is_image and plain.numel() > 0 and len(plain) == self.channels

    def __call__(self, value: Any, rng: OneAtATime) -> Any:
        if type(value) is Images:
            return self.apply(value, rng)
        value = for_user(value)
        if not (self.pays and self.accepts(value)):
            return self._as_written(value, rng)
        if type(value) is np.ndarray:
            return self.apply(Images.of_array(value), rng)
        if self.takes is not Form.PILLOW:
            pixels = value.as_subclass(torch.Tensor).numpy().transpose(1, 2, 0)
            return self.apply(Images.of_array(pixels), rng, type(value))
        if self.gives is Form.PILLOW:
            return self._to_another_image(value, rng)
        return self.apply(Images.of_pillow(value), rng)

    def lookup_for(self, kind: type | None = None) -> Lookup:
        """Returns the lookup for a class of image: by default Pillow's, or a plain tensor."""
        return self.lookups[kind or (Image.Image if self.takes is Form.PILLOW else torch.Tensor)]

    def apply(
        self, images: Images, rng: RandomSource, kind: type | None = None
    ) -> Images | Pending:
        apply_stages(self.stages, images, rng)
        if self.gives is Form.PILLOW:
            return images
        return Pending(images, self.lookup_for(kind), self.erases)

    def _to_another_image(self, image: Image.Image, rng: OneAtATime) -> Any:
        """If no pixel changes, torchvision may return the very image. Then it is left to say."""
        position = rng.position()
        self.apply(images := Images.of_pillow(image), rng)
        if not images.is_unread:
            return images
        rng.rewind(position)
        return self._as_written(image, rng)

    def _as_written(self, value: Any, rng: OneAtATime) -> Any:
        generator = rng.synchronised()
        is_global = generator is torch.default_generator
        with contextlib.nullcontext() if is_global else DrawingFrom(generator):
            for transform in self.transforms:
                value = followed(transform)(value)
        return value


def _is_closed(image: Image.Image) -> bool:
    try:
        if deferred.source_of(image) is None:
            image.load()
    except ValueError:
        return True
    return False


def apply_stages(stages: list[tuple[Stage, Any]], images: Images, rng: RandomSource) -> None:
    for stage, transform in stages:
        try:
            stage.run(images, rng)
        except Refused:
            with DrawingFrom(torch.Generator()):
                transform(images.to_pillow())
            raise


def for_user(value: Any) -> Any:
    """`value` as torchvision would have left it."""
    if type(value) is Images:
        return value.to_deferred()
    return value.lookup.samples(value.images)[0] if type(value) is Pending else value
