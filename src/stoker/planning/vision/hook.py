"""What a rewritten `__getitem__` calls to open and transform one image."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stoker.planning.vision.random_sources import OneAtATime
from stoker.planning.vision.runner import Runner
from stoker.planning.vision.steps import for_user


@dataclass(slots=True)
class _File:
    """The result of `Image.open(path)`, and perhaps of `.convert("RGB")`, before it is decoded."""

    path: Any
    is_rgb: bool = False
    #: Pillow's image, once any code but the planned transform has needed it.
    image: Any = None


class ImageHook:
    """Runs the planned transform as its compiled pipeline, and any other call as it is.

    A live hook first checks that the transform is unchanged. A bound one keeps what was planned.
    """

    def __init__(
        self, runner: Runner, transform: Any, generator: torch.Generator, *, live: bool
    ) -> None:
        self._runner = runner
        self._transform = transform
        self._rng = OneAtATime(generator)
        self._live = live

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        runner = self._runner
        value = arguments[0]
        if runner.reader and function is runner.reader.open_image and _is_path(value):
            return _File(value)
        if function is not self._transform or (
            self._live and not runner.pipeline.watch.is_unchanged()
        ):
            return function(*map(self.real, arguments))
        if type(value) is _File and value.is_rgb and value.image is None:
            return runner.from_file(value.path, self._rng, for_user)
        return runner.from_value(self.real(value), self._rng, for_user)

    def convert(self, image: Any, argument: Any) -> Any:
        is_rgb = type(argument) is str and argument == "RGB"
        if type(image) is _File and image.image is None and is_rgb:
            return _File(image.path, is_rgb=True)
        return self.real(image).convert(self.real(argument))

    def real(self, value: Any) -> Any:
        if type(value) is not _File:
            return value
        if value.image is None:
            assert self._runner.reader is not None
            image = self._runner.reader.open_image(value.path)
            value.image = image.convert("RGB") if value.is_rgb else image
        return value.image


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
