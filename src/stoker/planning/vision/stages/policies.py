"""The stages that choose among many operations: RandAugment, TrivialAugmentWide and AutoAugment.

They take their magnitudes from the transform itself.
"""

import abc
import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import _torch
from stoker.kernels.colour import BRIGHTNESS, CONTRAST, SATURATION
from stoker.planning.patches import is_original
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import Images, PerImage
from stoker.planning.vision.operations import affine, colour
from stoker.planning.vision.random_sources import RandomSource
from stoker.planning.vision.stages.affine import Warping
from stoker.planning.vision.stages.base import Batching, Input, Params
from stoker.planning.vision.stages.options import chance, is_v2, whole_numbers

_ENHANCEMENTS = {"Brightness": BRIGHTNESS, "Color": SATURATION, "Contrast": CONTRAST}
_WITHOUT_MAGNITUDE = {
    "Identity": lambda images: None,
    "AutoContrast": colour.autocontrast,
    "Equalize": colour.equalize,
    "Invert": colour.invert,
}
_NOTHING = ("Identity", 0.0)
_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_NAMES = {*_ENHANCEMENTS, *_WITHOUT_MAGNITUDE, *_WARPS, "Sharpness", "Posterize", "Solarize"}
# Each of the transforms lacks one.
_COUNT = len(_NAMES) - 1


class _Operation(NamedTuple):
    """One of the operations that a transform chooses from."""

    name: str
    #: Empty if it takes none.
    magnitudes: list[float]
    is_signed: bool


@functools.lru_cache(maxsize=256)
def _shifts(side: int, bins: int) -> list[float]:
    largest = 150.0 / 331.0 * side
    return torch.linspace(0.0, largest, bins, dtype=torch.float32, device="cpu").tolist()


class _Policy(Warping):
    """Draws names and magnitudes in turn, and applies those operations."""

    batching = Batching.DRAWS_IN_TURN
    probe_count = 24
    #: Whether its shifts are shares of the image's sides.
    scales_shifts = True

    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        colour.check_blending()
        self._v2 = is_v2(transform)
        bins = getattr(transform, "num_magnitude_bins", 10)
        (self._bins,) = whole_numbers(bins, "num_magnitude_bins", 1, least=2)
        table = _torch.augmentation_table(transform) or {}
        if not all(is_original(function) for function, _ in table.values()):
            raise NoPlan("its magnitudes have been replaced")
        size = 37, 53
        space = [*map(_Operation._make, _torch.augmentation_space(transform, self._bins, *size))]
        self._latest = (0, 0), space
        self._names = [operation.name for operation in space]
        if len(_NAMES.intersection(self._names)) != len(space) or len(space) != _COUNT:
            raise NoPlan("its operations have been changed")
        if self._operations(*size) != space:
            raise NoPlan("its magnitudes have been replaced")

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        return tuple(self._choose(rng, self._operations(height, width)))

    def apply(self, images: Images, *params: PerImage) -> None:
        for names, magnitudes in zip(params[::2], params[1::2], strict=True):
            if type(names) is str:
                self._operate(names, images, magnitudes)
                continue
            for name in set(names.tolist()) - {"Identity"}:
                change = functools.partial(self._operate, name)
                images.apply_where(names == name, change, magnitudes)

    def probe_sizes(self) -> list[tuple[int, int]]:
        return [(23, 31), (12, 12), (9, 2)]

    @abc.abstractmethod
    def _choose(self, rng: RandomSource, operations: list[_Operation]) -> list[Any]:
        """Returns a name and a magnitude for each step, end to end. Their number is fixed."""

    def _operations(self, height: int, width: int) -> list[_Operation]:
        size, operations = self._latest
        if size != (height, width) and self.scales_shifts:
            sides = {"TranslateX": width, "TranslateY": height}
            operations = [
                _Operation(name, _shifts(sides[name], self._bins) if name in sides else fixed, sign)
                for name, fixed, sign in operations
            ]
            self._latest = (height, width), operations
        return operations

    def _step(self, rng: RandomSource, operation: _Operation, place: Any) -> tuple[str, float]:
        """Returns the name and the magnitude at `place`, with a random sign if it has one."""
        if not operation.magnitudes:
            return operation.name, 0.0
        magnitude = operation.magnitudes[place]
        if operation.is_signed and (rng.uniform(0, 1) <= 0.5 if self._v2 else rng.below(2)):
            return operation.name, -magnitude
        return operation.name, magnitude

    def _operate(self, name: str, images: Images, magnitude: PerImage) -> None:
        if name in _WITHOUT_MAGNITUDE:
            _WITHOUT_MAGNITUDE[name](images)
        elif name in _ENHANCEMENTS:
            colour.enhance(images, _ENHANCEMENTS[name], 1.0 + magnitude)
        elif name == "Sharpness":
            colour.sharpen(images, 1.0 + magnitude)
        elif name == "Posterize":
            colour.posterize(images, magnitude)
        elif name == "Solarize":
            colour.solarize(images, 255.0 * magnitude if self._v2 else magnitude)
        elif name == "Rotate":
            affine.rotate(images, magnitude, self._method, self._fill)
        elif name.startswith("Translate"):
            shifts = (np.trunc(magnitude), 0)[:: 1 if name == "TranslateX" else -1]
            self._affine(images, None, 0, *shifts, 1, 0, 0)
        else:
            angles = [math.degrees(math.atan(slope)) for slope in np.ravel(magnitude).tolist()]
            shears = (np.array(angles), 0)[:: 1 if name == "ShearX" else -1]
            self._affine(images, (0, 0), 0, 0, 0, 1, *shears)


class RandAugment(_Policy):
    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        (self._steps,) = whole_numbers(transform.num_ops, "num_ops", 1, least=0)
        (self._place,) = whole_numbers(transform.magnitude, "magnitude", 1, least=0)
        if self._place >= self._bins:
            raise NoPlan(f"magnitude={self._place} is out of range")

    def _choose(self, rng: RandomSource, operations: list[_Operation]) -> list[Any]:
        params: list[Any] = []
        for _ in range(self._steps):
            params += self._step(rng, operations[rng.below(len(operations))], self._place)
        return params


class TrivialAugmentWide(_Policy):
    scales_shifts = False

    def _choose(self, rng: RandomSource, operations: list[_Operation]) -> list[Any]:
        operation = operations[rng.below(len(operations))]
        place = rng.below(self._bins) if operation.magnitudes else None
        return [*self._step(rng, operation, place)]


class AutoAugment(_Policy):
    def __init__(self, transform: Any, given: Input) -> None:
        super().__init__(transform, given)
        policies = vars(transform)["_policies" if self._v2 else "policies"]
        try:
            self._policies = [(self._read(*one), self._read(*two)) for one, two in policies]
        except (TypeError, ValueError) as error:
            raise NoPlan("its policies are not pairs of known operations") from error

    def _read(self, name: str, probability: float, place: int | None) -> tuple[int, float, Any]:
        number = self._names.index(name)
        if place not in (
            range(self._bins) if self._operations(1, 1)[number].magnitudes else [None]
        ):
            raise ValueError(place)
        return number, chance(probability), place and operator.index(place)

    def _choose(self, rng: RandomSource, operations: list[_Operation]) -> list[Any]:
        policy = self._policies[rng.below(len(self._policies))]
        params: list[Any] = []
        if self._v2:
            for number, probability, place in policy:
                is_applied = rng.uniform(0, 1) <= probability
                params += self._step(rng, operations[number], place) if is_applied else _NOTHING
            return params
        draws = rng.uniform(0, 1), rng.uniform(0, 1)
        for (number, probability, place), draw in zip(policy, draws, strict=True):
            name, magnitudes, is_signed = operations[number]
            sign = 1 if rng.below(2) or not is_signed else -1
            step = name, sign * magnitudes[place] if magnitudes else 0.0
            params += step if draw <= probability else _NOTHING
        return params
