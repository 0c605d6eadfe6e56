"""Conversion to a tensor, and whatever follows it pixel by pixel, as one table a channel.

The user's own transforms fill the table, so it is exact whatever arithmetic they use. Vector
arithmetic takes its place where that gives every one of its entries.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from stoker.kernels import output
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.images import Images
from stoker.planning.vision.stages.base import Form
from stoker.transport.pool import bits_of

_CONVERSIONS = {
    transforms.ToTensor: Form.TENSOR,
    v2.ToTensor: Form.TENSOR,
    transforms.PILToTensor: Form.BYTE_TENSOR,
    v2.PILToTensor: Form.BYTE_TENSOR,
    v2.ToImage: Form.BYTE_TENSOR,
}
_TIMMS_CONVERSIONS = {"MaybeToTensor": Form.TENSOR, "MaybePILToTensor": Form.BYTE_TENSOR}
_CASTS = (transforms.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)
_NORMALISERS = (transforms.Normalize, v2.Normalize)
_NOISE = np.random.default_rng(0).integers(20, 200, (5, 7, 3), np.uint8)
_LEVELS = np.arange(256, dtype=np.uint32)
# Pairs of factors for the ways to scale a byte: dividing by 255, multiplying by 1/255, and none.
_SCALES = [(257 / 65536, 1 / 255 - 257 / 65536), (1 / 255, 0), (1, 0)]
_POINTWISE = {*_CASTS, *_NORMALISERS, v2.ToPureTensor}


def is_pointwise(transform: Any) -> bool:
    return type(transform) in _POINTWISE or _conversion_by(type(transform)) is not None


def _conversion_by(kind: type) -> Form | None:
    if kind.__module__ == "timm.data.transforms":
        return _TIMMS_CONVERSIONS.get(kind.__qualname__)
    return _CONVERSIONS.get(kind)


def form_after(transform: Any, form: Form) -> Form:
    """What a pointwise transform makes of `form`. Raises `NoPlan` if it cannot join a table."""
    kind = type(transform)
    if form is Form.PILLOW:
        if (converted := _conversion_by(kind)) is None:
            raise NoPlan("its input is not known to be a tensor")
        return converted
    if kind in _NORMALISERS:
        if not (_is_per_channel(transform.mean) and _is_per_channel(transform.std)):
            raise NoPlan("its mean or std is not one number a channel")
        return Form.TENSOR
    if kind in _CASTS:
        if not isinstance(transform.dtype, torch.dtype):
            raise NoPlan("a dtype for each type is not fused")
        return form if transform.dtype is torch.uint8 else Form.TENSOR
    return form


def likely_form_after(transform: Any, form: Form) -> Form:
    """The same, for one that is left as written."""
    try:
        return form_after(transform, form)
    except NoPlan:
        return Form.TENSOR


def _is_per_channel(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(_is_per_channel(member) and np.ndim(member) == 0 for member in value)
    if type(value) in (torch.Tensor, np.ndarray):
        return bool(value.ndim <= 1) and not getattr(value, "requires_grad", False)
    return isinstance(value, int | float | np.number)


class Lookup:
    """For images that come as `kind`: Pillow's class, or a class of tensor."""

    def __init__(self, pointwise: Sequence[Any], channels: int, kind: type) -> None:
        ramp = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(channels, 2)
        result = _run(pointwise, ramp, kind)
        usual = type(result) in (torch.Tensor, tv_tensors.Image) and result.itemsize <= 8
        if not usual or result.shape != (channels, 16, 16):
            raise NoPlan("it does not give an image of its input's shape")
        self.dtype: torch.dtype = result.dtype
        self._kind = type(result)
        # With one channel, the two layouts differ only in that channel's stride.
        self._planar = result.stride(0) != 1
        self._as_written = functools.partial(_run, list(pointwise), kind=kind)
        self.table = (
            result.as_subclass(torch.Tensor)
            .reshape(-1, 256)
            .clone(memory_format=torch.contiguous_format)
        )
        self._table = bits_of(self.table).reshape(-1, 256)
        #: Whether a byte of zero becomes a value with no bit set.
        self.keeps_zero = not self._table[:, 0].any()
        self._is_identity = self.dtype is torch.uint8 and bool((self._table == _LEVELS).all())
        self._terms = _terms_for(self._table, pointwise) if self.dtype is torch.float32 else None
        noise = _NOISE[..., :channels].copy()
        (ours,) = self.samples(Images.of_array(noise))
        theirs = _run(pointwise, noise, kind)
        if not np.array_equal(bits_of(ours.contiguous()), bits_of(theirs.contiguous())):
            raise NoPlan("it does not work pixel by pixel")

    def writer(self, images: Images, batch: torch.Tensor, first: int = 0) -> Callable[[], object]:
        """Returns what fills rows of a contiguous batch, from row `first` on."""
        size = images.channels * images.height * images.width
        out = bits_of(batch)[first * size : (first + images.count) * size]
        return self._writer(images, out, planar=True)

    def _writer(self, images: Images, out: NDArray[Any], *, planar: bool) -> Callable[[], object]:
        count, channels, size = images.count, images.channels, images.height * images.width
        if len(out) != count * channels * size or channels != len(self._table):
            raise ValueError("the output does not fit the images")
        write: Callable[[], object]
        if self._is_identity and (channels == 1 or not planar):
            write = functools.partial(images.unpack_into, out)
        elif self._terms is not None and size >= 8 and (channels == 1 or planar):
            write = images.normaliser(self._terms, out)
        else:
            steps = (1, size) if planar else (channels, 1)
            arguments = images.packed().reshape(count, size), self._table, *steps, out
            write = functools.partial(output.look_up[out.itemsize], *arguments)
        if not images.erasures:
            return write

        def write_and_erase() -> None:
            write()
            values = out.view(np.float32)
            if planar:
                images.erase(values.reshape(count, channels, images.height, -1))
            else:
                images.erase(
                    values.reshape(count, -1, images.width, channels).transpose(0, 3, 1, 2)
                )

        return write_and_erase

    def samples(self, images: Images) -> list[torch.Tensor]:
        """Tensors for the user's code, with the class and the strides that it would have got."""
        count = images.count
        channels = images.channels
        size = (images.height, images.width)
        # The stride of a side of 1 depends on every step that torch takes. Nothing is erased there.
        if 1 in size:
            return [self._as_written(pixels.copy()) for pixels in images.to_array()]
        shape = (channels, *size) if self._planar else (*size, channels)
        out = torch.empty((count, *shape) if count > 1 else shape, dtype=self.dtype, device="cpu")
        self._writer(images, bits_of(out), planar=self._planar)()
        made = [row.clone() for row in out] if count > 1 else [out]
        if not self._planar:
            made = [tensor.permute(2, 0, 1) for tensor in made]
        return made if self._kind is torch.Tensor else [t.as_subclass(self._kind) for t in made]


def _terms_for(table: NDArray[Any], pointwise: Sequence[Any]) -> NDArray[np.float32] | None:
    """Returns terms with which `output.normalise` gives all of a table's bits, if there are any."""
    terms = np.empty((len(table), 4), np.float32)
    terms[:, 2:] = 0, 1
    for transform in pointwise:
        if type(transform) in _NORMALISERS:
            for column, values in ((2, transform.mean), (3, transform.std)):
                terms[:, column] = torch.as_tensor(
                    values, dtype=torch.float32, device="cpu"
                ).tolist()
    bits = np.empty_like(table)
    for terms[:, :2] in _SCALES:
        output.normalise(_LEVELS[None, None] * np.uint32(0x010101), terms, bits.ravel())
        if np.array_equal(bits, table):
            return terms
    return None


def _run(pointwise: Sequence[Any], pixels: NDArray[np.uint8], kind: type) -> Any:
    result: Any
    if kind is Image.Image:
        result = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    else:
        result = torch.from_numpy(pixels).permute(2, 0, 1).as_subclass(kind)
    try:
        for transform in pointwise:
            result = transform(result)
    except Exception as error:
        raise NoPlan(f"it fails on a {pixels.shape[2]}-channel image: {error}") from error
    return result
