"""The rule for an `Image.open` whose image serves only to be converted. See `single_use`."""

import contextlib
import functools
import io
import os
import pathlib
import weakref
from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from stoker.planning.calls.dispatch import DECLINED
from stoker.planning.patches import combined, library_code
from stoker.planning.vision import jpeg, pillow_memory
from stoker.planning.vision.libraries import of_decoding

_PATHS = (str, pathlib.PosixPath, pathlib.WindowsPath)
_STREAMS = (io.BufferedReader, io.BytesIO)


class OpenRule:
    """Decodes a plain JPEG without Pillow's file object, and spares any other image a copy.

    Raises `NoPlan` if Pillow's code for opening, converting or copying is replaced.
    """

    def __init__(self) -> None:
        methods = (PngImageFile, "convert"), (PngImageFile, "copy"), (JpegImageFile, "copy")
        self._code = combined(library_code((*methods, (Image, "new"))), of_decoding())
        self.original = Image.open
        self._infos = jpeg.InfoReader(self.original)
        self._decodes = jpeg.agrees_with_pillow()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords or not self._code.is_unchanged():
            return DECLINED
        (source,) = arguments
        if self._decodes and (file := _read(source)) is not None:
            with contextlib.suppress(OSError):  # Pillow refuses the header, and says so below.
                return _OpenedJpeg(source, file, self._infos.info_of(file), self.original)
        image: Any = self.original(source)
        if type(image) in (JpegImageFile, PngImageFile):
            proxy: Any = weakref.proxy(image)  # A cycle would keep its file open.
            image.copy = functools.partial(pillow_memory.moved, proxy)
        return image


class _OpenedJpeg:
    """Has the little of an opened image that its one use needs."""

    def __init__(self, source: Any, file: jpeg.File, info: dict[Any, Any], opener: Any) -> None:
        self._source = source
        self._file = file
        self._info = info
        self._open = opener

    def __enter__(self) -> "_OpenedJpeg":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def convert(self, *arguments: Any, **keywords: Any) -> Any:
        if [*map(type, arguments)] == [str] and arguments == ("RGB",) and not keywords:
            file = self._file
            image = Image.new("RGB", (file.width, file.height), None)
            pixels = pillow_memory.pixels_of(image)
            if pixels is not None and jpeg.decode(file, file.height, pixels) is not None:
                image.info = self._info
                return image
        with self._open(self._source) as opened:
            return opened.convert(*arguments, **keywords)


def _read(source: Any) -> jpeg.File | None:
    """Returns None where Pillow must open the source, also to say what is wrong with it."""
    try:
        if type(source) in _STREAMS:
            return jpeg.read(source)
        if type(source) in _PATHS and os.path.isfile(source):  # Opening a pipe has an effect.
            with open(source, "rb", buffering=0) as stream:
                return jpeg.read(stream)
    except (OSError, ValueError):
        pass
    return None
