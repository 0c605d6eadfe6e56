"""`Decoder`, which gives what Pillow would for plain JPEG and PNG files, in less time."""

import functools
import io
from typing import IO, Any

from PIL import Image

from stoker.planning.patches import LibraryCode
from stoker.planning.vision import jpeg, png
from stoker.planning.vision.images import Images
from stoker.planning.vision.libraries import of_decoding

File = jpeg.File | png.File

# A text chunk can have any name, and Pillow takes these for its own.
_ACTED_ON = frozenset({"bbox", "default_image", "interlace", "transparency"})
_MAX_METADATA_BYTES = 256
_MAX_KNOWN_METADATA = 256


class Decoder:
    """Reads files. Each method returns None where Pillow has to do the work."""

    def __init__(self) -> None:
        # Workers that were forked before this was replaced would not see it.
        self._open_image = Image.open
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
            info = self._open_image(io.BytesIO(file.raw)).info
        except (OSError, ValueError):
            return None
        if not _ACTED_ON.isdisjoint(info):
            return None
        is_small = key is not None and len(key) <= _MAX_METADATA_BYTES
        if key is not None and is_small and len(self._infos) < _MAX_KNOWN_METADATA:
            self._infos[key] = info.copy()
        return info


def current_decoder() -> Decoder:
    """Returns the decoder that all plans share, until some of Pillow's code changes."""
    return _decoder_for(of_decoding())


@functools.lru_cache(maxsize=1)
def _decoder_for(code: LibraryCode) -> Decoder:
    return Decoder()


def images_of(file: File) -> Images | None:
    """Decodes a whole file. Alpha is dropped, and a grey JPEG has three channels."""
    if isinstance(file, png.File):
        pixels = png.decode(file)
        return None if pixels is None else Images.of_array(pixels[..., :3])
    if (flat := jpeg.decode(file, file.height)) is None:
        return None
    return Images(flat, 0, (file.height, file.width, 3), (file.width * 4, 4, 1))
