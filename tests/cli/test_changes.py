"""The doctor's choice among changes. The runs are real, and their speeds are given by the test."""

import random
import time

import pytest
from torch.utils import data

import stoker
from stoker.cli import doctor, report
from stoker.cli.doctor import Doctor
from stoker.cli.trials import Trials
from stoker.loader import extension


@pytest.fixture
def examine(monkeypatch):
    def examine(loader, counts=(0,), **factors):
        """Stoker is twice as fast as torch, and each option that is set multiplies that."""

        def rate(trials, loader):
            real_rate(trials, loader)
            trials.has_begun_second_epoch = True
            if not isinstance(loader, stoker.DataLoader):
                return 50.0
            speed = 100.0
            for name, factor in factors.items():
                speed *= factor if getattr(loader, name) != (name == "concurrency") else 1
            return speed

        monkeypatch.setattr(Trials, "rate", rate)
        return Doctor(loader, 0.01, list(counts)).examine()

    real_rate = Trials.rate
    monkeypatch.setattr(doctor, "_MOSTLY_IDLE", -1)
    return examine


class Waiting(data.Dataset):
    def __init__(self, draw=int):
        self.draw = draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.01)
        return self.draw()


def summary(found):
    return [(c["option"], c["value"], round(c["speedup"], 2)) for c in found.changes]


def test_the_changes_are_ranked_and_the_best_is_in_the_line(examine):
    found = examine(data.DataLoader(Waiting()), (0, 1), num_workers=2, concurrency=5)
    assert found.gain == 2
    assert summary(found) == [("concurrency", 16, 5), ("num_workers", 1, 2)]
    assert found.line.endswith("num_workers=1, concurrency=16)")


@pytest.mark.parametrize(("factor", "workers"), [(0.6, 1), (0.48, 1), (0.3, 0)])
def test_workers_are_dropped_only_for_a_large_gain(examine, factor, workers):
    loader = data.DataLoader(range(8), 2, num_workers=1)
    assert examine(loader, (0, 1), num_workers=factor).best_workers == workers


@pytest.mark.parametrize("draw", [random.Random(0).random, lambda: random.random()])
def test_concurrency_is_not_suggested_for_a_dataset_that_draws(examine, draw):
    found = examine(data.DataLoader(Waiting(draw)), concurrency=5)
    assert (found.changes, found.traps) == ([], [])
    assert "slowest step is Waiting.__getitem__" in report._changes(found).plain


@pytest.mark.parametrize(
    ("factor", "expected"), [(3, [("persistent_workers", True, 3)]), (1.1, [])]
)
def test_only_a_clear_gain_is_suggested(examine, factor, expected):
    loader = data.DataLoader(range(8), 2, num_workers=1)
    assert summary(examine(loader, (1,), persistent_workers=factor)) == expected


@pytest.mark.parametrize(
    ("needed", "free", "expected"),
    [
        (1_234_000_000, 64 * 10**9, [("cache", "1400MB", 4)]),
        (40 * 10**9, 41 * 10**9, [("cache", "20GB", 1.6)]),
        (0, 64 * 10**9, []),
    ],
)
def test_a_cache_fits_the_work_and_the_free_memory(
    examine, monkeypatch, tmp_path, needed, free, expected
):
    vision = pytest.importorskip("torchvision")
    (tmp_path / "cats").mkdir()
    for number in range(4):
        pytest.importorskip("PIL.Image").new("RGB", (8, 8)).save(tmp_path / f"cats/{number}.bmp")
    monkeypatch.setattr(extension, "cache_bytes", lambda explanation: needed)
    monkeypatch.setattr(extension, "free_memory", lambda: free)
    dataset = vision.datasets.ImageFolder(tmp_path, vision.transforms.PILToTensor())
    found = examine(data.DataLoader(dataset, 2), cache=4)
    assert summary(found) == expected
    assert ("cache=" in found.line) == bool(expected)
