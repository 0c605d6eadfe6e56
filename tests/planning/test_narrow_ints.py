"""On Windows, NumPy 1 makes arrays of 32-bit integers by default. That is imitated here."""

import sys
import types

import numpy as np
import pytest
import torch
from torchvision import transforms

import stoker
from stoker.planning.programs import conversions
from stoker.planning.refusals import NoPlan
from tests.helpers import assert_parity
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

    list(stoker.DataLoader(images(), 4))  # This imports the image plans.
    # Only for Stoker's modules: a plan is not made if NumPy's own functions are replaced.
    narrow = types.ModuleType("numpy")
    vars(narrow).update(array=narrowed(np.array), arange=narrowed(np.arange))
    narrow.__getattr__ = lambda name: getattr(np, name)
    for name, module in list(sys.modules.items()):
        if name.startswith("stoker.") and ".kernels" not in name and vars(module).get("np") is np:
            monkeypatch.setattr(module, "np", narrow)


def images():
    steps = [transforms.RandomCrop(8, 2), transforms.ColorJitter(0.3), transforms.Resize(6)]
    return cifar(transforms.Compose([*steps, transforms.ToTensor()]))


def test_kernels_are_given_wide_integers():
    assert_parity(lambda: {"dataset": images(), "batch_size": 4}, level="full")


def test_lengths_are_wide():
    assert stoker.PadCollate(lengths=True)([[1], [2, 3]])[1].dtype is torch.int64


def test_a_compiled_array_of_a_list_is_narrow_too():
    assert conversions._as_default_ints(np.array([[1, 2]], np.int64)).dtype == np.int32
    with pytest.raises(NoPlan, match="differ in dtype"):
        conversions._as_default_ints(np.array([[1], [2**40]], np.int64))
