"""`num_workers="auto"` changes workers in mid-epoch, and never the data."""

import itertools
import os
import pickle
import time
from multiprocessing import active_children

import pytest
import torch
from torch.utils import data

import stoker
from stoker.execution.processes import ProcessExecutor
from stoker.tuning import resources
from stoker.tuning.tuner import Tuner
from tests.helpers import Computed, Stream, assert_same, seed_everything
from tests.resuming import Noisy, Rewinding, as_stream, assert_resumes


@pytest.fixture
def choices(monkeypatch):
    """Makes the tuner go round these numbers, whatever it measures."""
    numbers = itertools.cycle([3, 0, 2, 1])
    monkeypatch.setattr(Tuner, "record", lambda self, *_: setattr(self, "workers", next(numbers)))


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 4)


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"in_order": False}, {"concurrency": 2}], ids=str
)
@pytest.mark.slow
def test_changes_leave_the_data_as_seed_gives_it(choices, options):
    dataset = Computed(120, int) if "concurrency" in options else Noisy(120, held=True)
    seen, numbers = [], set()
    with stoker.DataLoader(dataset, 2, True, num_workers="auto", seed=1, **options) as loader:
        for batch in itertools.chain(loader, loader):
            seen.append(batch)
            numbers.add(loader.num_workers)
        assert loader.stats().samples == 120
    fixed = stoker.DataLoader(dataset, 2, True, seed=1)
    order = (
        (lambda batches: batches) if options.get("in_order", True) else lambda b: sorted(b, key=str)
    )
    assert_same(order(seen), order([*fixed, *fixed]))
    assert numbers >= {1, 2, 3}


def test_it_resumes_with_the_seed_that_was_drawn(choices):
    assert_resumes(lambda: stoker.DataLoader(Noisy(12), 1, True, num_workers="auto"), epochs=1)


def test_the_seed_comes_from_torchs_generator():
    def seed(**options):
        return stoker.DataLoader(range(4), num_workers="auto", **options).seed

    seed_everything(0)
    first, second = seed(), seed()
    seed_everything(0)
    assert first == seed() != second
    assert seed(generator=torch.Generator()) == seed(generator=torch.Generator())
    assert seed(seed=3) == 3


def workers_after(dataset, step=0.0, epochs=2, **options):
    with stoker.DataLoader(dataset, num_workers="auto", **options) as loader:
        for _ in range(epochs):
            for _ in loader:
                time.sleep(step)
        assert isinstance(loader.num_workers, int)
        data.DataLoader(
            dataset, num_workers=loader.num_workers, prefetch_factor=loader.prefetch_factor
        )
        return loader.num_workers


def sleepy(size=60):
    return Computed(size, lambda index: time.sleep(0.02) or index)


def test_it_grows_to_the_cores_while_the_loop_waits():
    assert workers_after(sleepy(), epochs=1, persistent_workers=True) == 4


def test_it_does_not_grow_past_free_memory(monkeypatch):
    # As much as a forked worker has. A spawned one has its own copy of torch.
    monkeypatch.setattr(ProcessExecutor, "memory", lambda self: [10 << 20])
    monkeypatch.setattr(
        resources, "free_memory", lambda: (600 - 200 * len(active_children())) << 20
    )
    assert workers_after(sleepy(), epochs=1, persistent_workers=True) == 2
    monkeypatch.setattr(resources, "free_memory", lambda: 100 << 20)
    assert workers_after(sleepy(9), epochs=1) == 0


def test_cheap_batches_are_made_inline_unless_an_option_needs_a_worker():
    assert workers_after(torch.arange(99)) == 0
    assert workers_after(range(3), epochs=3) == 0
    assert workers_after(range(3), epochs=3, worker_init_fn=int) >= 1
    assert workers_after(torch.arange(99), timeout=60) >= 1


def test_nothing_is_forked_once_the_dataset_has_opened_something_here(choices):
    def sample(index):
        return (
            vars(dataset).setdefault("connection", Computed(os.getpid(), None)).size == os.getpid()
        )

    dataset = Computed(200, sample)
    loader = stoker.DataLoader(dataset, num_workers="auto")
    assert all([*loader, *loader])
    assert loader.num_workers == 0


class Split(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, 40, info.num_workers))


def test_a_stream_gets_one_number_for_good(monkeypatch):
    assert workers_after(as_stream(Rewinding)) == 1
    assert workers_after(Stream(lambda worker: range(9))) == 1
    loader = stoker.DataLoader(Split(), num_workers="auto")
    assert list(loader) == list(loader) == list(range(40))
    state = loader.state_dict()
    monkeypatch.setattr(resources, "cores", lambda: 2)
    (elsewhere := stoker.DataLoader(loader.dataset, num_workers="auto")).load_state_dict(state)
    assert list(elsewhere) == list(range(40))
    assert loader.num_workers == elsewhere.num_workers == 4


def test_a_number_that_the_user_sets_stays():
    loader = pickle.loads(pickle.dumps(stoker.DataLoader(range(3), num_workers="auto")))
    assert "in 1 worker process" in str(loader.explain())
    loader.num_workers = 2
    assert [len(list(loader)) for _ in range(3)] == [3] * 3
    assert loader.num_workers == 2
    with pytest.raises(ValueError, match="a number or 'auto', not 'many'"):
        stoker.DataLoader(range(3), num_workers="many")


def test_batches_that_are_skipped_during_a_change_lose_nothing(choices):
    dataset = Computed(200, lambda index: index if index % 3 == 1 else {}[index])
    loader = stoker.DataLoader(dataset, None, num_workers="auto", skip_errors=200)
    assert list(loader) == list(range(1, 200, 3))


def test_a_dataset_that_asks_for_its_worker_keeps_one():
    class Asks(Computed):
        def __getitem__(self, index):
            return data.get_worker_info().id

    assert workers_after(data.Subset(Asks(3, None), range(3)), epochs=3) >= 1
