"""Every fused transform, alone and in any company, against torchvision's own."""

import random
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms
from torchvision.transforms import InterpolationMode, v2

import stoker
from stoker.planning.vision import image_maker, probes
from stoker.planning.vision.operations import resizing
from stoker.planning.vision.runner import Runner
from stoker.planning.vision.stages import windows
from stoker.planning.vision.stages.base import STAGES
from tests.helpers import assert_parity, with_fork
from tests.planning.vision.samples import cifar, in_memory, write_photos

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torchvision", "error::stoker.DataWarning"
)

SIDES = st.integers(1, 20)
SIZES = SIDES | st.tuples(SIDES, SIDES)
PADS = st.integers(0, 14)
PADDING = PADS | st.tuples(PADS, PADS) | st.tuples(PADS, PADS, PADS, PADS)
BORDER = {
    "padding_mode": st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    "fill": st.sampled_from([0, 77]),
}
LINEAR = st.sampled_from([InterpolationMode.BILINEAR, InterpolationMode.NEAREST])
METHODS = LINEAR | st.just(InterpolationMode.BICUBIC)
CHANCES, AMOUNTS = st.sampled_from([0.5, 0.1, 0, 1]), st.sampled_from([0, 0.4, 1.5])

WARPING = dict(interpolation=METHODS, fill=BORDER["fill"])

#: One line for each stage of a Pillow image: the arguments to try.
OPTIONS = {
    "AutoAugment": dict(policy=st.sampled_from(transforms.AutoAugmentPolicy), **WARPING),
    "RandAugment": dict(
        num_ops=st.integers(0, 3), magnitude=st.sampled_from([0, 9, 30]), **WARPING
    ),
    "TrivialAugmentWide": dict(num_magnitude_bins=st.sampled_from([2, 31]), **WARPING),
    "RandomAdjustSharpness": dict(sharpness_factor=AMOUNTS, p=CHANCES),
    "RandomAffine": dict(
        degrees=st.sampled_from([0, 30]),
        translate=st.sampled_from([None, (0.3, 0.1)]),
        scale=st.sampled_from([None, (0.5, 1.5)]),
        shear=st.sampled_from([None, 20, (0, 9, -30, 5)]),
        center=st.sampled_from([None, (2.5, 5)]),
        **WARPING,
    ),
    "RandomApply": dict(
        transforms=st.deferred(lambda: st.lists(KEEPING_SIZE, min_size=1, max_size=2)), p=CHANCES
    ),
    "RandomAutocontrast": dict(p=CHANCES),
    "RandomEqualize": dict(p=CHANCES),
    "RandomGrayscale": dict(p=CHANCES),
    "RandomInvert": dict(p=CHANCES),
    "RandomPosterize": dict(bits=st.integers(1, 8), p=CHANCES),
    "RandomSolarize": dict(threshold=st.sampled_from([0, 100, 127.5, 255, 256]), p=CHANCES),
    "CenterCrop": dict(size=SIZES),
    "ColorJitter": dict(
        brightness=AMOUNTS, contrast=AMOUNTS, saturation=AMOUNTS, hue=st.sampled_from([0, 0.1, 0.5])
    ),
    "GaussianBlur": dict(kernel_size=st.sampled_from([1, 3, (5, 9)])),
    "Grayscale": dict(num_output_channels=st.sampled_from([1, 3])),
    "Pad": dict(padding=PADDING, **BORDER),
    "RandomCrop": dict(
        size=SIZES, padding=st.none() | PADDING, pad_if_needed=st.booleans(), **BORDER
    ),
    "RandomHorizontalFlip": dict(p=CHANCES),
    "RandomResizedCrop": dict(
        size=SIZES, scale=st.sampled_from([(0.08, 1.0), (0.9, 2.0)]), interpolation=METHODS
    ),
    "RandomRotation": dict(
        degrees=st.sampled_from([30, 180, (0, 0), (90, 90), (180, 180)]),
        expand=st.booleans(),
        center=st.sampled_from([None, (2, 5), (0.3, 1.7)]),
        **WARPING,
    ),
    "RandomVerticalFlip": dict(p=CHANCES),
    "Resize": dict(size=SIZES, interpolation=METHODS),
}

TAILS = [
    lambda: [transforms.ToTensor()],
    lambda: [
        transforms.ToTensor(),
        transforms.Normalize(0.45, torch.tensor([0.225]), inplace=True),
    ],
    lambda: [transforms.PILToTensor()],
    lambda: [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float64)],
    lambda: [v2.ToImage()],
    lambda: [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.3])],
    lambda: [v2.PILToTensor(), v2.ToDtype(torch.bfloat16), v2.ToPureTensor()],
    lambda: [v2.ToTensor(), v2.RandomHorizontalFlip(), v2.ConvertImageDtype(torch.float16)],
    lambda: [v2.ToImage(), v2.RandomCrop(5, 3), v2.CenterCrop(7), v2.ToDtype(torch.float32)],
    lambda: [v2.ToImage(), v2.RandomResizedCrop((9, 6)), v2.ToDtype(torch.float32, scale=True)],
    lambda: [transforms.ToTensor(), transforms.RandomErasing(0.8), v2.RandomErasing(value=-0.3)],
    lambda: [v2.ToImage(), v2.ToDtype(torch.float32), v2.RandomErasing(value="random")],
]


def stage(name):
    libraries = st.sampled_from([transforms, v2])
    options = st.fixed_dictionaries(OPTIONS[name])
    return st.builds(lambda library, chosen: getattr(library, name)(**chosen), libraries, options)


KEEPING_SIZE = st.one_of(
    *map(stage, ["ColorJitter", "RandAugment", "RandomAffine", "RandomGrayscale", "RandomApply"]),
    stage("RandomHorizontalFlip").map(lambda flip: transforms.Compose([flip])),
)
ANY_STAGE = st.one_of(*map(stage, OPTIONS))


def meddle(image):
    """Code of the user's that draws, and that can tell an image's class and strides."""
    shift = int(torch.randint(9, ())) + random.randrange(9) + int(np.random.randint(9))
    if isinstance(image, Image.Image):
        return image.point(lambda value: (value + shift) % 256)
    layout = image.is_contiguous() + 2 * (type(image) is torch.Tensor)
    return image.clone().add_(shift + layout)


def check(dataset, workers=0, level=None, compiled=False, **options):
    def arguments():
        return dict(dataset=dataset, batch_size=4, shuffle=True, num_workers=workers, **options)

    return assert_parity(arguments, stops=(2, None), level=level, compiled=compiled)


def test_every_stage_has_its_line():
    assert {kind.__name__ for kind in STAGES} == {*OPTIONS, "RandomErasing"}


@pytest.mark.parametrize("name", OPTIONS)
@settings(max_examples=25)
@given(st.data(), st.sampled_from([datasets.CIFAR10, datasets.MNIST]), st.tuples(SIDES, SIDES))
def test_each_stage_is_fused_and_exact(name, source, kind, size):
    steps = [source.draw(stage(name)), transforms.PILToTensor()]
    check(in_memory(kind, transforms.Compose(steps), size, count=9), level="full")


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.lists(ANY_STAGE, max_size=4),
    st.sampled_from(TAILS),
    st.sampled_from([datasets.SVHN, datasets.MNIST]),
)
def test_any_sequence_of_stages_is_fused_and_exact(stages, tail, kind):
    nested = [v2.Compose(stages)] if stages else []
    check(in_memory(kind, transforms.Compose(nested + tail()), count=9), level="full")


@settings(max_examples=100)
@given(st.lists(ANY_STAGE, max_size=3), st.sampled_from(TAILS), st.data())
def test_the_users_code_runs_in_its_place(stages, tail, source):
    steps = stages + tail()
    steps.insert(source.draw(st.integers(0, len(steps))), transforms.Lambda(meddle))
    check(cifar(transforms.Compose(steps)), level="partial", compiled=True)


def training(*more):
    crop = [transforms.RandomCrop(10, padding=2), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*crop, *more, transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])


SOURCES = [
    *("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "SVHN"),
]


@pytest.mark.parametrize("name", SOURCES)
def test_each_source_goes_a_batch_at_once(name, no_plain_path, monkeypatch):
    monkeypatch.setattr(Runner, "run", None)
    dataset = data.Subset(in_memory(getattr(datasets, name), training()), [9, -2, 3, 3, 0, 1])
    check(dataset, workers=2, level="full")


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("make", "options", "level"),
    [
        (lambda: cifar(training(transforms.RandomResizedCrop(6))), {}, "full"),
        (
            lambda: cifar(training()) + in_memory(datasets.SVHN, training(v2.Grayscale(3))),
            {},
            "full",
        ),
        (lambda: cifar(training(transforms.RandomPerspective())), {}, "partial"),
        (lambda: cifar(training(), target_transform=lambda y: y + torch.rand(1)), {}, "partial"),
        (lambda: cifar(training()), {"collate_fn": lambda b: [meddle(x) for x, _ in b]}, "partial"),
        (
            lambda: cifar(v2.ToImage()),
            {"collate_fn": lambda b: [meddle(x) for x, _ in b]},
            "partial",
        ),
        (lambda: cifar(training()), {"worker_init_fn": torch.manual_seed}, "partial"),
    ],
)
@pytest.mark.slow
def test_workers_streams_of_draws(make, options, level, persistent):
    check(make(), 3, level, compiled=True, persistent_workers=persistent, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_index_fails_after_the_draws_before_it(workers):
    batches = [[0, 1, 99, 2], [3, 4], [], [5, "a"], [6], [7, 8]] * 2
    for dataset in (
        cifar(training()),
        data.Subset(cifar(training()) + cifar(training()), range(15)),
    ):
        options = dict(dataset=dataset, batch_sampler=batches, num_workers=workers)
        assert_parity(options.copy, level="full")


def normaliser(dataset):
    return dataset.transform.transforms[-1]


CHANGES = {
    "transform": lambda d: setattr(d, "transform", training(transforms.RandomVerticalFlip())),
    "no transform": lambda d: setattr(d, "transform", np.array),
    "option": lambda d: setattr(d.transform.transforms[0], "size", (4, 4)),
    "inserted": lambda d: d.transform.transforms.insert(0, transforms.Pad(3)),
    "mean in place": lambda d: normaliser(d).mean.add_(1),
    "std in place": lambda d: normaliser(d).std.__setitem__(1, 9),
    "hook": lambda d: normaliser(d).register_forward_hook(lambda module, given, made: -made),
    "labels": lambda d: d.targets.reverse(),
    "data": lambda d: setattr(d, "data", d.data[:, :11] // 2),
    "target_transform": lambda d: setattr(d, "target_transform", float),
}


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
# A worker that is not forked shares the mean's memory, and races with a write to it.
@pytest.mark.parametrize("change", [with_fork(c) if c == "mean in place" else c for c in CHANGES])
def test_a_change_is_seen_when_torch_would_see_it(change, options):
    def arguments():
        transform = training()
        transform.transforms[-1] = transforms.Normalize(torch.zeros(3), [1, 2, 3])
        return dict(dataset=cifar(transform, count=16), batch_size=2, **options)

    def between(loader, epoch, step):
        if (epoch, step) == (0, 1):
            CHANGES[change](loader.dataset)

    assert_parity(arguments, between=between, level="full")


@pytest.mark.parametrize(
    ("step", "why"),
    [
        (transforms.Resize(9, InterpolationMode.HAMMING), "hamming interpolation is not fused"),
        (transforms.Pad(-1), "padding=-1 is not fused"),
        (transforms.Pad(1, fill=300), "fill=300 is not fused"),
        (transforms.RandomPerspective(), "it has no kernel"),
        (transforms.RandomApply([meddle]), "it holds meddle: test_transforms.py:"),
        (v2.RandomApply([v2.Resize((10, 10))]), "it holds Resize, which may change the size"),
        (meddle, "test_transforms.py:"),
        (type("Flip", (transforms.RandomVerticalFlip,), {})(), "is not a known transform"),
    ],
)
def test_explain_says_which_stage_runs_as_written_and_why(step, why):
    dataset = cifar(training(step))
    first, middle, last = str(stoker.DataLoader(dataset).explain()).splitlines()[2:5]
    assert "RandomCrop + RandomHorizontalFlip   " in first
    assert "as written" in middle
    assert why in middle
    assert last.lstrip().startswith("ToTensor + Normalize")
    check(dataset, level="partial")


def test_options_beyond_the_property_tests(tmp_path):
    folder = write_photos(tmp_path)
    for step in (
        transforms.Resize(30, max_size=40),
        v2.Resize(None, max_size=35),
        transforms.Pad(2, fill=(1, 2, 3)),
        v2.RandomRotation(40, fill=(9, 8, 7)),
        transforms.RandomCrop(100),
    ):
        steps = [step, transforms.CenterCrop(48), transforms.ToTensor()]
        check(datasets.ImageFolder(folder, transforms.Compose(steps)), 2, "full")
    wide = transforms.Compose([transforms.RandomRotation(1, fill=5), transforms.ToTensor()])
    check(cifar(wide, size=(2, 9000), count=3), level="full")


def test_a_kernel_that_disagrees_is_not_used(monkeypatch):
    monkeypatch.setattr(probes, "_verdicts", {})
    monkeypatch.setattr(windows.RandomHorizontalFlip, "apply", windows.RandomVerticalFlip.apply)
    monkeypatch.setattr(resizing, "pass_order", lambda: None)
    dataset = cifar(training(transforms.Resize(7)))
    explanation = str(stoker.DataLoader(dataset).explain())
    assert "its kernel disagrees with the installed torchvision or Pillow" in explanation
    assert "the installed Pillow resizes in an unknown order" in explanation
    check(dataset, level="partial")


def test_a_patched_transform_runs_as_written(monkeypatch):
    monkeypatch.setattr(transforms.RandomCrop, "forward", lambda self, image: meddle(image))
    check(cifar(training()), level="partial")


def test_another_default_dtype_fuses_no_transform():
    torch.set_default_dtype(torch.float64)
    try:
        check(cifar(training()), level="partial")
        assert "fused" not in str(stoker.DataLoader(cifar(training())).explain())
    finally:
        torch.set_default_dtype(torch.float32)


def test_without_the_extra_explain_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert "install Stoker's [vision] extra" in str(stoker.DataLoader(cifar(training())).explain())
    check(cifar(training()), level="none")


@pytest.mark.parametrize("workers", [0, 2])
def test_under_inference_mode(workers):
    with torch.inference_mode():
        check(cifar(training(transforms.RandomResizedCrop(6))), workers, "full")


def test_a_step_may_change_the_steps_around_it():
    def arguments():
        before, after = transforms.Resize(9), transforms.Resize(9)

        def choose(image):
            before.size, after.size = (int(torch.randint(5, 20, ())) for _ in range(2))
            return image

        steps = [before, choose, after, transforms.CenterCrop(8), transforms.ToTensor()]
        return dict(dataset=cifar(transforms.Compose(steps)), batch_size=2)

    assert_parity(arguments, level="partial")


def test_a_conversion_that_is_not_pointwise_runs_as_written(monkeypatch):
    to_tensor = transforms.functional.to_tensor
    monkeypatch.setattr(transforms.functional, "to_tensor", lambda image: to_tensor(image).flip(2))
    check(cifar(training()), level="partial")


def test_a_transform_that_cannot_be_copied_runs_as_written():
    (flip := transforms.RandomVerticalFlip()).lock = threading.Lock()
    check(cifar(training(flip)), level="partial")


def test_a_dataset_used_in_many_parts_is_compiled_once(monkeypatch):
    base, made = cifar(training()), []
    pipeline = image_maker.Pipeline
    monkeypatch.setattr(
        image_maker, "Pipeline", lambda *a, **k: made.append(1) or pipeline(*a, **k)
    )
    dataset = data.ConcatDataset([data.Subset(base, [n % 10]) for n in range(50)])
    assert stoker.DataLoader(dataset).explain().level == "full"
    assert len(made) == 1
