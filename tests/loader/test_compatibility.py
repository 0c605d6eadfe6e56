"""The private attributes of torch's iterator that other libraries use."""

import multiprocessing

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Stream, assert_same, seed_everything
from tests.resuming import Noisy

DATASETS = {
    "as written": lambda: {"dataset": Noisy(40), "shuffle": True},
    "compiled": lambda: {"dataset": torch.arange(40), "shuffle": True},
    "own sampler": lambda: {"dataset": torch.arange(40), "sampler": range(39, -1, -1)},
    "stream": lambda: {"dataset": Stream(lambda worker: range(worker, 20, 2))},
}
SKIPS = [lambda batches: batches._next_index(), lambda batches: next(batches._sampler_iter)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_skipping_indices_is_as_in_torch(name, workers):
    def run(kind):
        seed_everything(0)
        batches = iter(kind(batch_size=3, num_workers=workers, **DATASETS[name]()))
        seen = [SKIPS[0](batches), next(batches), *(skip(batches) for skip in SKIPS), *batches]
        return [seen, batches._num_yielded]

    assert_same(run(stoker.DataLoader), run(data.DataLoader))


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "seed": 0}], ids=str
)
def test_a_state_after_skipping_goes_on_from_there(options):
    batches = iter(loader := stoker.DataLoader(torch.arange(40), 3, shuffle=True, **options))
    batches._next_index(), next(batches)
    state, rest = loader.state_dict(), list(batches)
    (resumed := stoker.DataLoader(torch.arange(40), 3, shuffle=True, **options)).load_state_dict(
        state
    )
    assert_same(list(resumed), rest)


@pytest.mark.parametrize("persistent", [False, True])
def test_shutting_workers_down(persistent):
    loader = stoker.DataLoader(Noisy(8), num_workers=2, persistent_workers=persistent)
    next(batches := iter(loader))
    workers = batches._workers
    assert {worker.pid for worker in workers} == {p.pid for p in multiprocessing.active_children()}
    assert [worker.is_alive() for worker in workers] == [True, True]
    workers[0].terminate()
    batches._shutdown_workers(), batches._shutdown_workers()
    assert [worker.is_alive() for worker in workers] == [False, False]
    assert len(list(loader)) == 8


@pytest.mark.parametrize("workers", [0, 1])
def test_after_shutting_down_the_iterator_is_as_torchs(workers):
    def run(kind):
        next(batches := iter(kind(range(4), num_workers=workers, prefetch_factor=workers or None)))
        if hasattr(batches, "_shutdown_workers"):
            batches._shutdown_workers()
        return [hasattr(batches, "_workers"), list(batches)]

    assert_same(run(stoker.DataLoader), run(data.DataLoader))
