"""Small torchvision datasets, made without their archives."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2


def _resizes_bytes():
    image = torch.from_numpy(noise(3, 20, 20))
    native = torch.nn.functional.interpolate(image[None], (7, 7), mode="bilinear", antialias=True)
    is_vectorised = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_vectorised and torch.equal(v2.Resize(7)(image), native[0])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


resizes_bytes = pytest.mark.skipif(not _resizes_bytes(), reason="torchvision resizes floats here")


def in_memory(kind, transform, size=(12, 10), count=10, target_transform=None):
    dataset = kind.__new__(kind)
    fields = {"transform": transform, "target_transform": target_transform}
    if issubclass(kind, datasets.MNIST):
        targets = torch.arange(count * 8).view(count, 8)
        targets = targets if kind is datasets.QMNIST else targets[:, 0]
        fields |= {
            "data": torch.from_numpy(noise(count, *size)),
            "targets": targets,
            "compat": True,
        }
    elif kind is datasets.SVHN:
        fields |= {"data": noise(count, 3, *size), "labels": np.arange(count)}
    else:
        fields |= {"data": noise(count, 3, *size).transpose(0, 2, 3, 1), "targets": [*range(count)]}
    vars(dataset).update(fields)
    return dataset


def cifar(transform, **options):
    return in_memory(datasets.CIFAR10, transform, **options)


def picture(height, width, seed=0):
    """Smooth enough for JPEG's shortcuts, and noisy enough to show a wrong pixel."""
    blobs = Image.fromarray(noise(5, 5, 3, seed=seed)).resize((width, height))
    return Image.blend(blobs, Image.fromarray(noise(height, width, 3, seed=seed)), 0.3)


def write_photos(root, count=8):
    for number in range(count):
        (folder := root / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        photo = picture(40 + 13 * number, 120 - 11 * number, number)
        photo.save(folder / f"{number}.jpg", subsampling=number % 3)
    return root
