"""Ctrl-C at any point of starting, waiting for or closing an executor leaves nothing behind."""

import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil
import pytest

from stoker.execution.processes import ProcessExecutor
from stoker.execution.protocol import Task
from stoker.execution.threads import ThreadExecutor
from stoker.fetching.call_pool import new_call_pool
from stoker.forking import hooks
from stoker.forking.fork_safe_thread import ForkSafeThread
from stoker.forking.promise import Promise
from stoker.transport.pool import Pool
from stoker.transport.receiver import SpareSegments
from tests.helpers import forked, run_script

# Python reports an interrupt inside a finalizer or an at-fork hook, and goes on.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]

_NOT_UNDER_TEST = __file__, contextlib.__file__


class Echo:
    """A worker's spec, and its producer."""

    reads_ahead = False

    def set_up(self, worker, pool, status):
        pass

    def begin_epoch(self, epoch_config):
        return self

    def fetch(self, indices, options):
        return indices

    def report(self):
        return None


class Asynchronous:
    async def __getitem__(self, index):
        return index


def processes():
    context = multiprocessing.get_context("fork")
    return ProcessExecutor(Echo(), 1, 2, context, SpareSegments(), withdrawable=True)


def threads():
    return ThreadExecutor([Echo()], [[-1]], 1)


EXECUTORS = pytest.mark.parametrize("make", [processes, threads])


def places(action, *events):
    """The places in `action` where Python could run a signal handler, each only once."""
    found = {}
    with profiled(lambda place, frame: found.setdefault(place)):
        action()
    return [place for place in found if place[0] in (events or ("call", "c_return"))]


@contextlib.contextmanager
def profiled(visit):
    main_pid = os.getpid()

    def profile(frame, event, argument):
        # Python 3.14 calls a lock's `__enter__` before the `with` block that would release it.
        if event == "c_return" and argument.__name__ == "__enter__":
            return
        if os.getpid() == main_pid and frame.f_code.co_filename not in _NOT_UNDER_TEST:
            visit((event, frame.f_code, frame.f_lasti), frame)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def interrupt(action, target, *, by_handler=True):
    """Run `action` with Ctrl-C at `target`. Returns its result, or None if it was interrupted.

    `by_handler` calls the handler of SIGINT, as Python does. Otherwise the error is just raised.
    """
    waiting = [target]

    def visit(place, frame):
        # No code can keep a raw error from breaking `logging`'s own at-fork hooks.
        if place in waiting and (by_handler or frame.f_code.co_filename != logging.__file__):
            waiting.clear()
            handler = signal.getsignal(signal.SIGINT) if by_handler else signal.default_int_handler
            handler(signal.SIGINT, frame)

    with contextlib.suppress(KeyboardInterrupt), profiled(visit):
        return action()
    return None


def resources():
    return {
        "threads": threading.enumerate(),
        "children": multiprocessing.active_children(),
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "handler": signal.getsignal(signal.SIGINT),
        "fork lock": hooks._fork_lock._is_owned(),
        "logging lock": logging._lock._is_owned(),
    }


def system_resources():
    return resources() | {"descriptors": psutil.Process().num_fds()}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


@pytest.fixture(autouse=True)
def _default_handler():
    gc.collect()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("make", [processes, threads, lambda: ForkSafeThread("stoker-test")])
@pytest.mark.parametrize("by_handler", [True, False])
def test_an_interrupted_start_leaves_nothing(make, by_handler):
    made = [make()]
    # A descriptor is lost only where no handler can raise, as while a process starts.
    count = system_resources if by_handler else resources
    targets = places(lambda: made.append(make()), *(() if make is not processes else ("call",)))
    for each in made:
        each.close()
    before = count()
    for target in targets:
        if (started := interrupt(make, target, by_handler=by_handler)) is not None:
            started.close()
        assert eventually(lambda: count() == before), target


@EXECUTORS
@pytest.mark.parametrize("by_handler", [True, False])
def test_a_second_close_finishes_an_interrupted_one(make, by_handler):
    count = system_resources if by_handler else resources
    targets = places(make().close, *(() if by_handler else ("call",)))
    before = count()
    for target in targets:
        executor = make()
        executor.submit(Task(0, 0, [0]))
        interrupt(executor.close, target, by_handler=by_handler)
        executor.close()
        assert eventually(lambda: count() == before), target


@EXECUTORS
def test_an_interrupted_wait_loses_no_result(make):
    numbers = itertools.count()
    with contextlib.closing(make()) as executor:

        def exchange(run):
            executor.submit(Task(number := next(numbers), 0, [number]))
            seen = run(lambda: executor.wait(30))
            while not (events := executor.collect()):
                assert executor.wait(30)
            assert [result.outcome.batch for result in events] == [[number]]
            return seen

        for target in exchange(places):
            exchange(lambda wait, target=target: interrupt(wait, target))


@EXECUTORS
def test_close_ends_an_executor_that_was_interrupted_in_use(make):
    def use(executor):
        executor.submit(Task(0, 0, list(range(5000))))
        while not executor.collect():
            executor.wait(30)

    with contextlib.closing(make()) as executor:
        targets = places(lambda: use(executor), "c_return")
    before = system_resources()
    for target in targets:
        with contextlib.closing(make()) as executor:
            interrupt(lambda: use(executor), target)
        assert system_resources() == before, target


@pytest.mark.parametrize("make", [processes, threads, lambda: ForkSafeThread("stoker-test")])
def test_dropping_is_enough_to_end_threads_and_processes(make):
    before = system_resources()
    make()
    assert eventually(lambda: system_resources() == before)


@pytest.mark.parametrize("dataset", [range(2), Asynchronous()])
def test_an_interrupted_read_leaves_no_thread(dataset):
    def read():
        call_pool = new_call_pool(dataset, 2)
        flights = [call_pool.submit(dataset, index) for index in range(2)]
        flights[1].cancel()
        assert flights[0].result()[0] == 0
        return call_pool

    read()
    before = system_resources()
    kept = []
    targets = places(lambda: kept.append(read()))
    kept.clear()
    for target in targets:
        interrupt(read, target)
        assert eventually(lambda: system_resources() == before), target


def test_an_interrupted_wait_does_not_block_a_promise():
    def wait(promise):
        thread.submit(lambda: promise.set_result(1))
        return promise.result()

    with contextlib.closing(ForkSafeThread("stoker-test")) as thread:
        for target in places(lambda: wait(Promise())):
            interrupt(lambda: wait(Promise()), target)
            assert wait(Promise()) == 1


def test_an_interrupted_fork_or_no_fork_holds_no_lock(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))

    def fork():
        with hooks.no_fork():
            pass
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)

    with contextlib.closing(ForkSafeThread("stoker-test")) as thread:

        def run_job():
            thread.submit((done := threading.Event()).set)
            return done.wait(30)

        assert run_job()
        for target in places(fork):
            if target[1].co_filename == hooks.__file__:
                interrupt(fork, target)
                assert run_job(), target
                assert not hooks.blocks_forks(), target
    assert set(reported) == {KeyboardInterrupt}


def test_an_interrupted_pool_never_lends_memory_twice():
    pool = Pool()
    held = [pool.lease(1 << 16)]

    def exchange():
        held.append(pool.lease(1 << 16))
        pool.lease(1 << 16)
        pool.count_batch()

    exchange()
    for target in places(exchange):
        interrupt(exchange, target)
        exchange()
        assert len({lease.segment.address for lease in held}) == len(held), target


@pytest.mark.fork
def test_a_signal_during_a_fork_is_not_swallowed(tmp_path):
    source = """
        import multiprocessing, os, signal, threading, time
        import stoker

        def send():
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        # This thread takes the signal that the forking one has blocked.
        threading.Thread(target=time.sleep, args=(100,), daemon=True).start()
        os.register_at_fork(before=send)
        try:
            iter(stoker.DataLoader(range(4), num_workers=2, optimize=False))
        except KeyboardInterrupt:
            print("interrupted", multiprocessing.active_children())
    """
    assert run_script(tmp_path, forked(source), PYTHONWARNINGS="ignore") == "interrupted []\n"
