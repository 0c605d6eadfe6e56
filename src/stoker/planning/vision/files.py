"""From a path to an image: decoded as torchvision's loader does, or taken from the cache."""

import dataclasses
import functools
import io
import os
import pickle
import struct
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from torchvision.datasets.folder import pil_loader

from stoker.planning.cache import Cache
from stoker.planning.vision import jpeg
from stoker.planning.vision.dice import OneAtATime
from stoker.planning.vision.images import Images
from stoker.planning.vision.pipeline import Pipeline
from stoker.planning.vision.steps import AsWritten, Fused, apply_stages
from stoker.planning.vision.watch import options_of
from stoker.transport.segments import Bytes

# A cached image: its height, width and channels, then its pixels, then its pickled `info`.
_SHAPE = struct.Struct("=III")


class FileReader:
    """Reads a file and applies the first steps of `pipeline`. The others are left in `rest`."""

    def __init__(self, pipeline: Pipeline, cache: Cache | None) -> None:
        self._cache = cache
        self._keeps_info = pipeline.shows_info
        self._quick = not self._keeps_info and jpeg.agrees_with_pillow()
        self.rest: list[Fused | AsWritten] = list(pipeline.steps)
        #: The stages before the first random step, whose result is cached.
        self.fixed: list[Any] = []
        first = self.rest[0] if self.rest else None
        if cache is not None and isinstance(first, Fused):
            for stage, transform in first.stages:
                if stage.random:
                    break
                self.fixed.append((stage, transform))
            self.rest[0] = dataclasses.replace(first, stages=first.stages[len(self.fixed) :])
        self._recipe = repr([self._keeps_info, [(type(t), options_of(t)) for _, t in self.fixed]])

    def read(self, path: Any, dice: OneAtATime) -> Images | Image.Image:
        cache = self._cache
        if cache is None or not isinstance(path, str | os.PathLike):
            return self._open(path)
        key = os.fsencode(path) + self._recipe.encode()
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return self._open(path)
        version = repr(
            (
                *(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns),
                *(ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS),
            )
        ).encode()
        if (entry := cache.get(key, version)) is not None:
            return _from_entry(entry)
        opened = self._open(path)
        images = opened if isinstance(opened, Images) else Images.of_pillow(opened)
        apply_stages(self.fixed, images, dice)
        if cache.has_room(images.height * images.width * images.channels):
            pixels = images.flatten()
            info = pickle.dumps(images.info) if self._keeps_info else b""
            shape = _SHAPE.pack(images.height, images.width, images.channels)
            cache.put(key, version, shape, pixels.data, info)
        return images

    def _open(self, path: Any) -> Images | Image.Image:
        if self._quick:
            with open(path, "rb", buffering=0) as file:
                raw = file.read()
            header, limit = jpeg.read_header(raw), Image.MAX_IMAGE_PIXELS
            if header is not None and (limit is None or header.height * header.width <= limit):
                shape, strides = (header.height, header.width, 3), (header.width * 3, 3, 1)
                return Images(functools.partial(_decode, raw, header), 0, shape, strides)
        image: Image.Image = pil_loader(path)
        is_fused = bool(self.rest) and isinstance(self.rest[0], Fused)
        return Images.of_pillow(image) if is_fused else image


class Undecodable(Exception):
    """Decoding, which was put off until after the draws, failed with the error in `args`."""


def _decode(raw: bytes, header: jpeg.Header, rows: int) -> Bytes:
    pixels = jpeg.decode(raw, header, rows)
    if pixels is not None:
        return pixels
    try:
        image = Image.open(io.BytesIO(raw)).convert("RGB")
        if image.size != (header.width, header.height):
            raise OSError("the image's headers disagree about its size")
    except Exception as error:
        raise Undecodable(error) from None
    return np.frombuffer(image.tobytes(), np.uint8)


def _from_entry(entry: memoryview) -> Images:
    height, width, channels = shape = _SHAPE.unpack_from(entry)
    size = height * width * channels
    pixels = np.frombuffer(entry, np.uint8, size, _SHAPE.size)
    images = Images(pixels, 0, shape, (width * channels, channels, 1))
    if info := entry[_SHAPE.size + size :]:
        images.info = pickle.loads(info)
    return images
