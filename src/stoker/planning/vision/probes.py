"""Comparing a stage with the installed torchvision and Pillow, once for each set of options."""

import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.planning.patches import LibraryCode
from stoker.planning.vision.images import Images
from stoker.planning.vision.random_sources import DrawingFrom, OneAtATime, ReadAhead, WholeBatch
from stoker.planning.vision.stages.base import Batching, Form, Input, Refused, Stage
from stoker.planning.vision.watch import options_of
from stoker.transport.segments import Bytes

_verdicts: dict[tuple[Any, ...], bool] = {}


def agrees(stage: Stage, transform: Any, given: Input, code: LibraryCode) -> bool:
    """Whether the two give the same pixels and take the same draws. Uses no global generator.

    `code` is what the transform runs. If any of that changes, the two are compared again.
    """
    key = code, repr(options_of(transform)), given
    if key not in _verdicts:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _verdicts[key] = all(
                    _agrees_on(stage, transform, given, size, seed)
                    for seed, size in enumerate(stage.probe_sizes())
                )
        except Exception:
            _verdicts[key] = False
    return _verdicts[key]


def _agrees_on(
    stage: Stage, transform: Any, given: Input, size: tuple[int, int], seed: int
) -> bool:
    count = stage.probe_count
    shape = count, *size, given.channels
    noise = np.random.default_rng(seed).integers(9, 240, size=shape, dtype=np.uint8)
    theirs = torch.Generator().manual_seed(seed)
    ours = torch.Generator().manual_seed(seed)
    rng = OneAtATime(ours)
    expected = []
    for pixels in noise:
        images = Images.of_array(pixels)
        try:
            stage.run(images, rng)
        except Refused:
            return _raises(transform, pixels, given.form, theirs) and _in_step(ours, theirs)
        expected.append(_original(transform, pixels, given.form, theirs))
        if not np.array_equal(_values(images)[0], expected[-1]) or not _in_step(ours, theirs):
            return False
    if stage.batching is Batching.NONE:
        return True
    images = Images.of_array(noise, np.arange(count))
    ahead = ReadAhead(ours.manual_seed(seed), count)
    stage.apply(images, *stage.stack([stage.draw(ahead, *size) for _ in range(count)]))
    ahead.synchronised()
    is_same = np.array_equal(_values(images), expected) and _in_step(ours, theirs)
    if stage.batching is Batching.WHOLE:
        images = Images.of_array(noise, np.arange(count))
        stage.run(images, WholeBatch(ours.manual_seed(seed), count, rng.taken // count))
        is_same &= np.array_equal(_values(images), expected) and _in_step(ours, theirs)
    return is_same


def _values(images: Images) -> Any:
    values = images.to_array().astype(np.float32)
    images.erase(values.transpose(0, 3, 1, 2))
    return values


def _original(transform: Any, pixels: Bytes, form: Form, generator: torch.Generator) -> Any:
    with DrawingFrom(generator):
        if form is Form.PILLOW:
            image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
            return np.atleast_3d(np.asarray(transform(image)))
        tensor = torch.from_numpy(pixels.astype(np.float32 if form is Form.TENSOR else np.uint8))
        return transform(tensor.permute(2, 0, 1)).permute(1, 2, 0).numpy()


def _raises(transform: Any, pixels: Bytes, form: Form, generator: torch.Generator) -> bool:
    try:
        _original(transform, pixels, form, generator)
    except Exception:
        return True
    return False


def _in_step(ours: torch.Generator, theirs: torch.Generator) -> bool:
    return torch.equal(ours.get_state(), theirs.get_state())
