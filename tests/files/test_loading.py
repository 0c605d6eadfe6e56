"""The datasets under torch's loader and Stoker's: batches, bytes read, memory and resuming."""

import io
import itertools
import os
import random
import shutil

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker import ConcatDataset, PackedDataset, ShardedDataset, ShardSampler
from tests.files.corpora import corpus, count_reads, write, write_tar
from tests.helpers import assert_parity, assert_same, with_fork
from tests.loader.test_state_fit import Transformed


def mixed(folder):
    patterns = [corpus(folder / name, name, count=60)[0] for name in ("parquet", "jsonl")]
    return ConcatDataset([PackedDataset(ShardedDataset(p), 32, separator=1) for p in patterns])


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, row):
        return torch.tensor([row["id"], self.rng.random(), random.random(), torch.rand(())])


@pytest.mark.parametrize("workers", [0, with_fork(2)])
def test_batches_are_torchs(tmp_path, workers):
    dataset = mixed(tmp_path)

    def arguments():
        sampler = ShardSampler(dataset, weights=[0.7, 0.3], num_samples=300, window=3)
        return {"dataset": dataset, "batch_size": 8, "sampler": sampler, "num_workers": workers}

    assert_parity(arguments)


@pytest.mark.fork
@pytest.mark.parametrize(
    ("kind", "ranks", "is_packed"),
    [(data, 1, True), (stoker, 4, True), (data, 2, False)],
)
def test_ranks_and_workers_read_the_files_about_once(tmp_path, monkeypatch, kind, ranks, is_packed):
    pattern, _ = corpus(tmp_path, "parquet", files=2, count=640, block=20, longest=200)

    def make():
        dataset = ShardedDataset(pattern, transform=None if is_packed else lambda row: row["id"])
        return PackedDataset(dataset, 256) if is_packed else dataset

    datasets = [make() for _ in range(ranks)]
    read = count_reads(monkeypatch)
    for rank, dataset in enumerate(datasets):
        sampler = ShardSampler(dataset, num_replicas=ranks, rank=rank)
        list(kind.DataLoader(dataset, 16, sampler=sampler, num_workers=3))
    assert 0.8 < read.value / sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.25


def test_the_open_blocks_are_bounded_by_the_window(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.files.block_cache._SPARE_BYTES", 0)
    dataset = ShardedDataset(corpus(tmp_path, "parquet", files=2, count=300)[0])
    cache = dataset._rows._cache
    for index in ShardSampler(dataset, window=4):
        dataset[index]
        assert len(cache._open) <= 6
    assert len([name for name in os.listdir(cache._folder) if name.endswith(".arrow")]) <= 11


def noisy_loader(pattern, ranks=1, rank=0, workers=0, **options):
    dataset = ShardedDataset(pattern, transform=Noise())
    sampler = ShardSampler(dataset, window=4, num_replicas=ranks, rank=rank)
    return stoker.DataLoader(dataset, 12 // ranks, sampler=sampler, num_workers=workers, **options)


@pytest.mark.fork
def test_a_state_resumes_anywhere_with_its_draws_and_reads_nothing_before(tmp_path, monkeypatch):
    pattern, _ = corpus(tmp_path, "parquet", files=4, count=150)
    expected = list(noisy_loader(pattern, seed=1))
    loader = noisy_loader(pattern, ranks=2, workers=2, seed=1)
    list(itertools.islice(loader, 45))
    state = loader.state_dict()
    loader.close()
    read = count_reads(monkeypatch)
    resumed = [noisy_loader(pattern, 3, rank, workers=rank, seed=1) for rank in range(3)]
    for each in resumed:
        each.load_state_dict(state)
    steps = [torch.stack(batches, 1).flatten(0, 1) for batches in zip(*resumed, strict=True)]
    assert_same(steps, expected[45:])
    assert read.value < 0.45 * sum(path.stat().st_size for path in tmp_path.iterdir())


def test_a_transforms_generator_is_saved_without_a_seed(tmp_path):
    pattern, _ = corpus(tmp_path, "jsonl")
    batches = iter(loader := noisy_loader(pattern))
    next(batches)
    state = loader.state_dict()
    expected = list(batches)
    (resumed := noisy_loader(pattern)).load_state_dict(state)
    assert_same(list(resumed), expected)


@pytest.mark.parametrize("extension", ["parquet", "jsonl", "arrow"])
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Transformed(PackedDataset(d, 8))])
def test_a_state_fits_a_copy_of_its_files_and_no_others(tmp_path, extension, wrap):
    def loader(name):
        dataset = wrap(ShardedDataset(f"{tmp_path}/{name}/*"))
        return stoker.DataLoader(dataset, sampler=ShardSampler(dataset), seed=0)

    _, rows = corpus(tmp_path / "first", extension)
    next(iter(first := loader("first")))
    state = first.state_dict()
    shutil.copytree(tmp_path / "first", tmp_path / "moved", copy_function=shutil.copy)
    loader("moved").load_state_dict(state)
    write(tmp_path / "moved" / f"000.{extension}", rows[24::-1])
    with pytest.raises(stoker.StateError, match=r"3 files of 75 rows.*files have changed.*Give"):
        loader("moved").load_state_dict(state)


def test_a_transform_that_decodes_an_image_gets_the_kernels(tmp_path):
    pytest.importorskip("numba")
    transforms = pytest.importorskip("torchvision.transforms")
    from PIL import Image

    members = []
    for number in range(12):
        pixels = np.random.default_rng(number).integers(256, size=(60, 80, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG")
        members += [(f"{number}.jpg", stream.getvalue()), (f"{number}.cls", b"%d" % number)]
    steps = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])

    def decode(row):
        return steps(Image.open(io.BytesIO(row["jpg"])).convert("RGB")), int(row["cls"])

    dataset = ShardedDataset(write_tar(tmp_path / "0.tar", members), transform=decode)
    for each in (dataset, ConcatDataset([dataset, dataset])):
        assert_parity(
            lambda each=each: {"dataset": each, "batch_size": 4, "sampler": ShardSampler(each)},
            level="partial",
            compiled=True,
        )
        assert "RandomResizedCrop" in str(stoker.DataLoader(each, 4).explain())
