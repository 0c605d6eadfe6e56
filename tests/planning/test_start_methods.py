"""A plan gives what torch's workers give when they are not forked, and so import modules anew."""

import pytest
import torch
from PIL import Image, ImageFile
from torch.utils import data
from torchvision import datasets, transforms

import stoker
from tests.helpers import assert_parity
from tests.planning.vision.samples import write_photos

pytestmark = [pytest.mark.parity, pytest.mark.slow]
METHOD = "forkserver" if "forkserver" in torch.multiprocessing.get_all_start_methods() else "spawn"
SCALE = 1.0


class Rows:
    scale = 1.0

    def __init__(self):
        self.x = torch.arange(48.0).view(24, 2)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] * 2


class ByGlobal(Rows):
    def __getitem__(self, i):
        return self.x[i] * SCALE


class ByClass(Rows):
    def __getitem__(self, i):
        return self.x[i] * self.scale


class Repickled(Rows):
    def __getstate__(self):
        self.negated = -self.x  # It has to outlive the pickling.
        return {"x": self.negated}


class Listed(Rows):
    def __init__(self):
        self.x = [[n / 3] for n in range(24)]

    def __getitem__(self, i):
        return torch.tensor(self.x[i])


def arguments_for(dataset):
    return {
        "dataset": dataset,
        "batch_size": 8,
        "num_workers": 1,
        "multiprocessing_context": METHOD,
    }


def plan_of(dataset):
    return str(stoker.DataLoader(**arguments_for(dataset)).explain())


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(ByGlobal, "global SCALE"), (ByClass, "class attribute scale"), (Repickled, "pickles itself")],
)
def test_what_the_script_changed_at_run_time_is_not_seen(kind, reason, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    monkeypatch.setattr(Rows, "scale", 3.0)
    assert_parity(lambda: arguments_for(kind()), [None], level="full")
    assert reason in plan_of(kind())


def test_the_default_dtype_is_the_workers_own():
    dataset = Listed()
    torch.set_default_dtype(torch.float64)
    try:
        seen = assert_parity(lambda: arguments_for(dataset), [None], level="full")
    finally:
        torch.set_default_dtype(torch.float32)
    assert seen[1].dtype is torch.float32


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(ImageFile, "LOAD_TRUNCATED_IMAGES", True), (Image, "MAX_IMAGE_PIXELS", None)],
)
def test_pillows_settings_are_the_workers_own(module, name, value, tmp_path, monkeypatch):
    steps = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    dataset = datasets.ImageFolder(write_photos(tmp_path), steps)
    assert "process" not in plan_of(dataset).replace("training process", "")
    monkeypatch.setattr(module, name, value)
    assert f"{name}   " in plan_of(dataset)
    assert "worker process" in plan_of(dataset)


def test_a_plan_that_reads_only_the_dataset_starts_no_process():
    assert "in the training process" in plan_of(Rows())
    assert_parity(lambda: arguments_for(Rows()), [None], level="full")


def test_a_write_to_a_tensor_of_indices_arrives():
    def arguments():
        subset = data.Subset(data.TensorDataset(torch.arange(24)), torch.arange(24))
        return arguments_for(subset) | {"persistent_workers": True}

    def between(loader, epoch, step):
        if (epoch, step) == (0, 3):
            loader.dataset.indices.zero_()

    assert_parity(arguments, between=between, level="full")
