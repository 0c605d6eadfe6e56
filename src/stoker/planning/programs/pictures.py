"""Opening an image and transforming it. Both wait until the rest of the batch is known.

They alone draw, so until then a batch can still be left to the dataset's own code.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.planning.attributes import module_of
from stoker.planning.programs.conversions import stacked
from stoker.planning.programs.values import Arrays, Varying, atoms, refusal
from stoker.planning.source import NoPlan


@dataclass(slots=True, eq=False)
class OpenFiles(Varying):
    """A file for each sample, which the method has opened for reading."""

    paths: list[Any]
    is_closed: bool = False


@dataclass(slots=True, eq=False)
class Pictures(Varying):
    """An image for each sample, which is yet to be decoded or transformed."""

    #: Paths, or an N×H×W×C array.
    sources: Any
    #: None until a file's mode is known.
    channels: int | None
    transform: Any = None
    #: Until the images are converted, the files that have to stay open for them.
    files: OpenFiles | None = None


def open_file(count: int, path: Any, mode: Any = "r", /) -> OpenFiles:
    paths = atoms(path, count)
    if not all(isinstance(path, str) or hasattr(path, "__fspath__") for path in paths):
        raise refusal(path)
    if type(mode) is not str or mode != "rb":
        raise NoPlan("a file is compiled if it is opened with 'rb', for Image.open")
    return OpenFiles(paths)


def open_image(count: int, source: Any, /) -> Pictures:
    files = source if type(source) is OpenFiles else open_file(count, source, "rb")
    return Pictures(files.paths, None, files=files)


def file_of(value: Any) -> OpenFiles:
    """The files that `with value:` closes."""
    files = value.files if type(value) is Pictures else value
    if type(files) is not OpenFiles:
        raise refusal(value)
    return files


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
    if value.files is not None and value.files.is_closed:
        raise NoPlan("the image's file has been closed")
    return Pictures(value.sources, 3)


def is_transform(function: Any) -> bool:
    return module_of(function).startswith("torchvision.transforms.")


def transformed(transform: Any, arguments: list[Any]) -> Pictures:
    if len(arguments) != 1 or type(value := arguments[0]) is not Pictures or value.transform:
        raise NoPlan("a transform is compiled for one Pillow image")
    if value.channels is None:
        raise NoPlan("the image's mode is not known: add .convert('RGB')")
    return Pictures(value.sources, value.channels, transform)
