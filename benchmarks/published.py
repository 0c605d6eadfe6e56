"""The data pipelines of well-known training recipes, whole and with their usual settings."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils import data
from torchvision import models
from torchvision import transforms as T
from torchvision.transforms import v2

from benchmarks import text, vision_data
from benchmarks.image_peers import MEAN, STD
from benchmarks.recipes import Recipe, to_floats
from benchmarks.sequences import line_lengths


class Views:
    """Gives one view of an image for each transform."""

    def __init__(self, *transforms: Any) -> None:
        self.transforms = transforms

    def __call__(self, image: Image.Image) -> list[Any]:
        return [transform(image) for transform in self.transforms]


class Blur:
    """Pillow's Gaussian blur, with a random radius."""

    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


class Cutout:
    """Zeroes a square of 16 pixels around a random point."""

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        y, x = (np.random.randint(side) for side in image.shape[1:])
        keep = torch.ones(image.shape[1:])
        keep[max(y - 8, 0) : y + 8, max(x - 8, 0) : x + 8] = 0
        return image * keep


class Characters(data.Dataset):
    """Windows of a string as character numbers, with the next character as each one's target."""

    def __init__(self, corpus: str, window: int) -> None:
        self.corpus = corpus
        self.window = window
        self.numbers = {character: n for n, character in enumerate(sorted(set(corpus)))}

    def __len__(self) -> int:
        return len(self.corpus) - self.window

    def __getitem__(self, start: int) -> Any:
        numbers = [self.numbers[each] for each in self.corpus[start : start + self.window + 1]]
        return torch.tensor(numbers[:-1]), torch.tensor(numbers[1:])


def _contrastive_view(side: int, *last: Any) -> T.Compose:
    return to_floats(
        T.RandomResizedCrop(side, scale=(0.2, 1.0)),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
        T.RandomGrayscale(0.2),
        *last,
    )


def _torchvision_v2(folder: Path | None) -> Recipe:
    steps = [
        v2.RandomResizedCrop(176),
        v2.RandomHorizontalFlip(),
        v2.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(0.1),
    ]
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=10), v2.CutMix(num_classes=10)])

    def collate(samples: list[Any]) -> Any:
        return mix(*data.default_collate(samples))

    return vision_data.photos(folder, 192, v2.Compose(steps)), {"collate_fn": collate}


def _deit(folder: Path | None) -> Recipe:
    from timm.data import create_transform

    transform = create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    return vision_data.photos(folder, 192, transform), {}


def _bert(folder: Path | None) -> Recipe:
    lengths = line_lengths(folder).clip(1, 512)
    documents = [np.random.randint(3, text.WORDS, length).tolist() for length in lengths]
    with tempfile.TemporaryDirectory() as scratch:
        recipes = {name: rest for name, *rest in text.library_recipes(documents, Path(scratch))}
    table, collate = recipes["Arrow, masked"]
    return table, {"collate_fn": collate}


def recipes(folder: Path | None) -> dict[str, Callable[[], Recipe]]:
    def photos(transform: Any, size: int = 192) -> Callable[[], Recipe]:
        return lambda: (vision_data.photos(folder, size, transform), {})

    def cifar(transform: Any) -> Callable[[], Recipe]:
        return lambda: (vision_data.cifar(folder, 2048, transform), {"batch_size": 128})

    flip = T.RandomHorizontalFlip()
    shift = T.RandomCrop(32, padding=4)
    policy = T.AutoAugment(T.AutoAugmentPolicy.CIFAR10)
    moco = _contrastive_view(224, T.RandomApply([Blur()]))
    simclr = _contrastive_view(32)
    corpus = "".join(random.choices("etaoin shrdlu.", k=4224))
    return {
        "ResNet, CIFAR-10": cifar(to_floats(shift, flip)),
        "AutoAugment and Cutout, CIFAR-10": cifar(
            T.Compose([*to_floats(shift, flip, policy).transforms, Cutout()])
        ),
        "SimCLR, CIFAR-10": cifar(Views(simclr, simclr)),
        "ResNet, ImageNet": photos(to_floats(T.RandomResizedCrop(224), flip)),
        "ResNet-50 V2, ImageNet": lambda: _torchvision_v2(folder),
        "DeiT with timm, ImageNet": lambda: _deit(folder),
        "MoCo v2, ImageNet": photos(Views(moco, moco), 96),
        "Validation, ImageNet": photos(models.ResNet50_Weights.IMAGENET1K_V2.transforms()),
        "BERT, masked words": lambda: _bert(folder),
        "minGPT, characters": lambda: (Characters(corpus, 128), {"batch_size": 64}),
    }
