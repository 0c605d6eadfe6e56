"""The rules for `MixUp`, `CutMix` and `Normalize`."""

import contextlib
import sys

import pytest
import torch
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

import stoker
from tests.helpers import Computed, assert_parity
from tests.planning.calls.test_calls import own
from tests.planning.vision.samples import cifar
from tests.planning.vision.test_transforms import training

pytestmark = pytest.mark.parity
has_public_method = pytest.mark.skipif("transform" not in vars(v2.MixUp), reason="old torchvision")


class Mixing:
    def __init__(self, prepare=lambda images: images):
        self.mix = v2.RandomChoice([v2.MixUp(num_classes=40), v2.CutMix(num_classes=40)])
        self.prepare = prepare

    def __call__(self, samples):
        images, labels = default_collate(samples)
        mixed, labels = self.mix(self.prepare(images), labels)
        return mixed.as_subclass(torch.Tensor), labels, repr([type(mixed), mixed.stride()])


@contextlib.contextmanager
def calls_of(name):
    calls = []
    sys.setprofile(
        lambda _, event, f: event == "c_call" and f.__name__ == name and calls.append(f.__self__)
    )
    try:
        yield calls
    finally:
        sys.setprofile(None)


DATASETS = {
    "torchvision's": lambda: cifar(training(), count=39),
    "own": lambda: Computed(39, lambda index: (torch.randn(2, 50, 61), index)),
}


@has_public_method
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_mixing_in_a_collate_fn(name, workers):
    arguments = dict(
        dataset=DATASETS[name](), batch_size=3, collate_fn=Mixing(), num_workers=workers
    )
    assert_parity(arguments.copy, level="partial", compiled=True)
    with calls_of("roll") as rolled:
        list(stoker.DataLoader(**arguments | {"num_workers": 0}))
    assert {tensor.ndim for tensor in rolled} == {2}  # Only the labels.


@pytest.mark.parametrize(
    "prepare",
    [
        tv_tensors.Image,
        torch.Tensor.double,
        lambda images: images.contiguous(memory_format=torch.channels_last),
        lambda images: images[:, :1],
        lambda images: images[1:],
        lambda images: images[:, 0],
    ],
)
def test_other_batches_are_mixed_by_torchvision(prepare):
    arguments = dict(dataset=cifar(training(), count=19), batch_size=3, collate_fn=Mixing(prepare))
    assert_parity(arguments.copy, level="partial")


def with_mask(*steps):
    body = """
x, mask = self.both(image, self.mask)
return x.as_subclass(torch.Tensor), repr([type(x), x.stride()])"""
    both = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), *steps])
    return own(body, both=both, mask=tv_tensors.Mask(torch.zeros(170, 160, dtype=torch.uint8)))


def test_an_image_beside_its_mask_is_normalised_by_rows():
    dataset = with_mask(v2.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25)))
    assert_parity(lambda: dict(dataset=dataset, batch_size=12), level="partial")
    batches = iter(stoker.DataLoader(dataset, 12))
    next(batches)
    with calls_of("div_") as divided:
        list(batches)
    assert {tensor.shape for tensor in divided} == {(170, 480)}


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Normalize([0.5], [0.2])],
        [v2.Normalize([0.5] * 3, [0.2] * 3, inplace=True)],
        [v2.Normalize([0.5] * 3, [0.0] * 3)],
        [v2.Normalize([0.5] * 2, [0.2] * 2)],
        [v2.CenterCrop(9), v2.Normalize([0.5] * 3, [0.2] * 3)],
        [v2.ToPureTensor(), v2.Normalize([0.5] * 3, [0.2] * 3)],
    ],
)
def test_other_normalising_gives_torchvisions_tensor_or_error(steps):
    assert_parity(lambda: dict(dataset=with_mask(*steps), sampler=range(2)), level="partial")
