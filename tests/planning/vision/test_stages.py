"""What the property tests of the stages would seldom meet: edges, changes and large images."""

import platform
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter, ImageStat
from torchvision import datasets, transforms
from torchvision.transforms import v2

import stoker
from stoker.kernels import convolution
from stoker.planning.vision import random_sources
from stoker.planning.vision.images import Images
from stoker.planning.vision.runner import Runner
from stoker.planning.vision.stages import blur
from stoker.planning.vision.stages.base import Form, Input
from stoker.planning.vision.stages.containers import stage_for
from tests.helpers import assert_parity
from tests.planning.vision.samples import cifar, in_memory, noise, resizes_bytes, write_photos
from tests.planning.vision.test_transforms import check, meddle, training

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("error::stoker.DataWarning")]

LIBRARIES = pytest.mark.parametrize("library", [transforms, v2])


def strong(library):
    jitter = library.RandomApply([library.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8)
    steps = [library.RandomResizedCrop(9), jitter, library.RandomGrayscale(0.3)]
    steps += [library.RandAugment(), library.AutoAugment(), library.TrivialAugmentWide()]
    return transforms.Compose([*steps, transforms.ToTensor(), library.RandomErasing()])


@LIBRARIES
@pytest.mark.parametrize("workers", [0, 2])
def test_uneven_draws_go_a_batch_at_once(library, workers, no_plain_path, monkeypatch):
    monkeypatch.setattr(Runner, "run", None)
    options = dict(batch_size=150, num_workers=workers)
    assert_parity(lambda: dict(options, dataset=cifar(strong(library), count=300)), level="full")


@LIBRARIES
def test_uneven_draws_under_a_seed(library, monkeypatch):
    def epoch(**options):
        loader = stoker.DataLoader(cifar(strong(library), count=40), 20, seed=3, **options)
        return torch.cat([images for images, _ in loader])

    expected = epoch(optimize=False)
    monkeypatch.setattr(Runner, "run", None)
    assert torch.equal(epoch(), expected)


def test_reading_ahead_gives_torchs_draws():
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    ahead = random_sources.ReadAhead(ours, 5)
    for limit in range(1, 1500):
        assert ahead.below(limit) == torch.randint(limit, (), generator=theirs)
        assert ahead.uniform(-0.3, 1.7) == torch.empty(1).uniform_(-0.3, 1.7, generator=theirs)
    ahead.synchronised()
    assert torch.equal(ours.get_state(), theirs.get_state())


@LIBRARIES
@pytest.mark.parametrize("name", ["RandomApply", "RandomGrayscale", "RandomInvert"])
@pytest.mark.parametrize("nudge", [0, 1e-10, -1e-10])
def test_a_draw_that_equals_the_probability(library, name, nudge):
    p = torch.rand(1, generator=torch.Generator().manual_seed(5)).item() + nudge
    members = [[library.RandomInvert(1)]] if name == "RandomApply" else []
    transform = getattr(library, name)(*members, p=p)
    images = Images.of_array(pixels := noise(4, 4, 3))
    rng = random_sources.OneAtATime(torch.Generator().manual_seed(5))
    stage_for(transform, Input(Form.PILLOW, 3)).run(images, rng)
    torch.manual_seed(5)
    assert np.array_equal(images.to_array()[0], transform(Image.fromarray(pixels)))


@LIBRARIES
@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide", "AutoAugment"])
@pytest.mark.parametrize("kind", [datasets.CIFAR10, datasets.MNIST])
def test_every_operation_on_one_image_keeps_pillows_info(library, name, kind):
    def labelled(image):
        image.info["dpi"] = 3
        return image

    def described(image):
        return np.array(image), repr(image.info)

    policy = getattr(library, name)(interpolation=transforms.InterpolationMode.BILINEAR)
    steps = transforms.Compose([transforms.Pad(1), labelled, policy, described])
    dataset = in_memory(kind, steps, size=(100, 37), count=150)
    assert_parity(lambda: dict(dataset=dataset, batch_size=50), [None], level="partial")


@pytest.mark.parametrize(
    "after",
    [[], [meddle], [transforms.Normalize(0.3, 0.2)], [transforms.RandomVerticalFlip()]],
    ids=["nothing", "own code", "Normalize", "flip"],
)
@pytest.mark.parametrize(
    "before",
    [[transforms.ToTensor()], [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]],
    ids=["planes", "channels last"],
)
@LIBRARIES
@pytest.mark.parametrize("value", [0, (1, 2.5, -3), "random"], ids=str)
def test_erasing(library, before, after, value):
    dataset = cifar(transforms.Compose([*before, library.RandomErasing(0.9, value=value), *after]))
    assert "RandomErasing" in str(stoker.DataLoader(dataset).explain()).split("fused")[0]
    check(dataset, level="partial" if after else "full", compiled=True)


def inner(dataset):
    return dataset.transform.transforms[2].transforms


CHANGES = {
    "option": lambda dataset, patch: setattr(inner(dataset)[0], "p", 0),
    "added": lambda dataset, patch: inner(dataset).append(v2.RandomEqualize(1)),
    "hook": lambda dataset, patch: inner(dataset)[0].register_forward_hook(
        lambda module, given, made: meddle(made)
    ),
    "function": lambda dataset, patch: patch.setattr(Image.Image, "point", lambda x, _: x.copy()),
    "operations": lambda dataset, patch: patch.setattr(
        v2.RandAugment,
        "_AUGMENTATION_SPACE",
        dict([*v2.RandAugment._AUGMENTATION_SPACE.items()][:4]),
    ),
}


@pytest.mark.parametrize("holder", [list, torch.nn.ModuleList])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_inside_a_stage_is_seen(change, holder, monkeypatch):
    def arguments():
        monkeypatch.undo()
        members = holder([v2.RandomInvert(1), v2.RandAugment()])
        return dict(dataset=cifar(training(v2.RandomApply(members, 0.9)), count=16), batch_size=4)

    def between(loader, epoch, step):
        if (epoch, step) == (0, 1):
            CHANGES[change](loader.dataset, monkeypatch)

    assert_parity(arguments, between=between, level="full")


PATCHES = {
    "blend": (Image, "blend", lambda first, second, share: second),
    "enhance": (ImageEnhance.Sharpness.__base__, "enhance", lambda self, factor: self.image),
    "filter": (Image.Image, "filter", lambda image, kind: image),
    "weights": (ImageFilter.SMOOTH, "filterargs", ((3, 3), 9, 0, (1,) * 9)),
    "mean": (ImageStat.Stat, "mean", [3]),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_behind_an_enhancer_is_seen(name, monkeypatch):
    def arguments():
        monkeypatch.undo()
        steps = transforms.RandomAdjustSharpness(0.2, 1), transforms.ColorJitter(contrast=0.9)
        return dict(dataset=cifar(training(*steps)), batch_size=4)

    def between(loader, epoch, step):
        if (epoch, step) == (0, 1):
            monkeypatch.setattr(*PATCHES[name])

    assert_parity(arguments, between=between, level="full")


def test_the_cache_tells_pillows_resize_from_torchs(tmp_path):
    steps = [v2.Resize((24, 24)), v2.ToImage()]
    root = write_photos(tmp_path)
    first, second = (
        datasets.ImageFolder(root, v2.Compose(order)) for order in (steps, steps[::-1])
    )
    assert_parity(lambda: dict(dataset=first + second, batch_size=4), cache="9MB", compiled=True)


@settings(max_examples=40)
@given(
    st.sampled_from([transforms, v2]),
    st.sampled_from([3, 23, (5, 9)]),
    st.sampled_from([(0.1, 2.0), (0.3, 0.5), (9, 9)]),
    st.sampled_from([(64, 80), (12, 25)]),
)
def test_gaussian_blur_rounds_as_torch_does(library, size, sigma, shape):
    steps = transforms.Compose([library.GaussianBlur(size, sigma), transforms.PILToTensor()])
    dataset = cifar(steps, size=shape, count=4)
    with mock.patch.object(convolution, "convolve", wraps=convolution.convolve) as kernel:
        check(dataset, level="full")
    if platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available():
        assert kernel.call_count >= len(dataset)


def test_gaussian_blur_calls_torch_for_an_unknown_order(monkeypatch):
    monkeypatch.setattr(blur, "_verdicts", {})
    monkeypatch.setattr(convolution, "sums_of_row", lambda *given: given[-1].fill(0))
    monkeypatch.setattr(convolution, "convolve", None)
    check(cifar(training(transforms.GaussianBlur(5))), level="full")


SIDES = st.integers(1, 40) | st.integers(1, 500)


@resizes_bytes
@settings(max_examples=150)
@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.sampled_from([1, 3]))
def test_resizing_a_tensor_of_bytes(size, new_size, channels):
    stage = stage_for(v2.Resize(4), Input(Form.BYTE_TENSOR, channels))
    stage._resizer.resize(images := Images.of_array(pixels := noise(*size, channels)), *new_size)
    expected = v2.Resize(new_size)(torch.from_numpy(pixels).permute(2, 0, 1))
    assert np.array_equal(images.to_array()[0], expected.permute(1, 2, 0))
