import functools
import multiprocessing
import os
import random
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

import stoker
from stoker.planning.caching import pixels
from stoker.planning.vision import jpeg, jpeg_crops
from stoker.planning.vision.decoding import Decoder
from stoker.planning.vision.image_cache import CachedFile
from tests.helpers import assert_parity, assert_same, with_fork
from tests.planning.vision.samples import cifar, picture, write_photos


def photos(root, *more):
    steps = [transforms.Resize((20, 20)), transforms.RandomCrop(16), *more, transforms.ToTensor()]
    return datasets.ImageFolder(write_photos(root), transforms.Compose(steps))


@pytest.fixture
def decodes(monkeypatch):
    """How many files have been decoded, in this process and its forks."""
    assert jpeg.agrees_with_pillow()
    assert jpeg_crops.agrees_with_pillow()
    count, original = multiprocessing.Value("i", 0), Decoder.decode_box

    def counted(self, *arguments):
        with count.get_lock():
            count.value += 1
        return original(self, *arguments)

    monkeypatch.setattr(Decoder, "decode_box", counted)
    return count


@pytest.mark.parametrize(
    "more", [[], [transforms.RandomPerspective()]], ids=["threads", "processes"]
)
@pytest.mark.parametrize("workers", [0, with_fork(2)])
def test_each_file_is_decoded_once_for_all_workers_and_epochs(
    tmp_path, more, workers, decodes, everything_pays
):
    dataset = photos(tmp_path, *more)
    arguments = dict(dataset=dataset, batch_size=2, shuffle=True, num_workers=workers)
    # Room for the resized images, and not for the whole ones.
    assert_parity(arguments.copy, stops=(None,) * 3, cache=16_000)
    assert decodes.value == len(dataset)


@pytest.mark.slow
def test_workers_that_are_not_forked_fill_the_same_cache(tmp_path, decodes, request):
    # A stored result is used only with the number of threads that made it, and a worker has one.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    dataset = photos(tmp_path, transforms.RandomPerspective())
    loader = stoker.DataLoader(
        dataset, 4, num_workers=1, multiprocessing_context="spawn", cache="1MB"
    )
    list(loader)
    loader.num_workers = 0
    assert len(list(loader)) == 2
    assert decodes.value == 0


def test_it_fills_to_the_budget_and_never_evicts(tmp_path, decodes):
    arguments = dict(dataset=photos(tmp_path), batch_size=2, shuffle=True)
    assert_parity(arguments.copy, stops=(None,) * 4, cache=5500)
    assert decodes.value == 8 + 3 * (8 - 3)


def replace_a_file(loader):
    path = loader.dataset.samples[0][0]
    before = os.stat(path)
    picture(30, 30, 99).save(path)
    os.truncate(path, before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def resize_otherwise(loader):
    loader.dataset.transform.transforms[0].size = (17, 30)


@pytest.mark.parametrize(
    "change", [replace_a_file, resize_otherwise, lambda loader: loader.dataset.samples.reverse()]
)
def test_a_changed_file_or_pipeline_is_noticed(tmp_path, change):
    def between(loader, epoch, step):
        if (epoch, step) == (1, 0):
            change(loader)

    assert_parity(
        lambda: dict(dataset=photos(tmp_path), batch_size=2), (None,) * 3, between, cache="1MB"
    )


@pytest.mark.parametrize("dataset", [cifar(transforms.ToTensor()), torch.arange(4), [1, 2]])
def test_with_nothing_to_cache_it_says_so_once(dataset):
    loader = stoker.DataLoader(dataset, 2, cache="8GB")
    assert "cache of 8 GB" in str(loader.explain())
    assert "nothing to cache" in str(loader.explain())
    with pytest.warns(stoker.DataWarning, match="nothing to cache"):
        first = list(loader)
    assert_same(list(loader), first)


def test_paths_as_bytes(tmp_path):
    dataset = photos(tmp_path)
    dataset.samples = [(os.fsencode(path), label) for path, label in dataset.samples]
    assert_parity(lambda: dict(dataset=dataset, batch_size=2), cache="1MB")


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_init_fn": int}]
)
def test_hits_are_counted_wherever_images_are_read(tmp_path, options):
    dataset = datasets.ImageFolder(
        write_photos(tmp_path),
        transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]),
    )
    loader, counts = stoker.DataLoader(dataset, 2, cache="1MB", **options), []
    for _ in range(2):
        list(loader)
        counts.append((loader.stats().cache_hits, loader.stats().cache_misses))
    assert counts == [(0, 8), (8, 0)]


def test_the_room_of_outdated_images_is_reused(tmp_path):
    dataset = photos(tmp_path)
    loader = stoker.DataLoader(dataset, 2, cache=20_000)
    for side in (20, 24, 18, 22):
        dataset.transform.transforms[0].size = side, side
        for hits in (0, 8):
            list(loader)
            assert loader.stats().cache_hits == hits
        assert 8 * 3 * side**2 < loader.explain()._cache_bytes < 9 * 3 * side**2


def test_explain_knows_the_size_before_the_first_epoch(tmp_path):
    explanation = stoker.DataLoader(photos(tmp_path), cache="1MB").explain()
    assert "images after decode + Resize" in str(explanation)
    assert "about 9.6 KB" in str(explanation)


def test_an_image_that_is_overwritten_while_it_is_read(tmp_path, monkeypatch, decodes):
    original = CachedFile._read

    def read(self, entry, *more):
        self._store.put(self._key, b"", bytes(len(entry.body)))
        region = original(self, entry, *more)
        self._store.discard(self._store.get(self._key))
        return region

    monkeypatch.setattr(CachedFile, "_read", read)
    dataset = photos(tmp_path)
    assert_parity(lambda: dict(dataset=dataset, batch_size=1), cache="1MB")
    assert decodes.value == 16


@pytest.mark.parametrize("pictures_that_fit", [0, 3])
def test_a_small_budget_goes_to_indexes_first(tmp_path, monkeypatch, pictures_that_fit):
    (tmp_path / "class").mkdir()
    for number in range(8):
        picture(300, 400, number).save(tmp_path / f"class/{number}.jpg", subsampling=number % 3)
    entered, decode = [], jpeg_crops.decode

    def spy(file, box, index=None):
        entered.append(index is not None and index.is_filled)
        return decode(file, box, index)

    monkeypatch.setattr(jpeg_crops, "decode", spy)
    steps = [transforms.RandomResizedCrop(32), transforms.ToTensor()]
    dataset = datasets.ImageFolder(tmp_path, transforms.Compose(steps))
    budget = 3 * 300 * 400 * (0.02 * 8 + pictures_that_fit * 1.1)
    assert_parity(lambda: dict(dataset=dataset, batch_size=4), (None,) * 3, cache=int(budget))
    assert sum(entered) == 2 * (8 - pictures_that_fit)


class Pairs:
    def __init__(self, root, transform):
        self.paths = [path for path, _ in datasets.ImageFolder(write_photos(root)).samples]
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        first = self.transform(Image.open(self.paths[index]).convert("RGB"))
        with Image.open(random.choice(self.paths)) as other:
            second = other.convert("L")
        return first, second.getpixel((0, 0))


@pytest.mark.parametrize("workers", [0, with_fork(2)])
def test_a_class_of_the_users_keeps_its_resized_images(tmp_path, workers, everything_pays):
    def arguments():
        dataset = Pairs(tmp_path, photos(tmp_path).transform)
        return dict(dataset=dataset, batch_size=2, shuffle=True, num_workers=workers)

    def between(loader, epoch, step):
        if (epoch, step) == (2, 0):
            resize_otherwise(loader)
        if (epoch, step) == (1, 4) and isinstance(loader, stoker.DataLoader):
            needs = loader._engine.epochs.progress.stats.cache_needs
            (resized,) = [size for what, size in needs.items() if "__getitem__" in what]
            assert 8 * 1200 < resized < 8 * 2400
            assert "the pixels of opened images" in needs
            assert loader.stats().cache_hits > 8

    assert_parity(arguments, (None,) * 4, between, cache="1MB")


class Unconverted:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        if random.random() < 0.3 and index == 0:
            image.draft("L", (40, 40))
        return np.array(image.convert("RGBA")), state_of(image)


def state_of(image):
    seen = {name: repr(value) for name, value in vars(image).items() if "0x" not in repr(value)}
    return repr([sorted(seen.items()), image.getpalette(), getattr(image, "text", 0)])


def test_an_image_that_is_decoded_later_is_left_as_pillow_leaves_it(tmp_path):
    photo = picture(80, 90)
    files = {
        "a.jpg": photo,
        "b.png": photo,
        "c.png": photo.convert("P"),
        "d.png": photo.convert("1"),
    }
    for name, image in files.items():
        image.save(tmp_path / name, **({"transparency": 3} if image.mode == "P" else {}))
    hits = []

    def between(loader, epoch, step):
        if step == 4 and isinstance(loader, stoker.DataLoader):
            hits.append(loader.stats().cache_hits)

    dataset = Unconverted([tmp_path / name for name in files])
    assert_parity(lambda: dict(dataset=dataset), (None,) * 6, between, cache="1MB")
    assert min(hits[1:]) >= 3


def drafted(path):
    image = Image.open(path)
    image.draft("L", (40, 40))
    return image


class Temporaries(Unconverted):
    def __getitem__(self, index):
        path = self.paths[index]
        loads = [Image.open(path).load, drafted(path).load]
        return Image.open(path).load()[5, 7], loads[0]()[7, 5], loads[1]()[3, 3], random.random()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_image_that_is_gone_before_its_load_is_called(tmp_path):
    for name in ("a.jpg", "b.png"):
        picture(80, 90).save(tmp_path / name)
    dataset = Temporaries(sorted(tmp_path.iterdir()))
    assert_parity(lambda: dict(dataset=dataset), (None,) * 4, cache="1MB")


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_file_of_an_image_that_is_never_loaded_is_closed_at_once(tmp_path):
    picture(80, 90).save(path := tmp_path / "a.jpg")
    image = pixels.open_image(None, Image.open, path)
    assert "load" in vars(image)
    stream = weakref.ref(image.fp)
    del image
    assert stream() is None
