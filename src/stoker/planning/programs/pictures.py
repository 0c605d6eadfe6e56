"""Opening an image and transforming it. Both wait until the rest of the batch is known.

They alone draw, so until then a batch can still be left to the dataset's own code.
"""

import dataclasses
import sys
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from stoker.planning.attributes import module_of
from stoker.planning.programs import pixel_arrays
from stoker.planning.programs.pixel_arrays import Kind
from stoker.planning.programs.values import Local, Varying, atoms, refusal
from stoker.planning.refusals import NoPlan

_CHANNELS = {"L": 1, "RGB": 3}


@dataclass(slots=True, eq=False)
class OpenFiles(Varying):
    """A file for each sample, which the method has opened for reading."""

    paths: list[Any]
    is_closed: bool = False


@dataclass(slots=True, eq=False)
class Pictures(Varying):
    """An image for each sample, which is yet to be decoded or transformed."""

    #: A list of paths or of H×W×C arrays, or one array of many images.
    sources: Any
    #: None for files that are not converted, and so have whatever mode they were saved in.
    channels: int | None
    #: One for all, or in `Objects` one for each sample.
    transform: Any = None
    #: Until the images are converted, the files that have to stay open for them.
    files: OpenFiles | None = None
    #: With an array of many images: which one each sample has.
    places: Any = None
    #: The other images of the same samples, which are transformed before this one.
    earlier_views: tuple["Pictures", ...] = ()
    kind: Kind = Kind.IMAGE
    #: If torchvision reads the files: its function, and the mode that it is given.
    read_call: tuple[Any, ...] = ()

    @property
    def form(self) -> tuple[Any, ...]:
        """All that decides how a transform is compiled for these images."""
        return self.channels, self.are_files, self.kind, self.read_call

    @property
    def views(self) -> tuple["Pictures", ...]:
        """All the samples' transformed images, in the order of their draws."""
        return *self.earlier_views, self

    @property
    def are_files(self) -> bool:
        """Whether the sources are paths."""
        return type(self.sources) is list and type(self.sources[0]) is not np.ndarray

    def each_source(self) -> list[Any]:
        """Returns each sample's path or array."""
        if self.places is None:
            return list(self.sources)
        return list(map(self.sources.__getitem__, self.places.tolist()))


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


def is_image_reader(function: Any) -> bool:
    """Returns whether a function is torchvision's `read_image` or `decode_image`."""
    module = sys.modules.get("torchvision.io.image")
    is_there = module and type(function) is FunctionType and function.__globals__ is vars(module)
    return bool(is_there) and function.__name__ in ("read_image", "decode_image")


def read_image(function: Any, count: int, path: Any, /, mode: Any) -> Pictures:
    """`function(path, mode)`, for torchvision's `read_image` or `decode_image`."""
    modes = function.__globals__["ImageReadMode"]
    if not (mode is modes.UNCHANGED or mode is modes.RGB or (type(mode) is str and mode == "RGB")):
        raise NoPlan("it is compiled with the modes UNCHANGED and RGB")
    channels = None if mode is modes.UNCHANGED else 3
    paths = open_file(count, path, "rb").paths
    return Pictures(paths, channels, kind=Kind.TENSOR, read_call=(function, mode))


def file_of(count: int, value: Any) -> OpenFiles:
    """The files that `with value:` closes."""
    files = value.files if type(value) is Pictures else value
    if type(files) is not OpenFiles:
        raise refusal(value)
    return files


def close(count: int, files: OpenFiles) -> None:
    """Ends the `with` block of some files."""
    files.is_closed = True


def from_array(count: int, pixels: Any, /, mode: Any = None) -> Pictures:
    """`Image.fromarray`."""
    found = pixel_arrays.for_pillow(pixels)
    if mode is not None and (type(mode) is not str or _CHANNELS.get(mode) != found.channels):
        raise NoPlan("it is compiled for the mode that the array has")
    return Pictures(found.sources, found.channels, places=found.places)


def convert(count: int, value: Any, mode: Any) -> Pictures:
    """`Image.convert`."""
    channels = _CHANNELS.get(mode) if type(mode) is str else None
    if type(value) is not Pictures or channels is None or value.transform or value.read_call:
        raise NoPlan("only a conversion to RGB or L is compiled")
    _check_open(value)
    if value.channels in (None, channels):
        return Pictures(value.sources, channels, places=value.places)
    if value.places is None or channels == 1:
        raise NoPlan("a second conversion is compiled only from a grey array to RGB")
    repeated = np.broadcast_to(value.sources, (*value.sources.shape[:3], 3))
    return Pictures(repeated, channels, places=value.places)


def is_transform(function: Any) -> bool:
    return module_of(function).startswith("torchvision.transforms.")


def transformed(transform: Any, arguments: list[Any]) -> Pictures:
    """A call of one of torchvision's transforms."""
    if len(arguments) != 1 or (type(value := arguments[0]) is Pictures and value.transform):
        raise NoPlan("a transform is compiled for one image")
    if type(value) is not Pictures:
        found, kind = pixel_arrays.for_transform(value)
        return Pictures(found.sources, found.channels, transform, places=found.places, kind=kind)
    _check_open(value)
    return dataclasses.replace(value, transform=transform, files=None)


def last_picture(count: int, steps: Local) -> Pictures:
    """Returns the last of all that was opened or made: a file's one image, or a view of arrays."""
    *earlier, last = steps.members
    views = [view for step in earlier if getattr(step, "transform", None) for view in step.views]
    # Opening can fail, so even a file that is not used has to be this image's.
    sources = [step.paths if type(step) is OpenFiles else step.sources for step in steps.members]
    are_arrays = all(type(each) is np.ndarray for each in sources)
    is_one_chain = not views and all(each is sources[0] for each in sources)
    if not (are_arrays or is_one_chain) or type(last) is not Pictures or not last.transform:
        raise NoPlan("a file is batched if it is opened and given to one transform")
    conversions = {getattr(step, "channels", None) for step in earlier} - {None}
    if last.are_files and conversions - {last.channels}:
        raise NoPlan("the result of convert() is not used")
    last.earlier_views = *views, *last.earlier_views
    return last


def _check_open(pictures: Pictures) -> None:
    if pictures.files is not None and pictures.files.is_closed:
        raise NoPlan("the image's file has been closed")
