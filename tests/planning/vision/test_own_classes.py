"""A user's own class that opens images, or makes them of arrays, and applies a transform."""

import pytest
from PIL import Image
from torchvision import datasets, transforms

import stoker
from stoker.planning.vision.files import FileReader
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, assert_compiled, define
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
def test_other_transforms_run_in_their_place(tmp_path, workers, no_plain_path):
    arguments = dict(dataset=photos(tmp_path, OPENS, transforms.RandAugment()), batch_size=5)
    assert_parity(lambda: dict(arguments, num_workers=workers), level="partial")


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
        ("return self.transform(Image.open(self.root / self.files[i]))", "add .convert('RGB')"),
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
def test_other_uses_run_as_written(tmp_path, body, why):
    assert_parity(lambda: dict(dataset=photos(tmp_path, body), batch_size=5), level="none")
    assert why in str(stoker.DataLoader(photos(tmp_path, body)).explain())


def test_a_transform_changed_between_batches(tmp_path):
    def between(loader, epoch, step):
        loader.dataset.transform.transforms[0].size = (4 + step, 5)

    assert_parity(lambda: dict(dataset=photos(tmp_path), batch_size=5), between=between)
