"""A dead worker is replaced and the data is unchanged, or else its death is a clear error."""

import ctypes
import multiprocessing
import os
import signal
import sys

import pytest
import torch

import stoker
from tests import chaos
from tests.helpers import Computed, Stream, assert_same, seed_everything
from tests.resuming import Noisy, Rewinding, as_stream

pytestmark = [pytest.mark.recovery, pytest.mark.filterwarnings("ignore:.*was replaced")]


@pytest.mark.slow
def test_kills_at_every_step_of_the_protocol_change_nothing():
    assert set(chaos.survive(kills=20, seed=0)) == set(chaos.STEPS)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def die_leaving_a_child():
    if os.fork() == 0:
        signal.alarm(10)
        signal.pause()
    os._exit(4)


def dying_at(index, end=kill, size=12, times=None):
    left = multiprocessing.RawValue("i", -1 if times is None else times)

    def sample(other):
        if other == index and left.value:
            left.value -= 1
            end()
        return other

    return Computed(size, sample)


def test_restarts_are_counted_and_warned_of_once():
    once = dying_at(5, times=1), dying_at(9, segfault, times=1)
    loader = stoker.DataLoader(Computed(12, lambda i: once[i > 6][i]), 2, num_workers=2)
    with pytest.warns(stoker.DataWarning, match="SIGKILL while on sample 5.*state hidden") as given:
        assert torch.cat(list(loader)).tolist() == list(range(12))
    assert (len(given), given[0].filename, loader.stats().restarts) == (1, __file__, 2)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_persistent_workers_that_are_killed_between_epochs(method):
    def run(between):
        seed_everything(0)
        options = {"persistent_workers": True, "multiprocessing_context": method}
        with stoker.DataLoader(Noisy(), 2, True, num_workers=1, **options) as loader:
            return [list(loader), between(), list(loader), loader.stats().restarts]

    expected = run(lambda: None)[:-1]
    assert_same(run(lambda: multiprocessing.active_children()[0].kill()), [*expected, 1])


@pytest.mark.parametrize(
    ("end", "text"),
    [
        (kill, "killed by SIGKILL while on sample 5 of Computed.*out of memory"),
        (
            segfault,
            "killed by SIGSEGV while on sample 5 of Computed, here:.*in sample.*in segfault",
        ),
        (die_leaving_a_child, "exit code 4 while on sample 5"),
        (lambda: sys.exit(3), "SystemExit, with exit code 3, while on sample 5"),
    ],
)
def test_a_sample_that_kills_again_is_an_error_in_its_turn(end, text):
    batches = iter(loader := stoker.DataLoader(dying_at(5, end), 2, num_workers=2))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(stoker.WorkerError, match=f"(?s)exited unexpectedly.*{text}"):
        next(batches)
    assert loader.stats().restarts == ("SystemExit" not in text)
    assert not multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="earlier error"):
        next(batches)
    (mended := stoker.DataLoader(range(12), 2, num_workers=2)).load_state_dict(loader.state_dict())
    assert torch.cat(list(mended)).tolist() == list(range(4, 12))


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("worker_init_fn", "died 8 times without finishing a batch"),
        ("collate_fn", "batch of the samples 0, 1.*same batch has killed 4 workers"),
    ],
)
def test_restarts_are_bounded(option, text):
    with pytest.raises(stoker.WorkerError, match=f"(?s){text}"):
        list(stoker.DataLoader(range(4), 2, num_workers=1, **{option: lambda _: kill()}))


def test_a_changed_dataset_is_not_given_to_a_new_worker():
    batches = iter(stoker.DataLoader(dataset := dying_at(7, times=1), num_workers=1))
    dataset.size = 13
    with pytest.raises(stoker.WorkerError, match=r"Computed\.size has changed since"):
        list(batches)


SCALE = 1


class Scaling:
    def __init__(self):
        self.factor, self.steps = 1, 0

    def __call__(self, batch):
        return [self.factor * SCALE * sample for sample in batch]

    def collate(self, batch):
        return [self.factor * sample for sample in batch]


@pytest.mark.parametrize(
    ("collate_of", "change", "name"),
    [
        (lambda scaling: scaling, "factor", r"collate_fn\.factor"),
        (lambda scaling: scaling, "SCALE", r"collate_fn\.SCALE"),
        (lambda scaling: scaling.collate, "factor", r"collate_fn\.__self__\.factor"),
        (lambda scaling: lambda batch: scaling(batch), "factor", r"collate_fn\.scaling\.factor"),
        (lambda scaling: scaling.collate, "steps", None),
    ],
)
def test_a_changed_collate_fn_is_not_given_to_a_new_worker(collate_of, change, name, monkeypatch):
    scaling = Scaling()
    loader = stoker.DataLoader(dying_at(7, times=1), num_workers=1, collate_fn=collate_of(scaling))
    batches = iter(loader)
    monkeypatch.setattr(sys.modules[__name__] if change == "SCALE" else scaling, change, 2)
    if name is None:  # The method does not read it.
        assert list(batches) == [[index] for index in range(12)]
    else:
        with pytest.raises(stoker.WorkerError, match=f"{name} has changed since"):
            list(batches)


def test_a_stream_without_a_state_is_not_replayed():
    source = dying_at(5, times=1)
    with pytest.raises(stoker.WorkerError, match=r"(?s)sample 5 of its pass.*lose or repeat"):
        list(stoker.DataLoader(Stream(lambda _: map(source.sample, range(9))), 2, num_workers=1))


def test_a_streams_fatal_sample_is_not_skipped():
    stream = as_stream(Rewinding, sample=dying_at(3).sample)
    with pytest.raises(stoker.WorkerError, match="same sample has killed"):
        list(stoker.DataLoader(stream, 2, num_workers=1, skip_errors=5))


@pytest.mark.parametrize("seed", [None, 0])
def test_samples_that_crash_are_skipped_within_the_limit(seed):
    dataset = Computed(12, lambda index: segfault() if index in (4, 5, 10) else index)
    loader = stoker.DataLoader(dataset, 4, num_workers=2, skip_errors=3, seed=seed)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [6, 7], [8, 9, 11]]
    assert loader.stats().skipped == [4, 5, 10]
    loader.skip_errors = 2
    with pytest.raises(stoker.WorkerError, match=r"(?s)on sample 10.*skip_errors=2 is used up"):
        list(loader)


def test_a_crash_inside_getitems_is_traced_to_its_sample():
    class Batched(Computed):
        def __getitems__(self, indices):
            return list(map(self.sample, indices))

    loader = stoker.DataLoader(Batched(8, dying_at(2).sample), 4, num_workers=1, skip_errors=1)
    assert [batch.tolist() for batch in loader] == [[0, 1, 3], [4, 5, 6, 7]]


def test_a_replacement_has_the_modes_that_the_first_workers_had():
    source = dying_at(7, times=1)
    dataset = Computed(
        9, lambda index: torch.ones(1, 2) @ torch.full((2, 1), source[index] + 0.001)
    )
    batches = iter(stoker.DataLoader(dataset, None, num_workers=1))
    with torch.autocast("cpu"), torch.inference_mode():
        assert {batch.dtype for batch in batches} == {torch.float32}


def test_a_stream_is_not_recovered_from_an_abandoned_epoch():
    # Its first pass is left after sample 1, with 2 and 3 in flight.
    stream = as_stream(Rewinding, sample=dying_at(4).sample)
    with stoker.DataLoader(stream, num_workers=1, persistent_workers=True) as loader:
        next(iter(loader))
        with pytest.raises(stoker.WorkerError, match="epoch that was abandoned"):
            list(loader)
