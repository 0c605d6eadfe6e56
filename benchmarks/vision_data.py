"""Image datasets from a folder that the user names, or made on the spot.

The folder may hold `photos/` (class folders of JPEGs), `cifar10*.npz` (with `data` and `targets`)
and `mnist/` (the gzipped test files). Each is repeated up to the size that is asked for.
"""

import atexit
import gzip
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets


def _in_memory(kind: type, data: Any, targets: Any, transform: Any) -> Any:
    """The constructors insist on the original archives, so set what they would."""
    dataset = kind.__new__(kind)
    vars(dataset).update(data=data, targets=targets, transform=transform, target_transform=None)
    return dataset


def cifar(folder: Path | None, size: int, transform: Any) -> Any:
    if folder and (file := next(folder.glob("cifar10*.npz"), None)):
        pixels, targets = (np.load(file)[name] for name in ("data", "targets"))
    else:
        pixels, targets = np.random.randint(256, size=(2000, 32, 32, 3)), np.arange(2000) % 10
    # The real class holds planes, and shows them as pixels.
    planes = np.resize(pixels.astype(np.uint8).transpose(0, 3, 1, 2), (size, 3, 32, 32))
    labels = np.resize(targets, size).tolist()
    return _in_memory(datasets.CIFAR10, planes.transpose(0, 2, 3, 1), labels, transform)


def mnist(folder: Path | None, size: int, transform: Any) -> Any:
    if folder and (file := next(folder.glob("mnist/*images*.gz"), None)):
        pixels = np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=16)
    else:
        pixels = np.random.randint(256, size=784_000).astype(np.uint8)
    data = torch.from_numpy(np.resize(pixels, (size, 28, 28)))
    return _in_memory(datasets.MNIST, data, torch.arange(size) % 10, transform)


def photos(folder: Path | None, size: int, transform: Any) -> Any:
    """Each repeat is a file of its own, so that a cache has to hold them all."""
    root = Path(tempfile.mkdtemp(prefix="stoker-photos"))
    atexit.register(shutil.rmtree, root)
    files = sorted(folder.glob("photos/*/*")) if folder else []
    files = files or [_make_photo(root / f"{number}.jpg") for number in range(64)]
    for number in range(size):
        (group := root / f"class{number % 10}").mkdir(exist_ok=True)
        shutil.copyfile(files[number % len(files)], group / f"{number}.jpg")
    return datasets.ImageFolder(root, transform)


def mean_decoded_bytes(folder: Path | None) -> float:
    """Of the photos that `photos` repeats."""
    sizes = [Image.open(path).size for path in folder.glob("photos/*/*")] if folder else []
    return float(np.mean([3 * width * height for width, height in sizes or [(500, 375)]]))


def _make_photo(path: Path) -> Path:
    """Blobs and grain, at about the size and the weight of an ImageNet photo."""
    blobs = Image.fromarray(np.random.randint(256, size=(24, 32, 3)).astype(np.uint8))
    pixels = np.asarray(blobs.resize((500, 375))) + np.random.normal(0, 10, (375, 500, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=95)
    return path
