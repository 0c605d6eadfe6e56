"""The transforms that torchvision's weights come with."""

import pytest
import torch
from torchvision import datasets, models, transforms
from torchvision.transforms import functional

from stoker.planning.vision import presets
from tests.helpers import assert_parity
from tests.planning.vision.samples import cifar, in_memory, write_photos

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("error::stoker.DataWarning")]

CLASSIFY = models.ResNet50_Weights.DEFAULT.transforms
SEGMENT = models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms
PRESETS = {
    "bilinear": lambda: CLASSIFY(crop_size=8, resize_size=9),
    "bicubic": lambda: models.Swin_T_Weights.DEFAULT.transforms(crop_size=8, resize_size=30),
    "padded": lambda: CLASSIFY(crop_size=12, resize_size=7),
    "segmentation": lambda: SEGMENT(resize_size=9),
    "not resized": lambda: SEGMENT(resize_size=None),
    "detection": models.detection.SSD300_VGG16_Weights.DEFAULT.transforms,
}


def check(make, level, between=None, **options):
    assert_parity(
        lambda: dict(dataset=make(), batch_size=4), between=between, level=level, **options
    )


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_fused_and_exact(name):
    check(lambda: cifar(PRESETS[name]()), "full", compiled=True)


def test_a_preset_on_files_after_other_stages(tmp_path):
    steps = transforms.Compose([transforms.RandomHorizontalFlip(), PRESETS["bilinear"]()])
    check(lambda: datasets.ImageFolder(write_photos(tmp_path), steps), "full", compiled=True)


def test_a_preset_that_is_given_a_tensor_runs_as_written():
    steps = [transforms.Pad(1), transforms.PILToTensor(), PRESETS["bilinear"]()]
    check(lambda: cifar(transforms.Compose(steps)), "partial")


def test_a_preset_fails_on_grey_images_as_in_torch():
    check(lambda: in_memory(datasets.MNIST, PRESETS["bilinear"]()), "partial")


def test_a_changed_option_is_seen():
    def change(loader, epoch, step):
        loader.dataset.transform.mean[0] = step / 10

    check(lambda: cifar(PRESETS["bilinear"]()), "full", change)


def test_a_replaced_function_is_called(monkeypatch):
    monkeypatch.setattr(functional, "center_crop", lambda image, size: image.rotate(90))
    check(lambda: cifar(SEGMENT(resize_size=9)), "full")
    check(lambda: cifar(PRESETS["bilinear"]()), "partial")


def test_a_preset_that_does_something_else_runs_as_written(monkeypatch):
    preset = PRESETS["detection"]()
    parts = [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.half)]
    monkeypatch.setitem(presets.PRESETS, type(preset), lambda preset: parts)
    monkeypatch.setattr(presets, "_verdicts", {})
    check(lambda: cifar(transforms.Compose([transforms.Resize(5), preset])), "partial")
