"""The rule for an `Image.open` whose image serves only to be converted. See `single_use`."""

import contextlib
import functools
import io
import os
import pathlib
import weakref
from collections.abc import Callable
from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from stoker.planning.calls.dispatch import DECLINED
from stoker.planning.patches import combined, library_code
from stoker.planning.vision import jpeg, pillow_memory
from stoker.planning.vision.decoding import File, current_decoder, images_of
from stoker.planning.vision.libraries import of_decoding
from stoker.planning.vision.operations import colour

_PATHS = (str, pathlib.PosixPath, pathlib.WindowsPath)
_STREAMS = (io.BufferedReader, io.BytesIO)


class OpenRule:
    """Decodes a plain JPEG or PNG without Pillow's file object, and spares any other a copy.

    Raises `NoPlan` if Pillow's code for opening, converting or copying is replaced.
    """

    def __init__(self) -> None:
        roots = (PngImageFile, "copy"), (JpegImageFile, "copy"), (Image, "new")
        self._code = combined(library_code(roots), of_decoding())
        self.original = Image.open
        self._decoder = current_decoder()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords or not self._code.is_unchanged():
            return DECLINED
        (source,) = arguments
        file = self._read(source)
        if file is not None and (info := self._decoder.info_of(file)) is not None:
            return _Opened(file, info, functools.partial(self.original, source))
        image: Any = self.original(source)
        if type(image) in (JpegImageFile, PngImageFile):
            proxy: Any = weakref.proxy(image)  # A cycle would keep its file open.
            image.copy = functools.partial(pillow_memory.moved, proxy)
        return image

    def _read(self, source: Any) -> File | None:
        """Returns None where Pillow must open the source, also to say what is wrong with it."""
        with contextlib.suppress(OSError, ValueError):
            if type(source) in _STREAMS:
                return self._decoder.read(source)
            if type(source) in _PATHS and os.path.isfile(source):  # Opening a pipe has an effect.
                with open(source, "rb", buffering=0) as stream:
                    return self._decoder.read(stream)
        return None


class _Opened:
    """Has the little of an opened image that its one use needs."""

    def __init__(self, file: File, info: dict[Any, Any], reopen: Callable[[], Any]) -> None:
        self._file = file
        self._info = info
        self._reopen = reopen

    def __enter__(self) -> "_Opened":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def convert(self, *arguments: Any, **keywords: Any) -> Any:
        is_plain = [*map(type, arguments)] == [str] and arguments[0] in ("RGB", "L")
        if is_plain and not keywords and (image := self._decode(*arguments)) is not None:
            image.info = self._info
            return image
        with self._reopen() as opened:
            return opened.convert(*arguments, **keywords)

    def _decode(self, mode: str) -> Image.Image | None:
        file = self._file
        if mode == "RGB" and isinstance(file, jpeg.File):
            image = Image.new(mode, (file.width, file.height), None)
            if (pixels := pillow_memory.pixels_of(image)) is not None:
                return None if jpeg.decode(file, file.height, pixels) is None else image
        if (images := images_of(file)) is None:
            return None
        if mode == "L":
            colour.to_grey(images)
        images.channels = len(mode)
        return images.to_pillow()
