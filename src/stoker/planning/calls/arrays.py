"""Rules between NumPy's arrays and Pillow's images, which spare unpacking the pixels twice."""

import functools
from typing import Any

import numpy as np
from PIL import Image

from stoker.planning.calls.dispatch import DECLINED, Rule, load_later
from stoker.planning.calls.pillow_rules import MIN_PIXELS, is_plain
from stoker.planning.calls.survey import Survey
from stoker.planning.patches import LibraryCode, is_original_at
from stoker.planning.vision import deferred
from stoker.planning.vision.images import Images
from stoker.planning.vision.libraries import of_conversions

_DTYPES = (None, np.uint8, np.float32, np.float64, float, "uint8", "float32")


def array_rules(survey: Survey) -> dict[str, tuple[Any, Rule]]:
    """Returns the rules for the functions that were found, by their titles."""
    code = of_conversions()
    rules: dict[str, tuple[Any, Rule]] = {}
    for name in ("array", "asarray"):
        if survey.reaches(original := vars(np)[name]) and is_original_at(np, name):
            rules[f"np.{name}"] = original, functools.partial(_to_array, code, name == "array")
    if survey.reaches(Image.fromarray):
        rules["Image.fromarray"] = Image.fromarray, functools.partial(_from_array, code)
    return rules


def _to_array(code: LibraryCode, copies: bool, /, *arguments: Any, **keywords: Any) -> Any:
    """`np.array(image)`, or without `copies` `np.asarray(image)`."""
    if not arguments or not is_plain(image := arguments[0]) or keywords.keys() - {"dtype"}:
        return DECLINED
    dtype, *others = *arguments[1:], *keywords.values(), None
    if len(others) > 1 or type(dtype) not in (type, str, type(None)) or dtype not in _DTYPES:
        return DECLINED
    if image.width * image.height < MIN_PIXELS or not code.is_unchanged():
        return DECLINED
    if deferred.source_of(image) is None and not load_later(image):
        image.load()
    shape = (image.height, image.width, *[3] * (image.mode == "RGB"))
    pixels = Images.of_pillow(image).unpack_into(np.empty(shape, np.uint8))
    if dtype is not None and np.dtype(dtype) != np.uint8:
        return pixels.astype(dtype)
    return pixels if copies else np.ndarray(shape, np.uint8, pixels.tobytes())


def _from_array(code: LibraryCode, /, *arguments: Any, **keywords: Any) -> Any:
    """`Image.fromarray`, of RGB bytes. A grey image would share the array's memory."""
    if len(arguments) != 1 or keywords or type(pixels := arguments[0]) is not np.ndarray:
        return DECLINED
    is_rgb = pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)
    if not is_rgb or pixels.size < 3 * MIN_PIXELS or not code.is_unchanged():
        return DECLINED
    images = Images(pixels.flatten(), 0, pixels.shape, (3 * pixels.shape[1], 3, 1))
    images.can_wait = True
    return images.to_deferred()
