"""Which step the doctor charges for what. A clock that only the steps move makes the sums exact."""

import io

import pytest
import torch
from torch.utils import data

from stoker.cli import stopwatch
from stoker.cli.breakdown import break_down
from stoker.cli.stopwatch import Stopwatch
from stoker.cli.trials import Trials

T = pytest.importorskip("torchvision.transforms")
Image = pytest.importorskip("PIL.Image")
ImageFile = pytest.importorskip("PIL.ImageFile")


class Clock:
    now = 0.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(Stopwatch, "_now", lambda _: clock.now)
    return clock


class Pictures(data.Dataset):
    def __init__(self, transform, file_type=io.BytesIO):
        self.pipeline = transform
        self.file_type = file_type
        Image.new("RGB", (16, 16)).save(encoded := io.BytesIO(), "JPEG")
        self.encoded = encoded.getvalue()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.pipeline(Image.open(self.file_type(self.encoded)))


class Views:
    def __init__(self, transform, clock):
        self.transform = transform
        self.clock = clock

    def __call__(self, image):
        assert isinstance(self.transform, T.Compose)
        self.clock.now += 1
        return [self.transform(image) for _ in range(2)]


def seconds_by_step(dataset):
    steps = break_down(Trials(data.DataLoader(dataset, 2), 60)).steps
    return {step["step"]: step["microseconds"] / 1e6 for step in steps}


def test_a_wrapper_is_charged_only_for_its_own_code(clock):
    def slow(image):
        clock.now += 5
        return image

    inner = T.Compose([T.RandomApply([slow], p=1), T.ToTensor()])
    before = list(inner.transforms)
    found = seconds_by_step(data.Subset(Pictures(Views(inner, clock)), [0, 1]))
    assert (found["Views"], found["RandomApply"], found["slow"]) == (1, 0, 10)
    assert "Pictures.__getitem__, the rest" in found
    assert inner.transforms == before
    assert inner.transforms[0].transforms[0] is slow


def test_a_transform_in_a_closure_is_found():
    inner = T.Compose([T.Grayscale(), T.ToTensor()])
    dataset = Pictures(T.Compose([lambda image: inner(image)]))
    assert "Grayscale" in seconds_by_step(dataset)


def test_decoding_is_not_charged_to_the_transform_that_causes_it(clock):
    class SlowFile(io.BytesIO):
        def read(self, size=-1):
            clock.now += 1
            return super().read(size)

    load = ImageFile.ImageFile.load
    found = seconds_by_step(Pictures(T.Compose([T.CenterCrop(4), T.ToTensor()]), SlowFile))
    assert found["decoding images"] >= 1
    assert found["CenterCrop"] == 0
    assert ImageFile.ImageFile.load is load


def test_waiting_for_a_core_is_not_charged_to_a_step(monkeypatch):
    clock = Clock()
    queue = Clock()
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(Stopwatch, "_queued_seconds", lambda _: queue.now)

    def step():
        clock.now += 10
        queue.now += 7

    timing = Stopwatch()
    timing.wrap("step", step)()
    assert timing.seconds == {"step": 3}


def test_the_steps_get_one_thread_as_in_a_worker():
    seen = set()
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        count = T.Lambda(lambda image: seen.add(torch.get_num_threads()) or 0)
        seconds_by_step(Pictures(count))
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)
