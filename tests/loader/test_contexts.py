"""Other libraries' multiprocessing contexts: MONAI's threads, and joblib's processes."""

import multiprocessing.context
import os
import queue
import random
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, Stream, assert_same, image, run_script


class _Thread(threading.Thread):
    pid = 0


class _Queue(queue.Queue):
    def close(self):
        pass

    def cancel_join_thread(self):
        pass


class ThreadContext(multiprocessing.context.SpawnContext):
    _name = "thread"
    Process = _Thread
    Queue = _Queue


def on_threads(dataset, workers=2, **options):
    context = ThreadContext()
    return stoker.DataLoader(
        dataset, num_workers=workers, multiprocessing_context=context, **options
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_one_thread_draws_what_torchs_one_worker_draws(persistent):
    def sample(index):
        return image(index), torch.rand(2), np.random.rand(), random.random()

    def epochs(make):
        generator = torch.Generator().manual_seed(3)
        options = {"shuffle": True, "generator": generator, "persistent_workers": persistent}
        loader = make(Computed(10, sample), batch_size=4, **options)
        return [list(loader), list(loader)]

    # torch's threads draw the same, but they change this process's signal handlers for good.
    expected = epochs(lambda *args, **options: data.DataLoader(*args, num_workers=1, **options))
    assert_same(epochs(lambda dataset, **options: on_threads(dataset, 1, **options)), expected)


def test_each_worker_is_a_thread_of_this_process_with_its_own_info():
    started = {}

    def init(worker):
        started[worker] = data.get_worker_info().id, threading.get_ident()

    def sample(index):
        info = data.get_worker_info()
        return os.getpid(), started[info.id] == (info.id, threading.get_ident()), info.id

    loader = on_threads(Computed(6, sample), 3, batch_size=None, worker_init_fn=init)
    assert list(loader) == [[os.getpid(), True, index % 3] for index in range(6)]
    assert len({thread for _, thread in started.values()} - {threading.get_ident()}) == 3
    assert data.get_worker_info() is None
    assert "on 3 threads" in str(loader.explain())
    assert "worker_init_fn" in str(loader.explain())


def test_the_sampler_draws_before_the_threads_seed_the_generator():
    torch.manual_seed(5)
    expected = list(data.DataLoader(range(20), shuffle=True, num_workers=1))
    torch.manual_seed(5)
    assert_same(list(on_threads(range(20), shuffle=True)), expected)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_stream_is_split_between_threads(persistent):
    stream = Stream(lambda worker: range(worker * 100, worker * 100 + 3 + 4 * worker))
    expected = list(data.DataLoader(stream, batch_size=2, num_workers=2))
    with on_threads(stream, batch_size=2, persistent_workers=persistent) as loader:
        assert_same([list(loader), list(loader)], [expected, expected])


@pytest.mark.parametrize(
    ("fault", "raised"), [(lambda _: 1 / 0, ZeroDivisionError), (sys.exit, RuntimeError)]
)
def test_a_fault_on_a_thread_is_raised(fault, raised):
    for loader in (on_threads(Computed(4, fault)), on_threads(range(4), worker_init_fn=fault)):
        with loader, pytest.raises(raised):
            next(iter(loader))


def test_threads_warn_that_seeds_and_states_cover_only_the_order():
    with pytest.warns(stoker.DataWarning, match="starts threads"):
        seeded = list(on_threads(range(9), shuffle=True, seed=1))
    assert_same(seeded, list(stoker.DataLoader(range(9), shuffle=True, seed=1)))
    with on_threads(range(9), shuffle=True) as first, on_threads(range(9), shuffle=True) as second:
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        rest = list(batches)
        with pytest.warns(stoker.DataWarning, match="starts threads"):
            assert_same(list(second), rest)


def test_joblibs_processes_run_a_script_that_they_do_not_import(tmp_path):
    pytest.importorskip("joblib")
    source = """
        import multiprocessing, time
        import stoker, stoker.execution.processes
        from joblib.externals.loky.backend import get_context

        class Stuck:
            def __len__(self):
                return 3

            def __getitem__(self, index):
                time.sleep(1000 * (index == 2))
                return index

        stoker.execution.processes.GRACE_SECONDS = 0
        context = get_context("loky")
        with stoker.DataLoader(Stuck(), num_workers=1, multiprocessing_context=context) as loader:
            batches = iter(loader)
            print(next(batches).item(), next(batches).item())
        print(multiprocessing.active_children())
    """
    assert run_script(tmp_path, source) == "0 1\n[]\n"
