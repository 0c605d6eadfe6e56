"""Small images are transformed a batch at a time up to a step of the user's, if that is safe."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T

import stoker
from stoker.planning.vision.batched_prefix import BatchedPrefix
from tests.helpers import assert_parity, assert_same
from tests.planning.programs.notebook import define
from tests.planning.vision.samples import cifar, in_memory

pytestmark = pytest.mark.parity


class Cutout:
    def __init__(self):
        self.calls, self.fill = 0, (0.5, 0.25, 0.0)

    def __call__(self, image):
        self.calls += 1
        y, x = np.random.randint(8), random.randrange(8)
        image[:, y : y + 3, x : x + 3] = self.fill[self.calls % 3]
        return image


class Noise(torch.nn.Module):
    """Draws from torch for some of the images."""

    def forward(self, image):
        return image + torch.randn(image.shape) if random.random() < 0.3 else image


def described(image):
    return {"image": image, "strides": str(image.stride()), "seen": torch.get_rng_state()}


def summed(image):
    return str(image.sum())


def fails(image):
    if random.random() < 0.3:
        raise ValueError("an odd image")
    return image


def arguments(*after, before=(), **options):
    def make():
        own = [each() if isinstance(each, type) else each for each in after]
        steps = [T.RandomCrop(10, padding=2), T.RandomHorizontalFlip(), *before, T.ToTensor()]
        dataset = cifar(T.Compose([*steps, *own]), count=20)
        return dict(dataset=dataset, batch_size=8, shuffle=True, **options)

    return make


@pytest.fixture
def taken(monkeypatch):
    """Whether each image came from a `BatchedPrefix`."""
    results, take = [], BatchedPrefix.take

    def watched(prefix, position):
        results.append((tensor := take(prefix, position)) is not None)
        return tensor

    monkeypatch.setattr(BatchedPrefix, "take", watched)
    return results


@pytest.mark.parametrize("before", [[], [T.AutoAugment()], [T.RandomResizedCrop(9)]])
@pytest.mark.parametrize(
    "after", [[Cutout], [Cutout, T.Normalize(0.5, 0.2)], [described], [summed]]
)
def test_steps_before_the_users_take_the_whole_batch(before, after, taken):
    assert_parity(arguments(*after, before=before), compiled=True, level="partial")
    assert taken == [True] * 40


def test_with_workers():
    assert_parity(arguments(Cutout, num_workers=2), compiled=True)


def test_a_step_that_draws_from_torch_voids_the_rest(taken):
    assert_parity(arguments(Noise), compiled=True)
    assert taken[0]
    assert not taken[-1]


@pytest.mark.parametrize("after", [Cutout, Noise, described])
def test_under_a_seed(after, taken):
    ours, plain = (
        list(stoker.DataLoader(**arguments(after)(), seed=3, optimize=optimize))
        for optimize in (True, False)
    )
    assert_same(ours, plain)
    assert taken == [True] * 20


def test_an_error_leaves_the_generators_as_torch_does(taken):
    assert_parity(arguments(fails))
    assert any(taken)


def test_skipped_samples(taken):
    def batches(optimize):
        torch.manual_seed(0), random.seed(0)
        loader = stoker.DataLoader(**arguments(fails)(), skip_errors=20, optimize=optimize)
        made = list(loader)
        assert sum(len(labels) for _, labels in made) < 20
        return made

    assert_same(batches(True), batches(False))
    assert all(taken)


class Relabels:
    def __call__(self, image):
        self.labels[:] = [label + 1 for label in self.labels]
        return image


class Unflips:
    def __call__(self, image):
        self.flip.p = 1 - round(self.flip.p)
        return image


class Counted(data.Dataset):
    def __init__(self, images, cutout):
        self.images, self.cutout = images, cutout

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], self.cutout.calls


@pytest.mark.parametrize("step", [Relabels, Unflips, Cutout])
def test_a_step_that_can_change_what_the_dataset_reads_runs_in_its_place(step, taken):
    def make():
        options = arguments(step)()
        dataset = options["dataset"]
        _, flip, _, own = dataset.transform.transforms
        if step is Relabels:
            own.labels = dataset.targets
        elif step is Unflips:
            own.flip = flip
        else:
            options["dataset"] = Counted(dataset, own)
        return options

    assert_parity(make, level="partial")
    assert not taken


class Drifts:
    def __init__(self, numbers):
        self.numbers = numbers

    def __call__(self, image):
        self.numbers[0] = random.random()
        return image


def test_a_step_that_shares_a_list_with_a_fused_transform(taken):
    def make():
        mean = [0.5] * 3
        return arguments(T.Normalize(mean, [0.2] * 3), Drifts(mean))()

    assert_parity(make, level="partial")
    assert not taken


def test_a_step_that_holds_a_list_which_the_dataset_reaches(taken):
    def make():
        options = arguments(Drifts(share := [0.0]))()
        body = "return self.images[i % 20], self.state['share'][0]"
        return options | {
            "dataset": define(body, images=options["dataset"], state={"share": share})
        }

    assert_parity(make, level="partial")
    assert not taken


def test_a_grey_image_is_a_view_of_the_datasets_array():
    def is_view(image):
        return image.point(lambda _: 255 * image.readonly)

    dataset = in_memory(datasets.MNIST, T.Compose([is_view, T.RandomCrop(8), T.ToTensor()]))
    assert_parity(lambda: dict(dataset=dataset, batch_size=5))
