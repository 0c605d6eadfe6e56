"""From a path to an image: decoded as torchvision's loader does, or taken from the cache."""

import contextlib
import dataclasses
import functools
import io
import itertools
import os
import statistics
import traceback
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from PIL import Image, ImageFile

from stoker.planning.caching.cache import Cache
from stoker.planning.patches import combined
from stoker.planning.vision import jpeg, jpeg_crops
from stoker.planning.vision.cached_batch import CachedBatchRunner
from stoker.planning.vision.decoding import Decoder, File, current_decoder, images_of, of_jpeg
from stoker.planning.vision.image_cache import CachedFile, ImageCache
from stoker.planning.vision.images import Images
from stoker.planning.vision.libraries import of_decoding
from stoker.planning.vision.openers import Opener
from stoker.planning.vision.operations import colour
from stoker.planning.vision.pipeline import Pipeline, name_of
from stoker.planning.vision.random_sources import OneAtATime
from stoker.planning.vision.stages.base import Form
from stoker.planning.vision.steps import AsWritten, Fused, Pending, apply_stages
from stoker.planning.vision.watch import options_of
from stoker.randomness.seeds import Seeds

_DEFAULT_PIXEL_LIMIT = 2**30 // 4 // 3
_MODES = {1: "L", 3: "RGB"}


class FileReader:
    """Reads a file and applies the first steps of a fused pipeline, the `number`th of a plan."""

    def __init__(
        self, pipeline: Pipeline, cache: Cache | None, number: int, opener: Opener | None
    ) -> None:
        """Without an `opener`, every file is converted to the pipeline's mode."""
        self._opener = opener
        #: The library code that it bypasses.
        self.code = combined(of_decoding(), opener.code) if opener else of_decoding()
        self._channels = pipeline.channels
        self._decoder = current_decoder()
        (run,) = self._steps = pipeline.steps
        assert isinstance(run, Fused)
        self._keeps_info = run.gives is Form.PILLOW
        #: The stages before the first random step, whose result is cached.
        self._fixed: list[Any] = []
        self._splices = run.crops and jpeg_crops.agrees_with_pillow()
        self._cache = None
        self._together = None
        if cache is None:
            return
        self._fixed += itertools.takewhile(lambda pair: not pair[0].random, run.stages)
        rest = dataclasses.replace(run, stages=run.stages[len(self._fixed) :])
        self._rest: list[Fused | AsWritten] = [rest]
        self._together = CachedBatchRunner(rest) if run.lookups else None
        fixed = [(type(each), options_of(each), stage.given) for stage, each in self._fixed]
        what = " + ".join(["decode", *(name_of(each) for _, each in self._fixed)])
        self._cache = ImageCache(
            cache,
            f"images after {what}",
            number,
            options=repr([self._keeps_info, opener and opener.formats, self._channels, fixed]),
            keeps_info=self._keeps_info,
            indexes=self._splices and not self._fixed,
        )

    def read(self, path: Any, rng: OneAtATime) -> tuple[Any, list[Fused | AsWritten]]:
        """The image, and the steps that it has yet to go through."""
        if self._cache is None or (cached := self._cache.find(path)) is None:
            return self._open(path), self._steps
        if (images := cached.images(functools.partial(self._uncached, path))) is not None:
            return images, self._rest
        start = perf_counter()
        opened = self._open(path, cached)
        if not isinstance(opened, Images) and (self._opener or "transparency" in opened.info):
            return opened, self._steps
        images = opened if isinstance(opened, Images) else Images.of_pillow(opened)
        apply_stages(self._fixed, images, rng)
        if cached.wants_pixels(images.height * images.width * images.channels):
            cached.store(images, start)
        return images, self._rest

    def write_together(
        self,
        paths: list[Any],
        write: Callable[[Pending], object],
        generator: torch.Generator,
        seeds: Seeds | None,
    ) -> bool:
        """Writes the images in groups, if all are cached. If it returns False, nothing is drawn."""
        if self._cache is None or self._together is None or self._together.has_declined:
            return False
        if len(paths) < 2 or (cached := self._cache.find_all(paths)) is None:
            return False
        state = generator.get_state()
        written = [write(group) for group in self._together.run(cached.images, generator, seeds)]
        if not (is_done := bool(written) and cached.confirm()):
            generator.set_state(state)
        return is_done

    def cache_needs(self, paths: list[Any]) -> dict[str, float]:
        """Returns the description of what the cache keeps, with its mean size for these files."""
        assert self._cache is not None
        sizes = []
        for path in paths:
            with contextlib.suppress(Exception):  # It fails again in its batch.
                images = self._uncached(path)
                sizes.append(images.height * images.width * images.channels)
        return {self._cache.what: statistics.fmean(sizes)} if sizes else {}

    def _uncached(self, path: Any) -> Images:
        """Returns what the cache keeps of a file."""
        opened = self._open(path)
        if self._opener and not isinstance(opened, Images):
            raise OSError("an image's file is not of the kind that the cache keeps")
        images = opened if isinstance(opened, Images) else Images.of_pillow(opened)
        apply_stages(self._fixed, images, OneAtATime(torch.Generator()))
        return images

    def _open(self, path: Any, cached: CachedFile | None = None) -> Any:
        """Returns `Images`, or else what the dataset's own code would give its transform."""
        if self._opener and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return self._opener.open(path)  # It has its own errors.
        with open(path, "rb", buffering=0) as unbuffered:
            file = self._decoder.read(unbuffered)
            if cached is not None:
                cached.check_version(unbuffered)
            if file is not None and (images := self._without_pillow(file, cached)) is not None:
                return images
            if self._opener:
                return self._opener.open(path)
            with io.BufferedReader(unbuffered) as stream:
                image = self._decoder.with_pillow(stream, _MODES[self._channels])
        return Images.of_pillow(image) if not self._keeps_info else image

    def _without_pillow(self, file: File, cached: CachedFile | None) -> Images | None:
        if self._opener and self._opener.leaves(file):
            return None
        # Without a conversion, Pillow finds a file to be damaged only after some of the draws.
        if isinstance(file, jpeg.File) and (not self._opener or jpeg.cannot_fail(file)):
            if (info := self._decoder.info_of(file) if self._keeps_info else {}) is None:
                return None
            splice = jpeg_crops.decode if cached is None else cached.decode_crop
            decode = self._decoder.decode_box
            images = of_jpeg(
                file, functools.partial(decode, file, splice if self._splices else None)
            )
        # Pillow may refuse a PNG for its metadata.
        elif (info := self._decoder.info_of(file)) is None or not (decoded := images_of(file)):
            return None
        else:
            images = decoded
        if self._channels == 1 < file.channels:
            colour.to_grey(images)
        images.channels = self._channels
        images.info = info
        return images


def changed_pillow_setting() -> str | None:
    """The name of a setting of Pillow's that decides what a file gives, and is not its default."""
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        return "ImageFile.LOAD_TRUNCATED_IMAGES"
    return None if Image.MAX_IMAGE_PIXELS == _DEFAULT_PIXEL_LIMIT else "Image.MAX_IMAGE_PIXELS"


def is_undecodable(error: Exception) -> bool:
    """Whether `error` comes from decoding that was put off until after the draws."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is Decoder.decode_box.__code__ for frame, _ in frames)
