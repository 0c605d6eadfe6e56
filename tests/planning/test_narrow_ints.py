"""On Windows, NumPy 1 makes arrays of 32-bit integers by default. That is imitated here."""

import numpy as np
import pytest
import torch
from torchvision import transforms

import stoker
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, define
from tests.planning.vision.samples import cifar


@pytest.fixture(autouse=True)
def narrow_default(monkeypatch):
    def narrowed(make):
        def made(*given, **named):
            array = make(*given, **named)
            is_chosen = "dtype" in named or any(isinstance(each, type) for each in given)
            is_default = type(given[0]) in (int, list, tuple) and not is_chosen
            return array.astype(np.int32) if is_default and array.dtype == np.int64 else array

        return made

    list(stoker.DataLoader(images(), 4))  # Numba looks NumPy's functions up to compile.
    for name in ("array", "arange"):
        monkeypatch.setattr(np, name, narrowed(getattr(np, name)))


def images():
    steps = [transforms.RandomCrop(8, 2), transforms.ColorJitter(0.3), transforms.Resize(6)]
    return cifar(transforms.Compose([*steps, transforms.ToTensor()]))


def test_kernels_are_given_wide_integers():
    assert_parity(lambda: {"dataset": images(), "batch_size": 4}, level="full")


def test_lengths_are_wide():
    assert stoker.PadCollate(lengths=True)([[1], [2, 3]])[1].dtype is torch.int64


def test_a_compiled_array_of_a_list_is_narrow_too():
    dataset = define("return np.array(self.rows[i])", rows=[[n, 1] for n in range(SIZE)])
    assert (loader := stoker.DataLoader(dataset, 12)).explain().level == "full"
    assert next(iter(loader)).dtype is torch.int32
