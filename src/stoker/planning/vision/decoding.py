"""`Decoder`, which gives what Pillow would for plain JPEG and PNG files, in less time."""

import functools
import io
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import Image

from stoker.planning.attributes import module_of
from stoker.planning.patches import LibraryCode
from stoker.planning.vision import jpeg, pillow_memory, png
from stoker.planning.vision.images import Box, Decode, Images, Region
from stoker.planning.vision.libraries import of_decoding
from stoker.transport.segments import Bytes

File = jpeg.File | png.File
#: Decodes only the blocks around a box, or returns None.
Splice = Callable[[jpeg.File, Box], Region | None]

#: A text chunk can have any name, and Pillow takes these for its own.
ACTED_ON = frozenset({"bbox", "default_image", "interlace", "transparency"})
_MAX_METADATA_BYTES = 256
_MAX_KNOWN_METADATA = 256


class Decoder:
    """Reads files. Each method returns None where Pillow has to do the work."""

    def __init__(self) -> None:
        # Workers that were forked before this was replaced would not see it.
        self.open_image = Image.open
        self._convert = Image.Image.convert
        self._decodes_jpeg = jpeg.agrees_with_pillow()
        #: Pillow's `info` by the metadata that it was made from.
        self._infos: dict[bytes, dict[Any, Any]] = {}

    def read(self, stream: IO[bytes]) -> File | None:
        """Reads a file from its start. Of a pipe it consumes nothing."""
        if not stream.seekable():
            return None
        stream.seek(0)
        start = stream.read(len(png.SIGNATURE))
        stream.seek(0)
        file: File | None = None
        if start == png.SIGNATURE:
            file = png.parse(stream.read())
        elif start.startswith(jpeg.SIGNATURE) and self._decodes_jpeg:
            file = jpeg.parse(stream.read())
        limit = Image.MAX_IMAGE_PIXELS
        return file if file and (limit is None or file.height * file.width <= limit) else None

    def info_of(self, file: File) -> dict[Any, Any] | None:
        """Returns the `info` of Pillow's image. Pillow reads each usual header only once."""
        key = file.metadata
        if key is not None and key in self._infos:
            return self._infos[key].copy()
        try:
            info = self.open_image(io.BytesIO(file.raw)).info
        except (OSError, ValueError):
            return None
        if not ACTED_ON.isdisjoint(info):
            return None
        is_small = key is not None and len(key) <= _MAX_METADATA_BYTES
        if key is not None and is_small and len(self._infos) < _MAX_KNOWN_METADATA:
            self._infos[key] = info.copy()
        return info

    def decode_box(
        self, file: jpeg.File, splice: Splice | None, box: Box, out: Bytes | None
    ) -> Region:
        """Decodes at least a box of a JPEG. Pillow takes over a file that libjpeg remarks on."""
        if splice is not None and (region := splice(file, box)) is not None:
            return region
        pixels = jpeg.decode(file, box.top + box.height, out)
        if pixels is None:
            image = self.with_pillow(io.BytesIO(file.raw))
            if image.size != (file.width, file.height):
                raise OSError("the image's headers disagree about its size")
            pixels = np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8)
        return Region(pixels, 4 * (box.top * file.width + box.left), 4 * file.width)

    def with_pillow(self, stream: IO[bytes], mode: str = "RGB") -> Image.Image:
        """Returns `Image.open(stream).convert(mode)`."""
        image = self.open_image(stream)
        if "convert" in vars(type(image)):
            return image.convert(mode)
        if module_of(image).startswith("PIL.") and image.mode == mode:
            image.load()
            if image.mode == mode:  # Converting it is only a copy.
                return pillow_memory.moved(image)
        return self._convert(image, mode)


def current_decoder() -> Decoder:
    """Returns the decoder that all plans share, until some of Pillow's code changes."""
    return _decoder_for(of_decoding())


@functools.lru_cache(maxsize=1)
def _decoder_for(code: LibraryCode) -> Decoder:
    return Decoder()


def images_of(file: File) -> Images | None:
    """Decodes a whole file. Alpha is dropped, and a grey JPEG has three channels."""
    if isinstance(file, png.File):
        images = None if (pixels := png.decode(file)) is None else Images.of_array(pixels[..., :3])
    else:
        images = (
            None if (pixels := jpeg.decode(file, file.height)) is None else of_jpeg(file, pixels)
        )
    if images is not None:
        images.can_wait = True
    return images


def of_jpeg(file: File, pixels: Bytes | Decode) -> Images:
    """Returns the image of a JPEG, given its flat pixels or what decodes them."""
    return Images(pixels, 0, (file.height, file.width, 3), (file.width * 4, 4, 1))
