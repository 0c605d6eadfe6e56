"""`Opener`, for files that go to the transform as they were saved, without Pillow's `convert`.

A pipeline is compiled for files like the first. Any other file is opened as the dataset would
open it, and goes through the transforms as written.
"""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.planning.patches import LibraryCode
from stoker.planning.programs.pictures import Pictures
from stoker.planning.refusals import NoPlan
from stoker.planning.vision import jpeg, libraries, png
from stoker.planning.vision.decoding import File, current_decoder


class Opener(NamedTuple):
    """Which files Stoker decodes, and the dataset's own call for the others."""

    formats: tuple[type, ...]
    channels: int
    open: Callable[[Any], Any]
    #: The library code that is bypassed.
    code: LibraryCode

    def leaves(self, file: File) -> bool:
        """Returns whether a file is left to the dataset's own call."""
        return type(file) not in self.formats or file.channels != self.channels


def opener_for(pictures: Pictures) -> Opener | None:
    """Returns None if Pillow converts the files. Raises `NoPlan` if the first is not decoded."""
    if pictures.read_call:
        function, mode = pictures.read_call
        code = libraries.of_image_reader(function)
        if not _decodes_alike(function, mode, code):
            raise NoPlan(f"torchvision's {function.__name__} gives other pixels than Stoker's")
        opener = Opener((jpeg.File,), 0, functools.partial(function, mode=mode), code)
    elif pictures.channels is None:
        formats = jpeg.File, png.File
        opener = Opener(formats, 0, current_decoder().open_image, libraries.of_decoding())
    else:
        return None
    if os.path.isfile(path := pictures.sources[0]):  # Opening a pipe has an effect.
        with open(path, "rb", buffering=0) as stream:
            file = current_decoder().read(stream)
        if file is not None and type(file) in opener.formats and file.channels in (1, 3):
            return opener._replace(channels=pictures.channels or file.channels)
    raise NoPlan("its first file is not of a kind that Stoker decodes, and is not converted")


@functools.lru_cache(maxsize=8)
def _decodes_alike(function: Any, mode: Any, code: LibraryCode) -> bool:
    """torchvision brings its own build of libjpeg. `code` makes it compare again after a change."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        for file, expected in jpeg.examples():
            if file is None:
                return False
            (path := Path(folder, "example.jpg")).write_bytes(file.raw)
            pixels = function(str(path), mode).permute(1, 2, 0).numpy()
            if not np.array_equal(pixels, expected[..., : pixels.shape[2]]):
                return False
    return True
