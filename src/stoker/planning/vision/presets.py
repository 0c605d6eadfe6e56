"""The presets that `weights.transforms()` returns, as the transforms that they amount to."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from stoker import _torch
from stoker.planning.patches import LibraryCode
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.watch import options_of


def _as_floats() -> list[Any]:
    return [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float)]


def _resize(preset: Any) -> Any:
    return transforms.Resize(preset.resize_size, preset.interpolation, None, preset.antialias)


def _classification(preset: Any) -> list[Any]:
    normalize = transforms.Normalize(preset.mean, preset.std)
    return [_resize(preset), transforms.CenterCrop(preset.crop_size), *_as_floats(), normalize]


def _segmentation(preset: Any) -> list[Any]:
    resizes = [_resize(preset)] if isinstance(preset.resize_size, list) else []
    return [*resizes, *_as_floats(), transforms.Normalize(preset.mean, preset.std)]


#: By a preset's class: what returns the transforms that do the same to one of Pillow's images.
PRESETS: dict[type, Callable[[Any], list[Any]]] = {
    _torch.vision_preset("ImageClassification"): _classification,
    _torch.vision_preset("SemanticSegmentation"): _segmentation,
    _torch.vision_preset("ObjectDetection"): lambda preset: _as_floats(),
}

_verdicts: dict[tuple[LibraryCode, str], bool] = {}


def parts_of(preset: Any, code: LibraryCode) -> list[Any]:
    """Returns a preset's transforms, or raises `NoPlan`. `code` is what the preset runs."""
    try:
        parts = PRESETS[type(preset)](preset)
        if (key := (code, repr(options_of(preset)))) not in _verdicts:
            noise = np.random.default_rng(0).integers(256, size=(31, 40, 3), dtype=np.uint8)
            image = Image.fromarray(noise)
            _verdicts[key] = torch.equal(transforms.Compose(parts)(image), preset(image))
    except Exception as error:
        raise NoPlan(f"it fails on an RGB image: {error}") from error
    if not _verdicts[key]:
        raise NoPlan("it does not do what the known presets do")
    return parts
