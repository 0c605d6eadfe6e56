"""torchvision's datasets, each as the few lines of its `__getitem__` before the transforms."""

import copy
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from torchvision import datasets
from torchvision.datasets import folder

from stoker.planning.patches import combined
from stoker.planning.shared_memory import Keep
from stoker.planning.source import NoPlan
from stoker.planning.vision import libraries
from stoker.transport.segments import Bytes


class Kind(NamedTuple):
    #: The attribute that has the labels, or for files the paths too.
    labels: str
    channels: int = 3
    #: From `data` to N×H×W×C; None for files.
    pixels: Callable[[Any], Any] | None = None
    #: Whether a label goes through `int`.
    casts: bool = False


_CIFAR = Kind("targets", 3, lambda data: data)
_MNIST = Kind("targets", 1, lambda data: np.from_dlpack(data)[..., None], casts=True)
_FILES = Kind("samples")

KINDS: dict[type, Kind] = {
    datasets.CIFAR10: _CIFAR,
    datasets.CIFAR100: _CIFAR,
    datasets.MNIST: _MNIST,
    datasets.FashionMNIST: _MNIST,
    datasets.KMNIST: _MNIST,
    datasets.EMNIST: _MNIST,
    datasets.QMNIST: _MNIST,
    datasets.SVHN: Kind("labels", 3, lambda data: data.transpose(0, 2, 3, 1), casts=True),
    datasets.DatasetFolder: _FILES,
    datasets.ImageFolder: _FILES,
    datasets.ImageNet: _FILES,
}


class ImageSource:
    """Reads the live dataset. Raises `NoPlan` for one that may not do what its class does."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.kind = KINDS[type(dataset)]
        self.name = type(dataset).__name__
        self._is_qmnist = type(dataset) is datasets.QMNIST
        #: The library code that it bypasses.
        self.code = libraries.of_dataset(type(dataset))
        if hasattr(dataset, "__getitems__"):
            raise NoPlan(f"{self.name} has been given a __getitems__")
        if type(getattr(dataset, self.kind.labels)) not in (list, tuple, np.ndarray, torch.Tensor):
            raise NoPlan(f"{self.name}.{self.kind.labels} is not a list or an array")
        if self.kind.pixels is not None:
            self.pixels()
        elif _loads_with_pillow(dataset.loader):
            self.code = combined(self.code, libraries.of_loader(dataset.loader))
        else:
            raise NoPlan(f"{self.name}.loader is not torchvision's default")

    def pixels(self) -> Bytes:
        """Every image, in place."""
        assert self.kind.pixels is not None
        data = self.dataset.data
        try:
            if type(data) is (torch.Tensor if self.kind is _MNIST else np.ndarray):
                pixels: Bytes = self.kind.pixels(data)
                is_usual = pixels.dtype == np.uint8 and pixels.shape[3:] == (self.kind.channels,)
                if is_usual and pixels.size and min(pixels.strides) >= 0:
                    return pixels
        except (ValueError, RuntimeError, BufferError, TypeError):
            pass
        raise NoPlan(f"{self.name}.data is not the usual array of bytes")

    def label(self, index: Any) -> Any:
        """The label as `__getitem__` has it before it calls the transform."""
        label = getattr(self.dataset, self.kind.labels)[index]
        return int(label) if self.kind.casts and not self._is_qmnist else label

    def target(self, label: Any) -> Any:
        """What `__getitem__` makes of that label after it has called the transform."""
        if self._is_qmnist and self.dataset.compat:
            label = int(label[0])
        transform = self.dataset.target_transform
        return label if transform is None else transform(label)

    def labels(self, indices: np.typing.NDArray[Any]) -> list[Any]:
        labels = getattr(self.dataset, self.kind.labels)
        if self.kind.casts and type(labels) in (torch.Tensor, np.ndarray):
            array = np.from_dlpack(labels) if type(labels) is torch.Tensor else labels
            if array.ndim == 1 and array.dtype.kind in "iu" and not self._is_qmnist:
                return list(array[indices].tolist())
        if self.kind.casts:
            return [self.target(self.label(index)) for index in indices.tolist()]
        return list(map(labels.__getitem__, indices.tolist()))

    def snapshot(self, keep: Keep) -> Any:
        """A dataset like the one a worker would have, except that it shares the pixels."""
        twin = copy.copy(self.dataset)
        setattr(twin, self.kind.labels, keep(getattr(twin, self.kind.labels)))
        return twin


def _loads_with_pillow(loader: Any) -> bool:
    """Whether `loader` is one of torchvision's two functions that open a file with Pillow."""
    if type(loader) is not types.FunctionType or loader.__globals__ is not vars(folder):
        return False
    if loader.__name__ == "default_loader":
        return bool(torchvision.get_image_backend() == "PIL")
    return loader.__name__ == "pil_loader"
