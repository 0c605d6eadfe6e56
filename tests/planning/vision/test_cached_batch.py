"""A batch whose files are all in the cache is made many images at a time."""

import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import datasets, transforms
from torchvision.transforms import v2

import stoker
from stoker.kernels import resample
from stoker.planning.vision import cached_batch
from stoker.planning.vision.image_cache import CachedBatch
from stoker.planning.vision.images import StoredImages
from stoker.planning.vision.operations.resizing import Resizer
from tests.helpers import assert_parity, assert_same, with_fork
from tests.planning.vision.samples import noise, write_photos

T = transforms
FLOATS = [T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])]
PIPELINES = {
    "crop and flip": [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), *FLOATS],
    "tiny crops": [T.RandomResizedCrop((5, 18), (0.001, 0.05), interpolation=3), T.PILToTensor()],
    "resized before the crop": [T.Resize(30), T.RandomResizedCrop(20), *FLOATS],
    "colours": [T.RandomResizedCrop(16), T.ColorJitter(0.4, 0.4, 0.4), T.RandAugment(), *FLOATS],
    "erasing": [T.RandomResizedCrop(20), T.RandomVerticalFlip(), *FLOATS, T.RandomErasing()],
    "nothing random": [T.Resize(30), T.CenterCrop(28), *FLOATS],
    "one size": [T.Resize((20, 26)), T.RandomCrop(18, 3), T.RandomHorizontalFlip(), *FLOATS],
    "grey": [T.Resize((30, 30)), T.Grayscale(), T.RandomResizedCrop(20), T.ToTensor()],
    "v2": [v2.RandomResizedCrop(17), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
}


@pytest.fixture
def confirmed(monkeypatch):
    """How many batches have been made together, in this process and its forks."""
    count = multiprocessing.Value("i", 0)
    original = CachedBatch.confirm

    def counted(self):
        with count.get_lock():
            count.value += (is_intact := original(self))
        return is_intact

    monkeypatch.setattr(CachedBatch, "confirm", counted)
    monkeypatch.setattr(cached_batch, "_PIXELS_AT_A_TIME", 700)
    return count


def loading(root, steps, **options):
    dataset = datasets.ImageFolder(write_photos(root, 10), T.Compose(steps))
    return {"dataset": dataset, "batch_size": 5, "shuffle": True, **options}.copy


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_later_epochs_equal_torchs(tmp_path, confirmed, name, workers):
    arguments = loading(tmp_path, PIPELINES[name], num_workers=workers)
    assert_parity(arguments, (None,) * 4, compiled=True, cache="4MB")
    assert confirmed.value == 6


@pytest.mark.parametrize("workers", [with_fork(2)])
def test_in_processes(tmp_path, confirmed, workers):
    steps = PIPELINES["crop and flip"]
    arguments = loading(tmp_path, steps, num_workers=workers, worker_init_fn=int)
    assert_parity(arguments, (None,) * 3, compiled=True, cache="4MB")
    assert confirmed.value == 4


@pytest.mark.parametrize("name", ["erasing", "one size"])
@pytest.mark.parametrize("options", [{"seed": 3}, {"seed": 3, "device": "cpu"}], ids=str)
def test_seeded_batches_are_those_of_the_datasets_own_code(tmp_path, confirmed, name, options):
    arguments = loading(tmp_path, PIPELINES[name])() | options
    ours = stoker.DataLoader(**arguments, cache="4MB")
    plain = stoker.DataLoader(**arguments, optimize=False)
    for _ in range(3):
        assert_same(list(ours), list(plain))
    assert confirmed.value == 4
    assert (ours.stats().cache_hits, ours.stats().cache_misses) == (10, 0)


class Grey(datasets.ImageFolder):
    def __getitem__(self, index):
        return self.transform(Image.open(self.samples[index][0]).convert("L"))


def test_grey_images_of_one_size(tmp_path, confirmed):
    steps = [T.Resize((20, 26)), T.RandomCrop(18), T.ToTensor()]
    dataset = Grey(write_photos(tmp_path), T.Compose(steps))
    assert_parity({"dataset": dataset, "batch_size": 4}.copy, compiled=True, cache="4MB")
    assert confirmed.value == 2


@pytest.mark.parametrize(
    "steps",
    [
        [T.Resize(30), T.RandomCrop(20), *FLOATS],
        [T.RandomResizedCrop(100), T.ColorJitter(0.4), *FLOATS],
        [T.RandomResizedCrop(20), *FLOATS, T.RandomErasing(value="random")],
        [T.Grayscale(), T.RandomResizedCrop(24), T.Grayscale(3), T.ToTensor()],
    ],
    ids=["sizes differ", "large work after the crop", "noise", "grey of several sizes"],
)
def test_other_pipelines_go_in_turn(tmp_path, confirmed, steps):
    assert_parity(loading(tmp_path, steps), (None,) * 3, compiled=True, cache="4MB")
    assert confirmed.value == 0


def test_a_batch_is_made_again_if_an_image_was_overwritten(tmp_path, confirmed, monkeypatch):
    original = CachedBatch.__init__

    def overwritten(self, owner, found):
        original(self, owner, found)
        entry, _ = found[-1]
        owner.cache.store.discard(entry)
        self.images.memory[entry.offset : entry.offset + len(entry.body)] = 0

    monkeypatch.setattr(CachedBatch, "__init__", overwritten)
    assert_parity(loading(tmp_path, PIPELINES["crop and flip"]), (None,) * 3, cache="4MB")
    assert confirmed.value == 0


SIDES = st.integers(1, 40)
METHODS = {
    resample.NEAREST: Image.Resampling.NEAREST,
    resample.BILINEAR: Image.Resampling.BILINEAR,
    resample.BICUBIC: Image.Resampling.BICUBIC,
    resample.LANCZOS: Image.Resampling.LANCZOS,
}


@settings(max_examples=200)
@given(st.lists(st.tuples(SIDES, SIDES), min_size=2, max_size=4), SIDES, SIDES, st.data())
def test_resizing_crops_of_stored_images(sizes, height, width, data):
    method = data.draw(st.sampled_from(list(METHODS)))
    arrays = [noise(*size, 3, seed=number) for number, size in enumerate(sizes)]
    offsets = np.cumsum([0, *(array.size for array in arrays[:-1])])
    memory = np.concatenate([array.ravel() for array in arrays])
    stored = StoredImages(memory, 3, offsets, *np.array(sizes).T)
    corners = [[data.draw(st.integers(0, side - 1)) for side in size] for size in sizes]
    crop = *np.array(corners).T, *(np.array(sizes) - corners).T
    made = Resizer(method).resize_stored(stored, height, width, *crop).to_array()
    for ours, array, (top, left) in zip(made, arrays, corners, strict=True):
        theirs = Image.fromarray(array[top:, left:]).resize((width, height), METHODS[method])
        assert np.array_equal(ours, theirs)
