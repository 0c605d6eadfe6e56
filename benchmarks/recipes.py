"""Datasets as projects write them, with helpers, wrappers and draws of their own.

Both loaders run with no workers and one thread, so the ratio is that of the work for a sample.
"""

import json
import random
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from rich import box
from rich.table import Table
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torchvision import transforms as T
from torchvision.transforms import functional as F

import stoker
from benchmarks import vision_data
from benchmarks.image_peers import MEAN, STD
from benchmarks.race import fingerprint, seconds

#: A dataset, and its loader's arguments.
Recipe = tuple[Any, dict[str, Any]]


def to_floats(*steps: Any) -> T.Compose:
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


class Products(data.Dataset):
    """Photos in a list of records, opened by a helper."""

    def __init__(self, samples: list[tuple[str, int]], augment: Any) -> None:
        self.records = [{"file": file, "shelf": shelf} for file, shelf in samples]
        self.augment = augment

    def __len__(self) -> int:
        return len(self.records)

    def load(self, record: dict[str, Any]) -> Image.Image:
        with Image.open(record["file"]) as photo:
            return photo.convert("RGB")

    def __getitem__(self, index: int) -> Any:
        assert index < len(self)
        record = self.records[index]
        return {"pixels": self.augment(self.load(record)), "shelf": record["shelf"]}


class Triplets(Products):
    """A photo and two others, chosen at random."""

    def __getitem__(self, index: int) -> Any:
        records = [self.records[index], *random.sample(self.records, 2)]
        return [self.augment(self.load(record)) for record in records]


class Upscaling(Products):
    """A sharp and a coarse copy of each photo, made with Pillow."""

    def __getitem__(self, index: int) -> Any:
        sharp = ImageOps.exif_transpose(self.load(self.records[index])).resize((256, 256))
        if random.random() < 0.5:
            sharp = F.hflip(sharp)
        return F.to_tensor(sharp.resize((64, 64))), F.to_tensor(sharp)


class WeakAndStrong:
    """Two views of one image, for learning from unlabelled data."""

    def __init__(self, side: int) -> None:
        jitter = T.RandomApply([T.ColorJitter(0.6, 0.6, 0.6, 0.1)], p=0.9)
        self.weak = to_floats(T.Resize((side, side)), T.RandomHorizontalFlip())
        self.strong = to_floats(T.RandomResizedCrop(side), jitter)

    def __call__(self, image: Image.Image) -> Any:
        return self.weak(image), self.strong(image)


class Numbered(data.Dataset):
    """Another dataset's samples, each with its index."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __len__(self) -> int:
        return len(self.inner)

    def __getitem__(self, index: int) -> Any:
        image, label = self.inner[index]
        return image, label, index


class Readings(data.Dataset):
    """A stretch of scaled sensor readings, and the next one of the first sensor."""

    def __init__(self) -> None:
        self.values = torch.rand(8000, 12)
        self.span = 48

    def __len__(self) -> int:
        return len(self.values) - self.span

    def scaled(self, rows: torch.Tensor) -> torch.Tensor:
        return (rows - 0.5) / 0.29

    def __getitem__(self, start: int) -> Any:
        stop = start + self.span
        return self.scaled(self.values[start:stop]), self.values[stop, 0]


class Sentences(data.Dataset):
    """Token lists of different lengths, with words dropped at random."""

    def __init__(self) -> None:
        lengths = np.random.randint(5, 60, 4000)
        self.sentences = [np.random.randint(1, 9000, n).tolist() for n in lengths]

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, index: int) -> Any:
        return torch.tensor([t if random.random() > 0.1 else 0 for t in self.sentences[index]])


class Embeddings(data.Dataset):
    """A file of precomputed features for each sample."""

    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.files = [f"{self.folder.name}/{number}.npy" for number in range(2000)]
        for file in self.files:
            np.save(file, np.random.rand(8, 512).astype(np.float32))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        return torch.from_numpy(np.load(self.files[index])), index % 10


class Segments(data.Dataset):
    """A PNG image and its mask, which are transformed alike by seeding torch twice."""

    def __init__(self, samples: list[tuple[str, int]]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.stems = [f"{self.folder.name}/{number}" for number in range(len(samples))]
        for stem, (path, _) in zip(self.stems, samples, strict=True):
            photo = Image.open(path).convert("RGB").resize((320, 320))
            photo.save(f"{stem}.png")
            outline = photo.convert("L").resize((10, 10)).resize(photo.size)
            outline.point(lambda level: 255 * (level > 127)).save(f"{stem}_mask.png")
        self.transform = T.Compose([T.RandomCrop(256), T.RandomHorizontalFlip(), T.ToTensor()])

    def __len__(self) -> int:
        return len(self.stems)

    def __getitem__(self, index: int) -> Any:
        seed = random.randrange(1 << 31)
        pair = []
        for ending in (".png", "_mask.png"):
            torch.manual_seed(seed)
            pair.append(self.transform(Image.open(self.stems[index] + ending)))
        return pair


def own_recipes(folder: Path | None) -> dict[str, Callable[[], Recipe]]:
    photos = vision_data.photos(folder, 192, WeakAndStrong(160))
    augment = to_floats(T.RandomResizedCrop(224), T.RandomHorizontalFlip())
    small = to_floats(T.RandomCrop(32, padding=4), T.RandomHorizontalFlip())
    return {
        "photos behind a helper": lambda: (Products(photos.samples, augment), {}),
        "triplets of photos": lambda: (Triplets(photos.samples[:64], augment), {}),
        "pairs resized by hand": lambda: (Upscaling(photos.samples, None), {}),
        "weak and strong views": lambda: (photos, {}),
        "PNG images and masks": lambda: (Segments(photos.samples[:96]), {}),
        "CIFAR-10 in a wrapper": lambda: (Numbered(vision_data.cifar(folder, 2048, small)), {}),
        "windows behind a helper": lambda: (Readings(), {}),
        "features in .npy files": lambda: (Embeddings(), {}),
        "sentences, own collate_fn": lambda: (Sentences(), {"collate_fn": pad_sequence}),
        "windows, one at a time": lambda: (Readings(), {"batch_size": 1}),
    }


def _first_epoch(loader: Any) -> list[Any]:
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return [fingerprint(batch) for batch in loader]


def measure(recipes: dict[str, Callable[[], Recipe]], rounds: int, record: Path | None) -> Table:
    """`record` gets a line of ratios for each recipe, for the chart."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", r"(?s).*\[cache-unused\]")
    headings = "Recipe", "Compiled", "torch, µs a sample", "Stoker", "Filling a cache", "From it"
    table = Table(*headings, box=box.MARKDOWN)
    rows = {}
    for name, make in recipes.items():
        dataset, arguments = make()
        arguments = {"batch_size": 32, "shuffle": True} | arguments
        theirs = data.DataLoader(dataset, **arguments)
        ours, cached = (stoker.DataLoader(dataset, **arguments, cache=size) for size in (0, "4GB"))
        expected = _first_epoch(theirs)
        if any(_first_epoch(loader) != expected for loader in (ours, cached, cached)):
            raise SystemExit(f"{name}: Stoker differs from torch")
        turns = []
        for _ in range(rounds):
            new = stoker.DataLoader(dataset, **arguments, cache="4GB")
            turns.append([seconds(loader) for loader in (theirs, ours, new, cached)])
        stock, *times = map(statistics.median, zip(*turns, strict=True))
        rows[name] = [stock / each for each in times]
        cells = (f"{ratio:.2f}×" for ratio in rows[name])
        table.add_row(name, ours.explain().level, f"{stock / len(dataset) * 1e6:,.1f}", *cells)
    means = map(statistics.geometric_mean, zip(*rows.values(), strict=True))
    table.add_row("geometric mean", "", "", *(f"{mean:.2f}×" for mean in means))
    if record is not None:
        record.write_text(json.dumps(rows))
    return table
