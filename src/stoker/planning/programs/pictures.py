"""Opening an image and transforming it. Both wait until the rest of the batch is known.

They alone draw, so until then a batch can still be left to the dataset's own code.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.planning.attributes import module_of
from stoker.planning.programs.conversions import stacked
from stoker.planning.programs.values import Arrays, Local, Varying, atoms, refusal
from stoker.planning.source import NoPlan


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
    #: None until a file's mode is known.
    channels: int | None
    #: One for all, or in `Objects` one for each sample.
    transform: Any = None
    #: Until the images are converted, the files that have to stay open for them.
    files: OpenFiles | None = None
    #: With an array of many images: which one each sample has.
    places: Any = None
    #: The other images of the same samples, which are transformed before this one.
    earlier_views: tuple["Pictures", ...] = ()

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
    """`Image.fromarray`. The images stay in the dataset's array if they are still there."""
    if type(pixels := stacked(pixels)) is Arrays:
        waiting = pixels.ungathered
        rows = pixels.stack if waiting is None else waiting.rows
        channels = 1 if rows.ndim == 3 else 3 if rows.shape[3:] == (3,) else 0
        is_usual = mode is None or (type(mode) is str and mode == {1: "L", 3: "RGB"}.get(channels))
        if rows.dtype == np.uint8 and rows.size and channels and is_usual:
            places = np.arange(count) if waiting is None else waiting.places
            return Pictures(rows[..., None] if channels == 1 else rows, channels, places=places)
    raise NoPlan("it is compiled for grey or RGB bytes")


def convert(count: int, value: Any, mode: Any) -> Pictures:
    is_rgb = type(mode) is str and mode == "RGB"
    if type(value) is not Pictures or not is_rgb or value.channels == 1 or value.transform:
        raise NoPlan("only a conversion to RGB is compiled")
    if value.files is not None and value.files.is_closed:
        raise NoPlan("the image's file has been closed")
    return Pictures(value.sources, 3, places=value.places)


def is_transform(function: Any) -> bool:
    return module_of(function).startswith("torchvision.transforms.")


def transformed(transform: Any, arguments: list[Any]) -> Pictures:
    if len(arguments) != 1 or type(value := arguments[0]) is not Pictures or value.transform:
        raise NoPlan("a transform is compiled for one Pillow image")
    if value.channels is None:
        raise NoPlan("the image's mode is not known: add .convert('RGB')")
    return Pictures(value.sources, value.channels, transform, places=value.places)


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
    last.earlier_views = *views, *last.earlier_views
    return last
