"""Comparing a stage with the installed torchvision and Pillow, once for each set of options."""

import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.planning.patches import LibraryCode
from stoker.planning.vision.dice import DrawingFrom, OneAtATime, WholeBatch
from stoker.planning.vision.images import Images
from stoker.planning.vision.stage import Form, Refused, Stage
from stoker.planning.vision.watch import options_of
from stoker.transport.segments import Bytes

_verdicts: dict[tuple[Any, ...], bool] = {}


def agrees(stage: Stage, transform: Any, form: Form, channels: int, code: LibraryCode) -> bool:
    """Whether the two give the same pixels and take the same draws. Uses no global generator.

    `code` is what the transform runs. If any of that changes, the two are compared again.
    """
    key = code, repr(options_of(transform)), form is Form.PILLOW, channels
    if key not in _verdicts:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _verdicts[key] = all(
                    _agrees_on(stage, transform, form, (*size, channels), seed)
                    for seed, size in enumerate(stage.probe_sizes())
                )
        except Exception:
            _verdicts[key] = False
    return _verdicts[key]


def _agrees_on(stage: Stage, transform: Any, form: Form, shape: tuple[int, ...], seed: int) -> bool:
    count = 4 if shape[0] * shape[1] < 4096 and not stage.computes else 2
    noise = np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)
    theirs = torch.Generator().manual_seed(seed)
    ours = torch.Generator().manual_seed(seed)
    dice = OneAtATime(ours)
    expected = []
    for pixels in noise:
        images = Images.of_array(pixels)
        try:
            stage.apply(images, dice)
        except Refused:
            return _raises(transform, pixels, form, theirs) and _in_step(ours, theirs)
        expected.append(_original(transform, pixels, form, theirs))
        if not np.array_equal(images.to_array()[0], expected[-1]) or not _in_step(ours, theirs):
            return False
    if not stage.regular:
        return True
    images = Images.of_array(noise, np.arange(count))
    stage.apply(images, WholeBatch(ours.manual_seed(seed), count, dice.taken // count))
    return np.array_equal(images.to_array(), expected) and _in_step(ours, theirs)


def _original(transform: Any, pixels: Bytes, form: Form, generator: torch.Generator) -> Any:
    with DrawingFrom(generator):
        if form is not Form.PILLOW:
            return transform(torch.from_numpy(pixels).permute(2, 0, 1)).permute(1, 2, 0).numpy()
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        return np.atleast_3d(np.asarray(transform(image)))


def _raises(transform: Any, pixels: Bytes, form: Form, generator: torch.Generator) -> bool:
    try:
        _original(transform, pixels, form, generator)
    except Exception:
        return True
    return False


def _in_step(ours: torch.Generator, theirs: torch.Generator) -> bool:
    return torch.equal(ours.get_state(), theirs.get_state())
