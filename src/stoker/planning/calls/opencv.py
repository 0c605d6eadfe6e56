"""The rule for `cv2.imread` and `cv2.imdecode` of a plain PNG. OpenCV is as quick for a JPEG."""

import os
import types
from typing import Any

import numpy as np

from stoker.planning.calls.dispatch import DECLINED, Rule
from stoker.planning.vision import png

# OpenCV's flags.
_UNCHANGED, _GRAYSCALE, _COLOR = -1, 0, 1
# Far below the limit at which OpenCV refuses an image.
_MAX_PIXELS = 1 << 26


class _Reader:
    """Gives the arrays that the imported OpenCV would."""

    def __init__(self, cv2: Any) -> None:
        self._convert = cv2.cvtColor
        #: By the file's channels and the flag: the conversion. None copies.
        self._codes = {
            (1, _UNCHANGED): None,
            (1, _GRAYSCALE): None,
            (1, _COLOR): cv2.COLOR_GRAY2BGR,
            (3, _UNCHANGED): cv2.COLOR_RGB2BGR,
            (3, _COLOR): cv2.COLOR_RGB2BGR,
            (4, _UNCHANGED): cv2.COLOR_RGBA2BGRA,
            (4, _COLOR): cv2.COLOR_RGBA2BGR,
        }

    def imread(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) not in (1, 2) or keywords:
            return DECLINED
        path, flags = (*arguments, _COLOR)[:2]
        if type(path) is not str or not path.lower().endswith(".png"):
            return DECLINED
        try:
            if not os.path.isfile(path):  # Opening a pipe has an effect.
                return DECLINED
            with open(path, "rb", buffering=0) as file:
                return self._decode(file.read(), flags)
        except OSError:
            return DECLINED

    def imdecode(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 2 or keywords or type(data := arguments[0]) is not np.ndarray:
            return DECLINED
        if data.dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
            return DECLINED
        is_png = data[: len(png.SIGNATURE)].tobytes() == png.SIGNATURE
        return self._decode(data.tobytes(), arguments[1]) if is_png else DECLINED

    def _decode(self, raw: bytes, flags: Any) -> Any:
        file = png.parse(raw) if type(flags) is int and raw.startswith(png.SIGNATURE) else None
        if file is None or (file.channels, flags) not in self._codes:
            return DECLINED
        if b"Raw profile" in file.metadata:  # It may have an orientation, which OpenCV applies.
            return DECLINED
        if file.height * file.width > _MAX_PIXELS or (pixels := png.decode(file)) is None:
            return DECLINED
        code = self._codes[file.channels, flags]
        return pixels[..., 0].copy() if code is None else self._convert(pixels, code)


def rules_for(cv2: Any) -> dict[str, tuple[Any, Rule]]:
    """Returns the rules by their titles, unless OpenCV is patched or decodes differently."""
    functions = cv2.imread, cv2.imdecode, cv2.imencode, cv2.cvtColor
    if not all(type(function) is types.BuiltinFunctionType for function in functions):
        return {}
    reader = _Reader(cv2)
    for channels in (1, 3, 4):
        noise = np.random.default_rng(0).integers(256, size=(5, 7, channels), dtype=np.uint8)
        _, data = cv2.imencode(".png", noise)
        for flags in (_UNCHANGED, _GRAYSCALE, _COLOR):
            ours = reader.imdecode(data.ravel(), flags)
            if ours is not DECLINED and not np.array_equal(ours, cv2.imdecode(data, flags)):
                return {}
    return {
        "cv2.imread": (cv2.imread, reader.imread),
        "cv2.imdecode": (cv2.imdecode, reader.imdecode),
    }
