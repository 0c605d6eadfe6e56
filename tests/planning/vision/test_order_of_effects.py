"""The user's transforms change what `__getitem__`, or a later step, reads."""

import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

import stoker
from stoker.planning.vision import jpeg
from stoker.planning.vision.steps import Fused
from tests.helpers import assert_parity, with_fork
from tests.planning.programs.notebook import SIZE, define
from tests.planning.vision.samples import in_memory, noise, write_photos

pytestmark = pytest.mark.parity


@pytest.fixture
def fused(monkeypatch):
    """A list that grows whenever a fused run is applied in this process."""
    calls = []
    apply = Fused.apply
    monkeypatch.setattr(Fused, "apply", lambda *given: calls.append(1) or apply(*given))
    return calls


def with_effect(dataset, effect):
    def step(image):
        effect(dataset, int(torch.randint(SIZE, ())))
        return image

    steps = [transforms.Resize((6, 6)), step, transforms.RandomVerticalFlip()]
    dataset.transform = transforms.Compose([*steps, transforms.ToTensor()])
    return dataset


def globals_of(dataset):
    return type(dataset).__getitem__.__globals__


OPEN = "self.transform(Image.fromarray(self.x[i]))"
BODIES = {
    "attribute read after": (f"return {OPEN}, self.n", lambda d, n: setattr(d, "n", n)),
    "attribute read before": (f"n = self.n\nreturn {OPEN}, n", lambda d, n: setattr(d, "n", n)),
    "global": (f"return N, {OPEN}, N", lambda d, n: globals_of(d).update(N=n)),
    "list": (f"return {OPEN}, self.y[i]", lambda d, n: d.y.reverse()),
    "view": (f"t = self.t[i]\nreturn {OPEN}, t", lambda d, n: d.t.add_(n)),
    "pixels": (f"return {OPEN}", lambda d, n: d.x[n].fill(n)),
    "branch": (
        f"x = {OPEN}\nif self.n:\n    x = -x\nreturn x",
        lambda d, n: setattr(d, "n", n % 2),
    ),
    "transform": (f"return {OPEN}", lambda d, n: d.transform.transforms.append(torch.neg)),
}


# Pickled for torch's workers, the transform would change another copy of the dataset.
@pytest.mark.parametrize("workers", [0, with_fork(1)])
@pytest.mark.parametrize("name", BODIES)
def test_an_own_class_reads_in_its_own_order(name, workers, fused):
    body, effect = BODIES[name]

    def arguments():
        fields = dict(x=noise(SIZE, 8, 8, 3), y=[*range(SIZE)], t=torch.zeros(SIZE, 2), n=0)
        dataset = with_effect(define(body, names={"Image": Image, "N": 0}, **fields), effect)
        return dict(dataset=data.Subset(dataset, range(20)), batch_size=10, num_workers=workers)

    assert_parity(arguments, [None], level="partial")
    assert fused or workers
    explanation = str(stoker.DataLoader(**arguments()).explain())
    assert "step: test_order_of_effects.py:" in explanation


def test_files_are_still_cached_and_any_other_use_gets_pillows_image(tmp_path, monkeypatch):
    body = """
        image = Image.open(self.files[i])
        image = image.convert("RGB")
        if self.turned:
            image = image.rotate(90)
        return self.transform(image), self.turned
    """

    def arguments():
        dataset = define(body, names={"Image": Image}, files=files, turned=False)
        with_effect(dataset, lambda d, n: setattr(d, "turned", n < 6))
        return dict(dataset=dataset, batch_size=6)

    files = sorted(write_photos(tmp_path).glob("*/*")) * 3
    opened = []
    assert jpeg.agrees_with_pillow()
    original = jpeg.decode
    monkeypatch.setattr(jpeg, "decode", lambda *given: opened.append(1) or original(*given))
    assert_parity(arguments, cache="1MB")
    assert 8 <= len(opened) < 2 * SIZE


def test_a_method_with_a_closure(fused):
    def arguments():
        latest = 0

        class Own:
            x = noise(SIZE, 8, 8)

            def __len__(self):
                return SIZE

            def __getitem__(self, i):
                return self.transform(Image.fromarray(self.x[i])), latest

        def note(dataset, number):
            nonlocal latest
            latest = number

        return dict(dataset=with_effect(Own(), note), batch_size=8)

    assert_parity(arguments, level="partial")
    assert fused


def replace_step(dataset, number):
    dataset.transform.transforms[2] = transforms.RandomHorizontalFlip(number % 2)


def replace_transform(dataset, number):
    dataset.transform = transforms.Compose([transforms.CenterCrop(6), transforms.ToTensor()])


EFFECTS = {
    "labels": lambda d, n: d.targets.add_(n),
    "labels replaced": lambda d, n: setattr(d, "targets", d.targets + n),
    "data replaced": lambda d, n: setattr(d, "data", d.data + n),
    "target_transform": lambda d, n: setattr(d, "target_transform", lambda label: label + n),
    "later step": replace_step,
    "appended step": lambda d, n: d.transform.transforms.append(torch.neg),
    "transform": replace_transform,
}


@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.QMNIST])
@pytest.mark.parametrize("name", EFFECTS)
def test_torchvisions_datasets_read_in_their_own_order(name, kind):
    def arguments():
        return dict(dataset=with_effect(in_memory(kind, None), EFFECTS[name]), batch_size=5)

    assert_parity(arguments, [None], level="partial")


def test_a_target_transform_may_replace_the_loader(tmp_path, fused):
    def arguments():
        def switch(label):
            dataset.loader = lambda path: Image.open(path).rotate(180)
            return label

        steps = transforms.Compose([transforms.Resize((6, 6)), transforms.ToTensor()])
        dataset = datasets.ImageFolder(tmp_path, steps, switch)
        return dict(dataset=dataset, batch_size=4)

    write_photos(tmp_path)
    assert_parity(arguments, [None], level="partial")
    assert fused
