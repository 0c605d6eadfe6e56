"""A user's own class that opens images, or makes them of arrays, and applies a transform."""

import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

import stoker
from stoker.planning.vision.files import FileReader
from stoker.planning.vision.runner import Runner
from tests.helpers import assert_parity, assert_same
from tests.planning.programs.notebook import SIZE, WORKERS, assert_compiled, define
from tests.planning.vision.samples import in_memory, noise, write_photos

OPENS = """
    image = Image.open(os.path.join(self.root, self.files[i])).convert("RGB")
    if self.transform:
        image = self.transform(image)
    return {"image": image, "label": self.labels[i], "file": self.files[i]}
"""


def augment(*more):
    steps = [transforms.RandomResizedCrop(8), *more, transforms.RandomHorizontalFlip()]
    return transforms.Compose([*steps, transforms.ToTensor()])


def photos(root, body=OPENS, *more):
    files = [str(path.relative_to(root)) for path in sorted(write_photos(root).glob("*/*"))] * 3
    fields = dict(root=root, files=files, labels=list(range(SIZE)), transform=augment(*more))
    return define(body, names={"Image": Image}, **fields)


@pytest.mark.parametrize("workers", [0, 2])
def test_files_and_arrays_reach_the_kernels(tmp_path, workers):
    assert_compiled(photos(tmp_path), workers, shuffle=True)
    for shape in ((9, 7), (9, 7, 3)):
        fields = dict(names={"Image": Image}, x=noise(SIZE, *shape), transform=augment())
        assert_compiled(
            define("return self.transform(Image.fromarray(self.x[i])), i", **fields), workers
        )
    subclass = type("Mine", (datasets.CIFAR10,), {})
    assert_compiled(in_memory(subclass, augment(), count=SIZE), workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_other_transforms_run_in_their_place(tmp_path, workers):
    arguments = dict(dataset=photos(tmp_path, OPENS, transforms.RandomPerspective()), batch_size=5)
    assert_parity(lambda: dict(arguments, num_workers=workers), level="partial", compiled=True)


class Preset:
    def __init__(self):
        self.steps = augment()

    def __call__(self, image):
        return self.steps(image)


class WithIndex(datasets.ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), index


def wrapped(inner, body="image, label = self.inner[i % 8]\nreturn self.transform(image), label"):
    return define(body, inner=inner, transform=augment())


SEEN_THROUGH = {
    "preset": lambda root: datasets.ImageFolder(root, Preset()),
    "subclass": lambda root: WithIndex(root, augment()),
    "split": lambda root: wrapped(data.Subset(datasets.ImageFolder(root), range(8))),
    "arrays": lambda root: wrapped(in_memory(datasets.CIFAR10, None)),
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("name", SEEN_THROUGH)
def test_presets_subclasses_and_wrappers_are_compiled(tmp_path, name, workers):
    assert_compiled(SEEN_THROUGH[name](write_photos(tmp_path)), workers, shuffle=True)


@pytest.mark.parametrize("seed", [None, 3])
def test_small_images_of_a_wrapper_go_a_batch_at_once(seed, monkeypatch):
    steps = transforms.Compose([transforms.RandomCrop(8, 2), transforms.ToTensor()])
    dataset = wrapped(in_memory(datasets.CIFAR10, steps), "return self.inner[i % 8], i")
    monkeypatch.setattr(Runner, "run", None)
    assert_compiled(dataset, shuffle=True)
    ours, plain = (stoker.DataLoader(dataset, 12, seed=seed, optimize=o) for o in (True, False))
    torch.manual_seed(0)
    expected = list(plain)
    torch.manual_seed(0)
    assert_same(list(ours), expected)


def test_the_cache_is_used(tmp_path, monkeypatch):
    opened, original = [], FileReader._open
    monkeypatch.setattr(FileReader, "_open", lambda *args: opened.append(1) or original(*args))
    assert_parity(lambda: dict(dataset=photos(tmp_path), batch_size=5), cache="1MB")
    assert len(opened) == 8


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_file_or_label_fails_after_the_draws_before_it(tmp_path, workers):
    dataset = photos(tmp_path)
    dataset.files[3], dataset.labels[8] = "absent.jpg", None
    del dataset.labels[17:]
    assert_parity(lambda: dict(dataset=dataset, batch_size=5, num_workers=workers), level="full")


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (
            "x = self.transform(Image.open(self.root / self.files[i]))\nreturn x * 2 if torch.is_tensor(x) else x",
            "torch.is_tensor(x)",
        ),
        (
            "x = Image.open(self.root / self.files[i]).convert('RGB')\nreturn self.transform(x), self.transform(x)",
            "one transform",
        ),
        (
            "x = self.transform(Image.open(self.root / self.files[i]).convert('RGB'))\nreturn i",
            "is returned",
        ),
    ],
)
def test_other_uses_run_as_written_around_the_transform(tmp_path, body, why):
    assert_parity(lambda: dict(dataset=photos(tmp_path, body), batch_size=5), level="partial")
    assert why in str(stoker.DataLoader(photos(tmp_path, body)).explain())


def test_a_transform_changed_between_batches(tmp_path):
    def between(loader, epoch, step):
        loader.dataset.transform.transforms[0].size = (4 + step, 5)

    assert_parity(lambda: dict(dataset=photos(tmp_path), batch_size=5), between=between)


def test_a_transform_given_another_class_between_epochs():
    def between(loader, epoch, step):
        if epoch:
            loader.dataset.transform.transforms[0].__class__ = transforms.CenterCrop

    def make():
        steps = transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor()])
        return dict(dataset=in_memory(datasets.CIFAR10, steps), batch_size=5)

    assert_parity(make, between=between, level="full")
