"""`concurrency=`: running many calls of a dataset at once, on threads or on an event loop.

The threads are daemons, so that a read that never returns does not keep the process alive.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import queue
import threading
import weakref
from time import perf_counter
from typing import Any, Protocol

from torch.utils.data import Dataset, StackDataset

from stoker.forking import thread_pools
from stoker.forking.fork_safe_thread import join_thread, start_thread
from stoker.forking.hooks import no_fork
from stoker.forking.promise import Promise
from stoker.forking.signals import call_uninterrupted
from stoker.objects.datasets import WRAPPERS, children, locate, stacked_sample, types_within

#: A sample, and the seconds that it took.
PendingSample = Promise[tuple[Any, float]]

# How long `close` waits for the calls in hand.
_PATIENCE = 0.2


class CallPool(Protocol):
    """Keeps at most `width` calls in flight, and begins them in order. It outlasts epochs."""

    width: int

    def launch(self, dataset: Any, index: Any) -> PendingSample: ...

    def close(self) -> None: ...


def new_call_pool(dataset: Any, width: int) -> CallPool:
    return _Loop(width) if is_asynchronous(dataset) else _Threads(width)


def is_asynchronous(dataset: Any) -> bool:
    kind: Any = type(dataset)
    if not _is_wrapper(kind):
        return _has_coroutine(kind)
    has_any = any(map(_has_coroutine, types_within(dataset)))
    return has_any and any(map(is_asynchronous, children(dataset)))


def reads_whole_batches(dataset: Any) -> bool:
    """Whether a `__getitems__` of the user's would be called."""
    if not (getitems := getattr(dataset, "__getitems__", None)):
        return False
    is_torchs = getattr(getitems, "__module__", None) == Dataset.__module__
    return not is_torchs or any(map(reads_whole_batches, children(dataset)))


@functools.lru_cache(maxsize=256)
def _is_wrapper(kind: type) -> bool:
    """Whether it is indexed as one of torch's wrappers is."""
    return any(getattr(kind, "__getitem__", None) is known.__getitem__ for known in WRAPPERS)


@functools.lru_cache(maxsize=256)
def _has_coroutine(kind: type) -> bool:
    return inspect.iscoroutinefunction(getattr(kind, "__getitem__", None))


class _Threads:
    def __init__(self, width: int) -> None:
        self.width = width
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        weakref.finalize(self, _dismiss, self._calls, self._threads).atexit = False

    def launch(self, dataset: Any, index: Any) -> PendingSample:
        if len(self._threads) < self.width:
            name = f"stoker-reader-{len(self._threads)}"
            given = self._calls, thread_pools.libraries()
            thread = threading.Thread(target=_serve, args=given, name=name, daemon=True)
            try:
                start_thread(thread)
            finally:
                if thread.ident is not None:  # It runs, even if the start was interrupted.
                    self._threads.append(thread)
        flight: PendingSample = Promise()
        self._calls.put((flight, dataset, index))
        return flight

    def close(self) -> None:
        _dismiss(self._calls, self._threads)


def _serve(calls: queue.SimpleQueue[Any], libraries: list[Any]) -> None:
    thread_pools.limit_thread(libraries)
    while call := calls.get():
        with no_fork(may_be_stuck=True):
            _call(*call)
        del call
    calls.put(None)  # For the next thread.


def _call(flight: PendingSample, dataset: Any, index: Any) -> None:
    if not flight.done():
        start = perf_counter()
        try:
            flight.set_result((dataset[index], perf_counter() - start))
        except BaseException as error:
            flight.set_exception(error)
            del flight  # The traceback has this frame.


def _dismiss(calls: queue.SimpleQueue[Any], threads: list[threading.Thread]) -> None:
    with contextlib.suppress(queue.Empty):
        while call := calls.get_nowait():
            call[0].cancel()
    calls.put(None)
    _join(threads)
    threads.clear()


def _join(threads: list[threading.Thread]) -> None:
    deadline = perf_counter() + _PATIENCE
    for thread in threads:
        join_thread(thread, max(deadline - perf_counter(), 0))


class _LoopThread:
    """An event loop on a thread of its own: the trainer's may be running one, as in a notebook."""

    def __init__(self) -> None:
        call_uninterrupted(self._start)

    def _start(self) -> None:
        self.loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_spin, args=(self.loop,), name="stoker-loop", daemon=True)
        weakref.finalize(self, _halt, self.loop, thread).atexit = False
        start_thread(thread)


# One for each process, as a session or a semaphore that two datasets share belongs to one loop.
_hosts: weakref.WeakValueDictionary[int, _LoopThread] = weakref.WeakValueDictionary()


class _Loop:
    def __init__(self, width: int) -> None:
        self.width, self._room = width, asyncio.Semaphore(width)
        self._host: _LoopThread | None = _hosts.get(os.getpid()) or _LoopThread()
        _hosts[os.getpid()] = self._host

    def launch(self, dataset: Any, index: Any) -> PendingSample:
        if self._host is None:
            raise RuntimeError("This DataLoader was closed.")
        flight: PendingSample = Promise()
        self._host.loop.call_soon_threadsafe(_start_task, flight, self._room, dataset, index)
        return flight

    def close(self) -> None:
        self._host = None


def _start_task(flight: PendingSample, room: asyncio.Semaphore, dataset: Any, index: Any) -> None:
    task = asyncio.create_task(_fly(room, dataset, index))
    task.add_done_callback(functools.partial(_end_task, flight))
    flight.on_cancel = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)
    if flight.done():
        task.cancel()


def _end_task(flight: PendingSample, task: asyncio.Task[tuple[Any, float]]) -> None:
    flight.on_cancel = None
    if task.cancelled():
        flight.cancel()
    elif (error := task.exception()) is not None:
        flight.set_exception(error)
    else:
        flight.set_result(task.result())


async def _fly(room: asyncio.Semaphore, dataset: Any, index: Any) -> tuple[Any, float]:
    async with room:
        start = perf_counter()
        try:
            return await _sample(dataset, index), perf_counter() - start
        except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop.
            raise RuntimeError(f"__getitem__ raised {error!r}") from error


async def _sample(dataset: Any, index: Any) -> Any:
    kind: Any = type(dataset)
    if _is_wrapper(kind):
        if not isinstance(dataset, StackDataset):
            return await _sample(*locate(dataset, index))
        return stacked_sample(dataset, [await _sample(part, index) for part in children(dataset)])
    sample = dataset[index]
    return await sample if inspect.isawaitable(sample) else sample


def _spin(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()
        loop.run_until_complete(_wind_down(loop))


async def _wind_down(loop: asyncio.AbstractEventLoop) -> None:
    """Cancel the tasks that are left, as `asyncio.run` does at its end."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await loop.shutdown_asyncgens()
    await loop.shutdown_default_executor()


def _halt(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    if thread.is_alive():
        loop.call_soon_threadsafe(loop.stop)
        _join([thread])
