"""Errors and timeouts reach the caller, and workers do not linger."""

import collections
import dataclasses
import itertools
import json
import multiprocessing
import signal
import threading

import psutil
import pytest

import stoker
from stoker.execution import processes
from tests.helpers import Computed, Stream, despite_timeouts, forked, run_script


def fail(error):
    raise error


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    line: int


class Picky(Exception):
    def __init__(self, path, *, line):
        super().__init__(f"{path}:{line}")
        self.line, self.handle = line, threading.Lock()


@pytest.mark.parametrize(
    ("cause", "kind", "attribute"),
    [
        (lambda: json.loads("{"), json.JSONDecodeError, "pos"),
        (lambda: open("absent.bin"), FileNotFoundError, "filename"),  # noqa: SIM115
        (lambda: b"\xff".decode(), UnicodeDecodeError, "reason"),
        (lambda: fail(Picky("a.csv", line=3)), Picky, "line"),
        (lambda: fail(Frozen(3)), Frozen, "line"),
    ],
)
def test_an_error_arrives_whole_in_its_turn_and_the_epoch_goes_on(cause, kind, attribute):
    with pytest.raises(kind) as local:
        cause()
    dataset = Computed(4, lambda index: cause() if index == 1 else index)
    batches = iter(stoker.DataLoader(dataset, None, num_workers=2))
    assert next(batches) == 0
    with pytest.raises(kind, match=r"(?s)worker process 1.*in __getitem__") as remote:
        next(batches)
    assert str(remote.value) == str(local.value)
    assert getattr(remote.value, attribute) == getattr(local.value, attribute)
    assert list(batches) == [2, 3]


@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": range(4), "worker_init_fn": lambda worker: 1 / 0},
        {"dataset": Stream(lambda worker: 1 / 0)},
    ],
)
def test_an_error_in_setting_up_reaches_the_caller(arguments):
    with pytest.raises(ZeroDivisionError):
        list(stoker.DataLoader(**arguments, num_workers=2))


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("make", "text"), [(threading.Lock, "not be pickled"), (Unloadable, "not be unpickled")]
)
def test_a_batch_that_cannot_cross_is_an_error(make, text):
    dataset = Computed(2, lambda index: index or make())
    batches = iter(stoker.DataLoader(dataset, None, num_workers=1))
    with pytest.raises((TypeError, ValueError), match=text):
        next(batches)
    assert list(batches) == [1]


def test_a_timeout_is_an_error_and_loses_nothing():
    started = multiprocessing.Event()
    release = multiprocessing.Event()
    dataset = Computed(2, lambda index: started.set() or (release.wait() and index))
    batches = iter(stoker.DataLoader(dataset, None, num_workers=1, timeout=0.5))
    assert started.wait(60)
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.5 seconds"):
        next(batches)
    release.set()
    assert despite_timeouts(batches) == [0, 1]


def test_an_interrupt_while_waiting_loses_nothing():
    release = multiprocessing.Event()
    dataset = Computed(3, lambda index: release.wait() and index)
    batches = iter(stoker.DataLoader(dataset, None, num_workers=1))
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    signal.signal(signal.SIGINT, previous)
    release.set()
    assert list(batches) == [0, 1, 2]


@pytest.mark.parametrize("persistent", [False, True])
def test_dropping_the_loader_ends_even_stuck_workers(persistent, monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.1)
    dataset = Computed(8, lambda index: index and signal.pause())
    loader = stoker.DataLoader(dataset, None, num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    next(batches)
    workers = [psutil.Process(worker.pid) for worker in multiprocessing.active_children()]
    del loader, batches
    assert [worker.is_running() for worker in workers] == [False, False]


def test_large_tasks_and_results_do_not_deadlock():
    loader = stoker.DataLoader(
        range(1_600_000), 400_000, num_workers=1, collate_fn=list, prefetch_factor=4
    )
    assert [batch[-1] for batch in loader] == [399_999, 799_999, 1_199_999, 1_599_999]


def test_closing_from_another_thread_ends_the_epoch_loudly():
    loader = stoker.DataLoader(range(4), sampler=itertools.cycle(range(4)), num_workers=2)
    batches = iter(loader)
    (closer := threading.Timer(0.1, loader.close)).start()
    with pytest.raises(RuntimeError, match="was closed"):
        collections.deque(batches, 0)
    closer.join()


@pytest.mark.fork
def test_a_daemon_thread_that_is_iterating_at_exit_is_quiet(tmp_path):
    source = """
        import collections, itertools, threading, stoker
        batches = iter(stoker.DataLoader([0], sampler=itertools.repeat(0), num_workers=2))
        next(batches)
        threading.Thread(target=collections.deque, args=(batches, 0), daemon=True).start()
        print("done")
    """
    assert run_script(tmp_path, forked(source)) == "done\n"
