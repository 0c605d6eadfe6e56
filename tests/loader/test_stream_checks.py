"""A resumed stream is compared with what it first gave."""

import itertools
import multiprocessing
import random

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Stream, assert_same, seed_everything
from tests.loader.test_states import midway
from tests.resuming import Rewinding, SkippingOnce, as_stream, assert_resumes, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*is replayed to its place")
WORKERS = pytest.mark.parametrize("workers", [0, 1])


def resumed(make, taken, remake=None):
    """A loader with the state after `taken` batches, and the batches that should follow."""
    _, state, batches = midway(make(), taken)
    rest = list(batches)
    (loader := (remake or make)()).load_state_dict(state)
    return loader, rest


@WORKERS
@pytest.mark.parametrize(
    "sample", [int, str, lambda n: {"source": "a", "x": torch.full((999,), n)}]
)
def test_a_replay_in_another_order_is_reported(sample, workers):
    def make():
        samples = Stream(lambda _: map(sample, random.SystemRandom().sample(range(90), 90)))
        return stoker.DataLoader(samples, 3, num_workers=workers)

    with pytest.warns(stoker.DataWarning, match="gave other samples.*Seed whatever shuffles"):
        list(resumed(make, 4)[0])


@WORKERS
def test_one_other_sample_is_reported(workers):
    def make(odd=5):
        return stoker.DataLoader(
            Stream(lambda _: [*range(5), odd, *range(6, 30)]), 3, num_workers=workers
        )

    with pytest.warns(stoker.DataWarning, match="gave other samples"):
        list(resumed(make, 7, lambda: make(99))[0])


@WORKERS
@pytest.mark.parametrize("kind", ["replayed", "own state"])
def test_a_stream_that_is_shorter_than_the_saved_position_is_refused(kind, workers):
    def make(size=30):
        stream = (
            Stream(lambda _: range(size)) if kind == "replayed" else as_stream(Rewinding, size, int)
        )
        return stoker.DataLoader(stream, 3, num_workers=workers)

    loader, _ = resumed(make, 6, lambda: make(10))
    with pytest.raises(stoker.StateError, match="the state was saved after 18"):
        list(loader)


class Buffered(data.IterableDataset):
    """Shuffles through a buffer, which its state has only if `is_complete`."""

    def __init__(self, is_complete, size=60, width=8):
        self.is_complete, self.size, self.width = is_complete, size, width
        self.read, self.buffer = 0, []
        self.calls = multiprocessing.RawValue("i")

    def __iter__(self):
        while self.read < self.size or self.buffer:
            while self.read < self.size and len(self.buffer) < self.width:
                self.buffer.append([self.read])
                self.read += 1
            yield self.buffer.pop(self.read * 7 % len(self.buffer))[0]
        self.read = 0

    def state_dict(self):
        self.calls.value += 1
        return {"read": self.read, "buffer": self.buffer if self.is_complete else []}

    def load_state_dict(self, state):
        vars(self).update(state)


@WORKERS
def test_an_own_state_that_leaves_the_buffer_out_is_reported(workers):
    loader, _ = resumed(lambda: stoker.DataLoader(Buffered(False), 3, num_workers=workers), 5)
    with pytest.warns(stoker.DataWarning, match=r"gave other samples.*state_dict\(\) leaves out"):
        list(loader)


@WORKERS
@pytest.mark.parametrize("width", [8, 3000], ids=["small", "large"])
@pytest.mark.slow
def test_a_complete_state_is_read_rarely_and_resumes_quietly(width, workers):
    def make():
        return stoker.DataLoader(Buffered(True, 4000, width), 2, num_workers=workers)

    assert len(list(loader := make())) == 2000
    assert loader.dataset.calls.value < 200
    for taken in (1, 3, 700):
        loader, rest = resumed(make, taken)
        assert_same(list(loader), rest)


@WORKERS
def test_a_small_state_spares_the_replay_from_the_start(workers):
    read = multiprocessing.RawValue("i")

    def sample(index):
        read.value += 1
        return index

    def make():
        return stoker.DataLoader(as_stream(Rewinding, 20, sample), None, num_workers=workers)

    loader, rest = resumed(make, 10)
    read.value = 0
    assert list(loader) == rest
    assert len(rest) < read.value < 20


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_pass_after_an_abandoned_one(options):
    def make():
        loader = stoker.DataLoader(as_stream(SkippingOnce, 9, int), 2, **options)
        next(iter(loader))
        return loader

    for taken in (1, 2):
        loader, rest = resumed(make, taken)
        assert_same(list(loader), rest)


def test_a_change_that_the_loop_made_to_the_streams_state_is_kept():
    def make():
        return stoker.DataLoader(as_stream(Rewinding, 40, int), 2)

    _, _, batches = midway(loader := make(), 12)
    loader.dataset.passes = 3
    (again := make()).load_state_dict(stored(loader.state_dict()))
    assert_same(list(again), list(batches))


def test_an_order_that_shares_a_generator_with_the_loop_is_reported():
    def make():
        seed_everything(0)
        return stoker.DataLoader(Stream(lambda _: (random.random() for _ in range(20))), 2)

    batches = iter(loader := make())
    for _ in itertools.islice(batches, 4):
        random.random()
    state = loader.state_dict()
    (again := make()).load_state_dict(state)
    with pytest.warns(stoker.DataWarning, match="shares a random generator with the training loop"):
        list(again)


@WORKERS
def test_a_state_dict_that_needs_arguments_is_replayed_instead(workers):
    class Counted(Stream):
        def state_dict(self, samples, *, from_beginning):
            raise AssertionError

        load_state_dict = state_dict

    assert_resumes(lambda: stoker.DataLoader(Counted(lambda _: range(5)), 2, num_workers=workers))


def test_a_stream_that_takes_its_place_at_the_next_pass_resumes_quietly_in_a_later_epoch():
    list(loader := stoker.DataLoader(as_stream(SkippingOnce), 2))
    _, state, batches = midway(loader, 1)
    rest = list(batches)
    (loader := stoker.DataLoader(as_stream(SkippingOnce), 2)).load_state_dict(state)
    assert_same(list(loader), rest)
