"""`Stage`, the fused version of one transform. A subclass has the transform's name."""

import abc
import enum
from typing import Any, NamedTuple

import numpy as np
from torchvision import transforms
from torchvision.transforms import v2

from stoker.planning.vision.images import Images
from stoker.planning.vision.random_sources import RandomSource

#: What a stage has drawn for one image, or the same with an array for each member.
Params = tuple[Any, ...]


class Form(enum.IntEnum):
    """What an image is at some point of a pipeline."""

    PILLOW = 0
    BYTE_TENSOR = 1
    TENSOR = 2


class Input(NamedTuple):
    """What a stage will be given."""

    form: Form
    channels: int


class Batching(enum.IntEnum):
    """How a stage can take many images of one size."""

    #: Not at all, as their sizes would differ afterwards, or its draws are not single numbers.
    NONE = 0
    #: It draws for one image after another, and is then applied to all.
    DRAWS_IN_TURN = 1
    #: Each image takes equally many draws, and `draw` works on arrays too.
    WHOLE = 2


class Refused(Exception):
    """torchvision raises for an image of this size, before it draws. Let it say why."""


STAGES: dict[type, type["Stage"]] = {}


class Stage(abc.ABC):
    """A transform split into its draws, and an operation that draws nothing."""

    #: What it was made for, which can decide its arithmetic.
    given: Input
    #: Whether it may draw.
    random = False
    #: Whether it computes pixels, and does not only move the window.
    computes = False
    #: Whether on RGB it gains more than copying an image out of Pillow and back costs.
    repays_copies = False
    #: Whether it begins by dropping a part of the image.
    crops = False
    keeps_size = False
    batching = Batching.WHOLE
    #: The last form in which torchvision gives what this gives.
    accepts = Form.PILLOW
    #: How many images of each size it is compared on, to reach every branch.
    probe_count = 2

    def __init_subclass__(cls) -> None:
        for library in (transforms, v2):
            if hasattr(library, cls.__name__):
                STAGES[getattr(library, cls.__name__)] = cls

    @abc.abstractmethod
    def __init__(self, transform: Any, given: Input) -> None:
        """Raises `NoPlan` for options that it cannot match."""

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        """Takes the draws that the transform would take for an image of this size."""
        return ()

    def stack(self, drawn: list[Params]) -> Params:
        """Joins what was drawn for each image of a batch."""
        return tuple(map(np.array, zip(*drawn, strict=True)))

    @abc.abstractmethod
    def apply(self, images: Images, /, *params: Any) -> None:
        """Changes `images` in place."""

    def run(self, images: Images, rng: RandomSource) -> None:
        """Draws and applies."""
        self.apply(images, *self.draw(rng, images.height, images.width))

    def loads(self, height: int, width: int) -> bool:
        """Whether it and its transform are sure to decode an open file, after the same draws."""
        return False

    def probe_sizes(self) -> list[tuple[int, int]]:
        """Returns heights and widths that between them reach every branch."""
        return [(23, 31), (12, 12), (9, 2), (1, 1)]
