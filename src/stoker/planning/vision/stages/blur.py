"""The stage for torchvision's `GaussianBlur`, which is torch's convolution in single precision."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import transforms
from torchvision.transforms import v2

from stoker import _torch
from stoker.kernels import convolution
from stoker.planning.vision.images import Images
from stoker.planning.vision.random_sources import RandomSource
from stoker.planning.vision.stages.base import Batching, Input, Params, Stage
from stoker.planning.vision.stages.options import is_v2, real_numbers, whole_numbers

# The most by which single precision rounds a sum under 256.
_ROUNDING = 2.0**-17
# A weight that the two short passes leave out.
_NEGLIGIBLE = 1e-7
# Each new size costs a comparison, which takes as long as torch's blur.
_MAX_VERDICTS = 64

#: By what decides how torch convolves: whether it adds in the order that the kernel knows.
_verdicts: dict[tuple[Any, ...], bool] = {}


class GaussianBlur(Stage):
    """Calls torchvision's function wherever a comparison has not shown the kernel to be exact."""

    random = True
    computes = True
    keeps_size = True
    repays_copies = True
    batching = Batching.NONE

    def __init__(self, transform: Any, given: Input) -> None:
        self._size = list(whole_numbers(transform.kernel_size, "kernel_size", 2))
        self._sigmas = real_numbers(transform.sigma, "sigma", 2)
        self._blur = (v2 if is_v2(transform) else transforms).functional.gaussian_blur
        self._make_weights = _torch.gaussian_kernel(of_v2=is_v2(transform))

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        return (rng.uniform(*self._sigmas),)

    def apply(self, images: Images, sigma: float) -> None:
        if self._is_exact(images.height, images.width, images.channels):
            blurred = _convolved(images.packed()[0], self._weights(sigma))
        else:
            image = self._blur(images.to_pillow(), self._size, [sigma, sigma])
            blurred = Images.of_pillow(image).writable()
        images.replace(blurred)
        images.info = {}

    def probe_sizes(self) -> list[tuple[int, int]]:
        return [(self._size[1] + 9, self._size[0] + 20)]

    def _weights(self, sigma: float) -> NDArray[np.float32]:
        weights = self._make_weights(self._size, [sigma, sigma], torch.float32, torch.device("cpu"))
        return weights.numpy()

    def _is_exact(self, height: int, width: int, channels: int) -> bool:
        if width <= self._size[0] // 2 or height <= self._size[1] // 2:
            return False  # torch refuses to reflect so far.
        if torch.is_autocast_enabled("cpu"):
            return False
        settings = torch.get_num_threads(), torch.backends.mkldnn.enabled
        key = self._blur, *self._size, height, width, channels, *settings
        if key not in _verdicts and len(_verdicts) < _MAX_VERDICTS:
            _verdicts[key] = self._adds_in_order((height, width, channels))
        return _verdicts.get(key, False)

    def _adds_in_order(self, shape: tuple[int, int, int]) -> bool:
        """Compares unrounded sums with torch's, for a tensor like the one that it would make."""
        noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        sigma = max(self._size) / 3
        floats = torch.from_numpy(noise).permute(2, 0, 1).to(torch.float32)
        theirs = self._blur(floats, self._size, [sigma, sigma]).permute(1, 2, 0).numpy()
        source = Images.of_array(noise).packed()[0].view(np.uint8)
        ours = np.empty((shape[1], 4), np.float32)
        for row in {0, shape[0] // 2, shape[0] - 1}:
            convolution.sums_of_row(source, self._weights(sigma), row, ours.ravel())
            if not np.array_equal(ours[:, : shape[2]], theirs[row]):
                return False
        return True


def _convolved(pixels: NDArray[np.uint32], weights: NDArray[np.float32]) -> NDArray[np.uint32]:
    exact = weights.astype(np.float64)
    marginals = [exact.sum(axis).astype(np.float32) for axis in (1, 0)]
    passes = [*map(_trimmed, marginals)]
    # How far the passes' weights are from torch's, and how far each of the two may round.
    tolerance = 255 * np.abs(np.outer(*marginals).astype(np.float64) - exact).sum()
    tolerance += 255 * _NEGLIGIBLE * (sum(exact.shape) - sum(map(len, passes)) + 1)
    tolerance += np.minimum(255 * exact, _ROUNDING).sum()
    tolerance += (2 * sum(map(len, passes)) + 2) * _ROUNDING
    length = 4 * pixels.shape[1]
    scratch = np.empty(length + 4 * len(passes[1]), np.float32), np.empty(length, np.float32)
    out = np.empty_like(pixels)
    convolution.convolve(
        pixels.view(np.uint8), weights, *passes, tolerance, *scratch, out.view(np.uint8)
    )
    return out[None]


def _trimmed(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns the middle of a symmetric row of weights, without its negligible ends."""
    start = int((weights > _NEGLIGIBLE).argmax())
    return weights[start : len(weights) - start]
