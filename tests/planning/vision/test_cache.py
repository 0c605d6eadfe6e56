import multiprocessing
import os

import pytest
import torch
from torchvision import datasets, transforms

import stoker
from stoker.planning.cache import Cache, parse_size
from stoker.planning.vision.files import FileReader
from tests.helpers import assert_parity, assert_same, with_fork
from tests.planning.vision.samples import cifar, picture, write_photos


def photos(root, *more):
    steps = [transforms.Resize((20, 20)), transforms.RandomCrop(16), *more, transforms.ToTensor()]
    return datasets.ImageFolder(write_photos(root), transforms.Compose(steps))


@pytest.fixture
def decodes(monkeypatch):
    """How many files have been opened, in this process and its forks."""
    count, original = multiprocessing.Value("i", 0), FileReader._open

    def counted(self, path):
        with count.get_lock():
            count.value += 1
        return original(self, path)

    monkeypatch.setattr(FileReader, "_open", counted)
    return count


@pytest.mark.parametrize(
    "more", [[], [transforms.RandomPerspective()]], ids=["threads", "processes"]
)
@pytest.mark.parametrize("workers", [0, with_fork(2)])
def test_each_file_is_decoded_once_for_all_workers_and_epochs(tmp_path, more, workers, decodes):
    dataset = photos(tmp_path, *more)
    arguments = dict(dataset=dataset, batch_size=2, shuffle=True, num_workers=workers)
    # Room for the resized images, and not for the whole ones.
    assert_parity(arguments.copy, stops=(None,) * 3, cache=12_000)
    assert decodes.value == len(dataset)


def test_workers_that_are_not_forked_fill_the_same_cache(tmp_path, decodes):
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
    assert_parity(arguments.copy, stops=(None,) * 4, cache=4500)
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


def test_sizes():
    sizes = [0, 5, "8GB", "1.5 mb", "2GiB", "512M", "100"]
    assert list(map(parse_size, sizes)) == [0, 5, 8 * 10**9, 1_500_000, 2**31, 512 * 10**6, 100]


@pytest.mark.parametrize("cache", [-1, "lots", "8 GBs", True, 1e9, None])
def test_a_bad_size_is_named(cache):
    with pytest.raises((TypeError, ValueError), match=f"like '8GB', not {cache!r}"):
        stoker.DataLoader(range(4), cache=cache)


@pytest.mark.parametrize("budget", [1, 300, 10_000])
def test_a_crowded_table_still_answers(budget):
    cache = Cache(budget, entries=3)
    keys = [bytes([number]) for number in range(40)]
    for key in keys:
        cache.put(key, b"v1", key * 5)
    found = {key: bytes(value) for key in keys if (value := cache.get(key, b"v1")) is not None}
    assert found == {key: key * 5 for key in keys[: len(found)]}
    assert bool(found) == (budget > 1)
    assert cache.get(keys[0], b"v2") is None


def test_paths_as_bytes(tmp_path):
    dataset = photos(tmp_path)
    dataset.samples = [(os.fsencode(path), label) for path, label in dataset.samples]
    assert_parity(lambda: dict(dataset=dataset, batch_size=2), cache="1MB")


def test_a_budget_beyond_the_address_space_is_named(tmp_path):
    with pytest.raises(ValueError, match="cannot map cache="):
        iter(stoker.DataLoader(photos(tmp_path), cache="1000TB"))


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
