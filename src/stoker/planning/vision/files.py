"""From a path to an image: decoded as torchvision's loader does, or taken from the cache."""

import dataclasses
import functools
import io
import os
import pickle
import struct
import traceback
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from stoker.planning.attributes import module_of
from stoker.planning.cache import Cache
from stoker.planning.vision import jpeg, jpeg_crops, pillow_memory
from stoker.planning.vision.decoding import File, current_decoder, images_of
from stoker.planning.vision.images import Box, Images, Region
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.random_sources import OneAtATime
from stoker.planning.vision.steps import AsWritten, Fused, apply_stages
from stoker.planning.vision.watch import options_of
from stoker.transport.segments import Bytes

_DEFAULT_PIXEL_LIMIT = 2**30 // 4 // 3
# A cached image: its height, width and channels, then its pixels, then its pickled `info`.
_SHAPE = struct.Struct("=III")


class FileReader:
    """Reads a file and applies the first steps of `pipeline`."""

    def __init__(self, pipeline: Pipeline, cache: Cache | None) -> None:
        self._cache = cache
        self._decoder = current_decoder()
        # Workers that were forked before these were replaced would not see it.
        self.open_image = Image.open
        self._convert = Image.Image.convert
        self._keeps_info = pipeline.shows_info
        self._steps = pipeline.steps
        self._is_fused = bool(self._steps) and isinstance(self._steps[0], Fused)
        self._rest = list(pipeline.steps)
        #: The stages before the first random step, whose result is cached.
        self._fixed: list[Any] = []
        first = self._rest[0] if self._rest else None
        self._splices = isinstance(first, Fused) and first.crops and jpeg_crops.agrees_with_pillow()
        if cache is not None and isinstance(first, Fused):
            for stage, transform in first.stages:
                if stage.random:
                    break
                self._fixed.append((stage, transform))
            self._rest[0] = dataclasses.replace(first, stages=first.stages[len(self._fixed) :])
        fixed = [(type(each), options_of(each), stage.given) for stage, each in self._fixed]
        self._recipe = repr([self._keeps_info, fixed])

    def read(self, path: Any, rng: OneAtATime) -> tuple[Any, list[Fused | AsWritten]]:
        """The image, and the steps that it has yet to go through."""
        cache = self._cache
        version = None if self._cache is None else _version(path)
        if cache is None or version is None:
            return self._open(path), self._steps
        key = os.fsencode(path) + self._recipe.encode()
        if (entry := cache.get(key, version)) is not None:
            return _from_entry(entry), self._rest
        opened = self._open(path)
        if not isinstance(opened, Images) and "transparency" in opened.info:
            return opened, self._steps
        images = opened if isinstance(opened, Images) else Images.of_pillow(opened)
        apply_stages(self._fixed, images, rng)
        if cache.has_room(images.height * images.width * images.channels):
            pixels = images.to_array().ravel()
            info = pickle.dumps(images.info) if self._keeps_info else b""
            shape = _SHAPE.pack(images.height, images.width, images.channels)
            cache.put(key, version, shape, pixels.data, info)
        return images, self._rest

    def _open(self, path: Any) -> Images | Image.Image:
        with open(path, "rb", buffering=0) as unbuffered:
            file = self._decoder.read(unbuffered)
            if file is not None and (images := self._without_pillow(file)) is not None:
                return images
            with io.BufferedReader(unbuffered) as stream:
                image = self._with_pillow(stream)
        return Images.of_pillow(image) if self._is_fused and not self._keeps_info else image

    def _without_pillow(self, file: File) -> Images | None:
        is_jpeg = isinstance(file, jpeg.File)
        # Pillow may refuse a PNG for its metadata.
        info = {} if is_jpeg and not self._keeps_info else self._decoder.info_of(file)
        if info is None:
            return None
        if isinstance(file, jpeg.File):
            decode = functools.partial(self._decode, file)
            images = Images(decode, 0, (file.height, file.width, 3), (file.width * 4, 4, 1))
        elif (decoded := images_of(file)) is None:
            return None
        else:
            images = decoded
            images.channels = 3
        images.info = info
        return images

    def _decode(self, file: jpeg.File, box: Box, out: Bytes | None) -> Region:
        if self._splices and (region := jpeg_crops.decode(file, box)) is not None:
            return region
        pixels = jpeg.decode(file, box.top + box.height, out)
        if pixels is None:
            image = self._with_pillow(io.BytesIO(file.raw))
            if image.size != (file.width, file.height):
                raise OSError("the image's headers disagree about its size")
            pixels = np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8)
        return Region(pixels, 4 * (box.top * file.width + box.left), 4 * file.width)

    def _with_pillow(self, stream: IO[bytes]) -> Image.Image:
        image = self.open_image(stream)
        if "convert" in vars(type(image)):
            return image.convert("RGB")
        if module_of(image).startswith("PIL.") and image.mode == "RGB":
            image.load()
            if image.mode == "RGB":  # Converting it is only a copy.
                return pillow_memory.moved(image)
        return self._convert(image, "RGB")


def changed_pillow_setting() -> str | None:
    """The name of a setting of Pillow's that decides what a file gives, and is not its default."""
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        return "ImageFile.LOAD_TRUNCATED_IMAGES"
    return None if Image.MAX_IMAGE_PIXELS == _DEFAULT_PIXEL_LIMIT else "Image.MAX_IMAGE_PIXELS"


def _version(path: Any) -> bytes | None:
    """Changes when the file does, or what Pillow would make of it."""
    try:
        status = os.stat(os.fspath(path))
    except (OSError, ValueError, TypeError):
        return None
    times = status.st_mtime_ns, status.st_ctime_ns
    settings = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    return repr((status.st_ino, status.st_size, times, settings)).encode()


def is_undecodable(error: Exception) -> bool:
    """Whether `error` comes from decoding that was put off until after the draws."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is FileReader._decode.__code__ for frame, _ in frames)


def _from_entry(entry: memoryview) -> Images:
    shape = _SHAPE.unpack_from(entry)
    height, width, channels = shape
    size = height * width * channels
    pixels = np.frombuffer(entry, np.uint8, size, _SHAPE.size)
    images = Images(pixels, 0, shape, (width * channels, channels, 1))
    if info := entry[_SHAPE.size + size :]:
        images.info = pickle.loads(info)
    return images
