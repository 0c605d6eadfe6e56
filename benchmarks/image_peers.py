"""Peers that replace the dataset's pipeline with their own, and so make other pixels."""

import atexit
import copy
import functools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.contenders import WORKERS, Contender, Epochs
from benchmarks.workloads import Workload

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _dali(workload: Workload, dataset: Any) -> Iterable[Any]:
    from nvidia.dali import fn, pipeline_def, types

    size = workload.arguments["batch_size"]

    @pipeline_def(batch_size=size, num_threads=WORKERS, device_id=None)
    def define() -> Any:
        files, labels = fn.readers.file(file_root=str(dataset.root), random_shuffle=True)
        # DALI's quickest form: it decodes only the crop.
        images = fn.decoders.image_random_crop(files, device="cpu", output_type=types.RGB)
        images = fn.crop_mirror_normalize(
            fn.resize(images, size=[224, 224]),
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
        )
        return images, labels

    def start() -> Iterator[Any]:
        pipeline = define()
        pipeline.build()
        return (pipeline.run() for _ in range(len(dataset) // size))

    return Epochs(start)


def _ffcv(workload: Workload, dataset: Any, *, stores: str) -> Iterable[Any]:
    """It reads a file of its own, whose writing is not timed."""
    from ffcv import DatasetWriter, Loader, fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import OrderOption

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="stoker-ffcv"))
    (plain := copy.copy(dataset)).transform = None
    columns = {"image": fields.RGBImageField(stores), "label": fields.IntField()}
    DatasetWriter(path := f"{folder}/data.beton", columns, num_workers=1).from_indexed_dataset(
        plain
    )
    if (size := tuple(dataset[0][0].shape[1:])) == plain[0][0].size:
        crop = [decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(4)]
    else:
        crop = [decoders.RandomResizedCropRGBImageDecoder(size)]
    image = [
        *crop,
        transforms.RandomHorizontalFlip(),
        transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    pipelines = {"image": image, "label": [decoders.IntDecoder(), transforms.ToTensor()]}
    batch_size = workload.arguments["batch_size"]
    loader = Loader(path, batch_size, WORKERS, order=OrderOption.RANDOM, pipelines=pipelines)
    list(map(len, loader))  # It compiles in its first epoch.
    return loader


DALI = Contender(f"DALI, {WORKERS} threads", _dali, package="nvidia.dali", checked=False)
FFCV_JPEG, FFCV_RAW = (
    Contender(
        f"FFCV, {WORKERS} threads, {stores} file",
        functools.partial(_ffcv, stores=stores),
        package="ffcv",
        checked=False,
    )
    for stores in ("jpg", "raw")
)
