"""The two kinds of step in a pipeline: a run of fused transforms, and one that is called."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors

from stoker.planning.vision.dice import Dice, DrawingFrom, OneAtATime
from stoker.planning.vision.images import Images
from stoker.planning.vision.lookup import Lookup
from stoker.planning.vision.stage import Form, Refused, Stage
from stoker.planning.vision.watch import Position


@dataclass
class Pending:
    """Images whose last step, the lookup, waits until it is known where they are wanted."""

    images: Images
    lookup: Lookup


@dataclass
class AsWritten:
    transform: Callable[[Any], Any]
    why: str
    position: Position
    #: Whether it is known to run only torchvision's code, which changes nothing but the image.
    is_blind: bool

    def __call__(self, value: Any, dice: OneAtATime) -> Any:
        return self.transform(for_user(value))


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
    #: By the class of the image that it takes.
    lookups: dict[type, Lookup] = field(default_factory=dict)

    def __call__(self, value: Any, dice: OneAtATime) -> Any:
        if type(value) is Images:
            return self.apply(value, dice)
        value = for_user(value)
        if (images := self._accept(value)) is not None:
            return self.apply(
                images, dice, Image.Image if self.takes is Form.PILLOW else type(value)
            )
        for transform in self.transforms:
            value = transform(value)
        return value

    def apply(self, images: Images, dice: Dice, kind: type = Image.Image) -> Images | Pending:
        apply_stages(self.stages, images, dice)
        if self.gives is Form.PILLOW:
            return images
        return Pending(images, self.lookups[kind])

    def _accept(self, value: Any) -> Images | None:
        """What the user's code gave, if it is what this run was planned for."""
        if self.takes is Form.PILLOW:
            if type(value) is not Image.Image or value.mode not in ("RGB", "L"):
                return None
            # Each of Pillow's operations has its own way with a transparent colour.
            fits = len(value.mode) == self.channels and "transparency" not in value.info
            fits = fits and all(value.size)
            return Images.of_pillow(value) if fits else None
        if type(value) not in (torch.Tensor, tv_tensors.Image):
            return None
        plain = value.as_subclass(torch.Tensor)
        if (plain.dtype, plain.ndim, plain.is_cpu) != (torch.uint8, 3, True) or not plain.numel():
            return None
        return (
            Images.of_array(plain.numpy().transpose(1, 2, 0))
            if len(plain) == self.channels
            else None
        )


def apply_stages(stages: list[tuple[Stage, Any]], images: Images, dice: Dice) -> None:
    for stage, transform in stages:
        try:
            stage.apply(images, dice)
        except Refused:
            with DrawingFrom(torch.Generator()):
                transform(images.to_pillow())
            raise


def for_user(value: Any) -> Any:
    """`value` as torchvision would have left it."""
    if type(value) is Images:
        return value.to_pillow()
    return value.lookup.samples(value.images)[0] if type(value) is Pending else value
