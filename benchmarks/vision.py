"""Unchanged torchvision pipelines, with the limit of each."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as T

from benchmarks import vision_data
from benchmarks.contenders import WORKERS, Contender, Epochs
from benchmarks.image_peers import DALI, FFCV_JPEG, FFCV_RAW, MEAN, STD
from benchmarks.workloads import Workload


def _on_threads(work: Callable[[Any], object], shares: list[Any]) -> Iterable[Any]:
    def start() -> Iterator[Any]:
        with ThreadPoolExecutor(WORKERS) as pool:
            yield from pool.map(work, shares)

    return Epochs(start)


def _copy(workload: Workload, dataset: Any) -> Iterable[Any]:
    size = workload.arguments["batch_size"]
    source = np.stack([dataset[0][0].numpy()] * size)

    def copy(out: np.ndarray) -> None:
        for _ in range(len(dataset) // size // WORKERS):
            np.copyto(out, source)

    return _on_threads(copy, [source.copy() for _ in range(WORKERS)])


def _decode(workload: Workload, dataset: Any) -> Iterable[Any]:
    def decode(samples: list[tuple[str, int]]) -> None:
        for path, _ in samples:
            simplejpeg.decode_jpeg(Path(path).read_bytes(), strict=False)

    return _on_threads(decode, [dataset.samples[n::WORKERS] for n in range(WORKERS)])


COPY = Contender("limit: copying the output", _copy, checked=False)
DECODE = Contender("limit: decoding whole files", _decode, checked=False)


class OwnPhotos(Dataset):
    def __init__(self, folder: Callable[[], Any]) -> None:
        made = folder()
        self.samples, self.transform = made.samples, made.transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, i: int) -> Any:
        path, label = self.samples[i]
        image = Image.open(path).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, label


def workloads(folder: Path | None) -> list[Workload]:
    def workload(
        name: str, title: str, make: Any, size: int, steps: list[Any], **more: Any
    ) -> Workload:
        channels = 1 if make is vision_data.mnist else 3
        tail = [T.ToTensor(), T.Normalize(MEAN[:channels], STD[:channels])]
        dataset = functools.partial(make, folder, size, T.Compose(steps + tail))
        is_photos = make is vision_data.photos
        arguments = {"batch_size": 64 if is_photos else 128, "shuffle": True}
        more.setdefault("extras", (DECODE if is_photos else COPY,))
        title += f", batches of {arguments['batch_size']}"
        return Workload(name, title, dataset, arguments, random=True, **more)

    crop = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
    resized = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    cifar, mnist, photos = vision_data.cifar, vision_data.mnist, vision_data.photos
    training = workload("photos", "photos: RandomResizedCrop, flip", photos, 1024, resized)
    return [
        workload(
            "cifar",
            "CIFAR-10: pad and crop, flip",
            cifar,
            20_480,
            crop,
            extras=(FFCV_RAW, COPY),
        ),
        dataclasses.replace(training, extras=(DALI, FFCV_JPEG, DECODE), rival=DALI.name),
        dataclasses.replace(
            training,
            name="cached",
            title=f"{training.title}, with a full cache",
            options={"cache": "8GB"},
            extras=(FFCV_RAW, COPY),
        ),
        dataclasses.replace(
            training,
            name="indexed",
            title=f"{training.title}, with a cache of 2% of their decoded size",
            options={"cache": int(0.02 * 1024 * vision_data.mean_decoded_bytes(folder))},
        ),
        dataclasses.replace(
            training,
            name="opens",
            title="own class: opens photos; RandomResizedCrop, flip",
            dataset=functools.partial(
                OwnPhotos, functools.partial(photos, folder, 2048, *training.dataset.args[2:])
            ),
            arguments={"batch_size": 256, "shuffle": True},
        ),
        workload("mnist", "MNIST", mnist, 10_240, []),
        workload(
            "centre", "photos: Resize, CenterCrop", photos, 512, [T.Resize(256), T.CenterCrop(224)]
        ),
        workload(
            "randaugment",
            "photos: RandomResizedCrop, flip, RandAugment",
            photos,
            512,
            [*resized, T.RandAugment()],
        ),
        workload(
            "jitter",
            "CIFAR-10: crop, flip, ColorJitter, RandomRotation",
            cifar,
            5120,
            [*crop, T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandomRotation(15)],
        ),
    ]
