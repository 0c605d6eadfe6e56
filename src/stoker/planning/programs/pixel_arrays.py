"""Finding the grey or RGB bytes of each sample's image in arrays or tensors.

The pixels stay in the dataset's own memory if they can. Each function raises `NoPlan` for values
that are not such images.
"""

import enum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.planning.programs.conversions import stacked
from stoker.planning.programs.values import Objects, Stacked, refusal
from stoker.planning.refusals import NoPlan

_ONLY_BYTES = "an image is compiled if it is made of grey or RGB bytes"
_FLOATS = (np.float32, np.float64)
#: Images with up to this many numbers are copied into one array, to be transformed together.
MAX_STACKED = 96 * 96 * 3

Places = NDArray[np.int64]


class Kind(enum.Enum):
    """What the transform is given for each sample."""

    #: One of Pillow's images.
    IMAGE = enum.auto()
    #: H×W×C or H×W bytes in an array, of which `ToTensor` makes what it would of their image.
    ARRAY = enum.auto()
    #: C×H×W bytes in a tensor.
    TENSOR = enum.auto()
    #: Any other array or tensor of which `ToPILImage` makes a grey or an RGB image.
    OTHER = enum.auto()


class Pixels(NamedTuple):
    """One N×H×W×C array with each sample's place in it, or a list of H×W×C arrays and no places."""

    sources: Any
    places: Places | None

    @property
    def channels(self) -> int:
        """1 for grey, or 3."""
        return int(self.sources[0].shape[2])


def for_pillow(value: Any) -> Pixels:
    """Returns the pixels that `Image.fromarray` would take."""
    rows, places = _rows_of(value)
    pixels = _as_pixels(rows, places)
    if any(each.shape[2:] == (1,) for each in (rows if places is None else rows[:1])):
        raise NoPlan(_ONLY_BYTES)
    return pixels


def for_transform(value: Any) -> tuple[Pixels, Kind]:
    """Returns the pixels that `ToPILImage` would take, and what kind of value they came from."""
    rows, places = _rows_of(value)
    kind = Kind.ARRAY
    if type(rows) is torch.Tensor:
        kind = Kind.TENSOR if rows.ndim == 4 else Kind.OTHER
        rows = np.from_dlpack(rows.permute(0, 2, 3, 1) if rows.ndim == 4 else rows)
    if places is not None and rows.dtype in _FLOATS and rows[0].size <= MAX_STACKED:
        levels = rows[places] * 255
        if not (levels.min() >= 0 and levels.max() < 256):  # Or the cast would not be defined.
            raise NoPlan("floats are batched if they go to ToPILImage(), and lie between 0 and 1")
        kind = Kind.OTHER
        rows = levels.astype(np.uint8)
        places = np.arange(len(places))
    pixels = _as_pixels(rows, places)
    images = pixels.sources if places is None else pixels.sources[:1]
    # The stride of a side of 1 shows where a tensor came from.
    return pixels, Kind.OTHER if any(1 in each.shape[:2] for each in images) else kind


def _rows_of(value: Any) -> tuple[Any, Places | None]:
    """Returns many values with each sample's place among them, or a list of arrays and None."""
    if type(value) is Objects and set(map(type, value.items)) == {np.ndarray}:
        forms = {(each.shape, each.dtype, each.flags.c_contiguous) for each in value.items}
        first = value.items[0]
        if first.size > MAX_STACKED or forms != {(first.shape, first.dtype, True)}:
            return value.items, None
    if not isinstance(value := stacked(value), Stacked):
        raise refusal(value)
    waiting = value.ungathered
    return (value.stack, np.arange(len(value.stack))) if waiting is None else waiting[:2]


def _as_pixels(rows: Any, places: Places | None) -> Pixels:
    """Checks what `_rows_of` has given."""
    if places is not None:
        return Pixels(_checked(rows), places)
    images = [_checked(each[None])[0] for each in rows]
    if len({each.shape[2] for each in images}) > 1:
        raise NoPlan("some of its images are grey and some are not")
    return Pixels(images, None)


def _checked(rows: Any) -> NDArray[np.uint8]:
    """Returns N×H×W×C bytes."""
    if type(rows) is not np.ndarray and type(rows) is not np.memmap:
        raise NoPlan(_ONLY_BYTES)
    images: NDArray[Any] = rows[..., None] if rows.ndim == 3 else rows
    if images.dtype != np.uint8 or images.shape[3:] not in ((1,), (3,)):
        raise NoPlan(_ONLY_BYTES)
    if not images.size or min(images.strides) < 0:
        raise NoPlan("an image that is empty, or has a negative stride, is not batched")
    return images
