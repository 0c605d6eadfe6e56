"""Opening an image and transforming it. Both wait until the rest of the batch is known.

They alone draw, so until then a batch can still be left to the dataset's own code.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.planning.programs.conversions import stacked
from stoker.planning.programs.values import Arrays, Varying, atoms, refusal
from stoker.planning.source import NoPlan


@dataclass(slots=True, eq=False)
class Pictures(Varying):
    #: Paths, or an N×H×W×C array.
    sources: Any
    #: None until a file's mode is known.
    channels: int | None
    transform: Any = None


def open_image(count: int, path: Any, /) -> Pictures:
    paths = atoms(path, count)
    if not all(isinstance(path, str) or hasattr(path, "__fspath__") for path in paths):
        raise refusal(path)
    return Pictures(paths, None)


def from_array(count: int, pixels: Any, /) -> Pictures:
    if type(pixels := stacked(pixels)) is Arrays and pixels.stack.dtype == np.uint8:
        stack = pixels.stack[..., None] if pixels.stack.ndim == 3 else pixels.stack
        if stack.size and (pixels.stack.ndim == 3 or stack.shape[3:] == (3,)):
            return Pictures(stack, stack.shape[3])
    raise NoPlan("it is compiled for grey or RGB bytes")


def convert(count: int, value: Any, mode: Any) -> Pictures:
    is_rgb = type(mode) is str and mode == "RGB"
    if type(value) is not Pictures or not is_rgb or value.channels == 1 or value.transform:
        raise NoPlan("only a conversion to RGB is compiled")
    return Pictures(value.sources, 3)


def is_transform(function: Any) -> bool:
    return type(function).__module__.startswith("torchvision.transforms.")


def transformed(transform: Any, arguments: list[Any]) -> Pictures:
    if len(arguments) != 1 or type(value := arguments[0]) is not Pictures or value.transform:
        raise NoPlan("a transform is compiled for one Pillow image")
    if value.channels is None:
        raise NoPlan("the image's mode is not known: add .convert('RGB')")
    return Pictures(value.sources, value.channels, transform)
