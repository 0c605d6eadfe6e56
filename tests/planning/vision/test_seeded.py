"""Image plans under `seed=`, resumed, and with samples that are skipped."""

import pytest
import torch
from torchvision import datasets, transforms

import stoker
from stoker.planning.vision.random_sources import SeededBatch
from tests.helpers import assert_same
from tests.planning.vision.samples import cifar, write_photos
from tests.planning.vision.test_own_classes import augment, photos
from tests.resuming import assert_resumes


def small_images(*more, count=300):
    steps = [transforms.RandomCrop(10, 2), transforms.RandomHorizontalFlip(), *more]
    return cifar(transforms.Compose([*steps, transforms.ToTensor()]), count=count)


DATASETS = {
    "whole batches": lambda root: small_images(),
    "many draws": lambda root: small_images(transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)),
    "own transform": lambda root: small_images(lambda x: x.rotate(torch.rand(()).item() * 90)),
    "files": lambda root: datasets.ImageFolder(write_photos(root), augment()),
    "own class": photos,
}


def images(dataset, batch_size, **options):
    loader = stoker.DataLoader(dataset, batch_size, shuffle=True, seed=2, **options)
    return torch.cat([b["image" if isinstance(b, dict) else 0] for _ in range(2) for b in loader])


@pytest.mark.parametrize("name", DATASETS)
def test_a_plan_gives_what_the_dataset_does(name, tmp_path, request, monkeypatch):
    dataset, filled, fill = DATASETS[name](tmp_path), [], SeededBatch._fill
    expected = images(dataset, 5, optimize=False)
    if name != "own transform":
        request.getfixturevalue("no_plain_path")
    monkeypatch.setattr(SeededBatch, "_fill", lambda *given: filled.append(fill(*given)))
    before = torch.get_rng_state()
    for batch_size, workers in ((256, 0), (7, 2), (1, 0)):
        assert_same(images(dataset, batch_size, num_workers=workers), expected)
    assert_same(torch.get_rng_state(), before)
    assert bool(filled) == (name in ("whole batches", "many draws"))


def test_an_unknown_generator_goes_an_image_at_a_time(monkeypatch, no_plain_path):
    expected = images(small_images(), 64)
    monkeypatch.setattr(SeededBatch, "can_take", lambda draws: False)
    monkeypatch.delattr(SeededBatch, "_fill")
    assert_same(images(small_images(), 64), expected)


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"seed": 1}])
@pytest.mark.slow
def test_a_plan_resumes_with_or_without_a_plan(options):
    def make(**more):
        return stoker.DataLoader(small_images(count=7), 2, True, num_workers=2, **options, **more)

    assert make().explain().level == "full"
    assert_resumes(make)
    assert_resumes(make, lambda: make(optimize=False))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["files", "own class"])
def test_a_damaged_file_is_named_or_skipped(name, workers, tmp_path):
    dataset = DATASETS[name](tmp_path)
    (bad := tmp_path / "class0" / "2.jpg").write_bytes(bad.read_bytes()[:700])
    with pytest.raises(OSError, match=rf"(?s)file is {bad}.*Raised by sample 1 of"):
        list(stoker.DataLoader(dataset, 4, num_workers=workers))
    options = {"dataset": dataset, "batch_size": 4, "num_workers": workers, "skip_errors": 3}
    loader, plain = (stoker.DataLoader(**options, seed=0, optimize=on) for on in (True, False))
    assert loader.explain().level == "full"
    assert_same(list(loader), list(plain))
    assert loader.stats().skipped == list(range(1, len(dataset), 8))
