"""Running many calls of a dataset at once for `concurrency=`, on threads or on an event loop.

The threads are daemons, so that a read that never returns does not keep the process alive.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
import weakref
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from threadpoolctl import LibController
from torch.utils.data import Dataset, StackDataset

from stoker._types import Index, Sample, UserDataset
from stoker.forking import thread_pools
from stoker.forking.fork_safe_thread import join_thread, start_thread
from stoker.forking.hooks import no_fork
from stoker.forking.promise import Promise
from stoker.forking.signals import call_uninterrupted
from stoker.objects.datasets import WRAPPERS, children, locate, stacked_sample, types_within


class TimedSample(NamedTuple):
    """A sample, and the seconds that it took."""

    sample: Sample
    seconds: float


PendingSample = Promise[TimedSample]

# The arguments of `_call`, and the context variables of the thread that asked for it.
_Call = tuple[PendingSample, UserDataset, Index, contextvars.Context]
# How long `close` waits for the calls in hand.
_CLOSE_TIMEOUT = 0.2


class CallPool(Protocol):
    """Runs at most `width` calls of `__getitem__` at once, begun in order. It outlasts epochs."""

    width: int

    def submit(self, dataset: UserDataset, index: Index) -> PendingSample:
        """Starts `dataset[index]`, or queues it."""

    def close(self) -> None:
        """Cancels the calls that have not begun, and releases the threads."""


def new_call_pool(dataset: UserDataset, width: int) -> CallPool:
    """Returns a pool on an event loop if `__getitem__` is a coroutine, and else on threads."""
    return _AsyncCallPool(width) if is_asynchronous(dataset) else _ThreadCallPool(width)


def is_asynchronous(dataset: UserDataset) -> bool:
    """Returns whether `dataset`, or one inside torch's wrappers, has an `async __getitem__`."""
    kind: Any = type(dataset)
    if not _is_wrapper(kind):
        return _has_coroutine(kind)
    has_any = any(map(_has_coroutine, types_within(dataset)))
    return has_any and any(map(is_asynchronous, children(dataset)))


def reads_whole_batches(dataset: UserDataset) -> bool:
    """Returns whether a `__getitems__` of the user's would be called."""
    if not (getitems := getattr(dataset, "__getitems__", None)):
        return False
    is_torchs = getattr(getitems, "__module__", None) == Dataset.__module__
    return not is_torchs or any(map(reads_whole_batches, children(dataset)))


@functools.lru_cache(maxsize=256)
def _is_wrapper(kind: type) -> bool:
    """Returns whether it is indexed as one of torch's wrappers is."""
    return any(getattr(kind, "__getitem__", None) is known.__getitem__ for known in WRAPPERS)


@functools.lru_cache(maxsize=256)
def _has_coroutine(kind: type) -> bool:
    return inspect.iscoroutinefunction(getattr(kind, "__getitem__", None))


class _ThreadCallPool:
    """The `CallPool` for an ordinary `__getitem__`."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        weakref.finalize(self, _stop_threads, self._calls, self._threads).atexit = False

    def submit(self, dataset: UserDataset, index: Index) -> PendingSample:
        if len(self._threads) < self.width:
            name = f"stoker-reader-{len(self._threads)}"
            arguments = self._calls, thread_pools.libraries()
            thread = threading.Thread(target=_serve, args=arguments, name=name, daemon=True)
            try:
                start_thread(thread)
            finally:
                if thread.ident is not None:  # It runs, even if the start was interrupted.
                    self._threads.append(thread)
        pending: PendingSample = Promise()
        self._calls.put((pending, dataset, index, contextvars.copy_context()))
        return pending

    def close(self) -> None:
        _stop_threads(self._calls, self._threads)


def _serve(calls: queue.SimpleQueue[_Call | None], libraries: list[LibController]) -> None:
    thread_pools.limit_thread(libraries)
    while call := calls.get():
        with no_fork(may_be_stuck=True):
            call[-1].run(_call, *call[:-1])
        del call
    calls.put(None)  # For the next thread.


def _call(pending: PendingSample, dataset: UserDataset, index: Index) -> None:
    if not pending.done():
        start = perf_counter()
        try:
            pending.set_result(TimedSample(dataset[index], perf_counter() - start))
        except BaseException as error:
            pending.set_exception(error)
            del pending  # The traceback has this frame.


def _stop_threads(calls: queue.SimpleQueue[_Call | None], threads: list[threading.Thread]) -> None:
    with contextlib.suppress(queue.Empty):
        while call := calls.get_nowait():
            call[0].cancel()
    calls.put(None)
    _join(threads)
    threads.clear()


def _join(threads: list[threading.Thread]) -> None:
    deadline = perf_counter() + _CLOSE_TIMEOUT
    for thread in threads:
        join_thread(thread, max(deadline - perf_counter(), 0))


class _LoopThread:
    """An event loop on a thread of its own, since a notebook's main thread already runs one."""

    def __init__(self) -> None:
        call_uninterrupted(self._start)

    def _start(self) -> None:
        self.loop = asyncio.new_event_loop()
        thread = threading.Thread(
            target=_run_loop, args=(self.loop,), name="stoker-loop", daemon=True
        )
        weakref.finalize(self, _stop_loop, self.loop, thread).atexit = False
        start_thread(thread)


# One for each process, as a session or a semaphore that two datasets share belongs to one loop.
_loop_threads: weakref.WeakValueDictionary[int, _LoopThread] = weakref.WeakValueDictionary()


class _AsyncCallPool:
    """The `CallPool` for an `async def __getitem__`."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._semaphore = asyncio.Semaphore(width)
        self._loop_thread: _LoopThread | None = _loop_threads.get(os.getpid()) or _LoopThread()
        _loop_threads[os.getpid()] = self._loop_thread

    def submit(self, dataset: UserDataset, index: Index) -> PendingSample:
        if self._loop_thread is None:
            raise RuntimeError("This DataLoader was closed.")
        pending: PendingSample = Promise()
        self._loop_thread.loop.call_soon_threadsafe(
            _start_task, pending, self._semaphore, dataset, index
        )
        return pending

    def close(self) -> None:
        self._loop_thread = None


def _start_task(
    pending: PendingSample, semaphore: asyncio.Semaphore, dataset: UserDataset, index: Index
) -> None:
    task = asyncio.create_task(_timed_sample(semaphore, dataset, index))
    task.add_done_callback(functools.partial(_end_task, pending))
    pending.on_cancel = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)
    if pending.done():
        task.cancel()


def _end_task(pending: PendingSample, task: asyncio.Task[TimedSample]) -> None:
    pending.on_cancel = None
    if task.cancelled():
        pending.cancel()
    elif (error := task.exception()) is not None:
        pending.set_exception(error)
    else:
        pending.set_result(task.result())


async def _timed_sample(
    semaphore: asyncio.Semaphore, dataset: UserDataset, index: Index
) -> TimedSample:
    async with semaphore:
        start = perf_counter()
        try:
            return TimedSample(await _sample(dataset, index), perf_counter() - start)
        except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop.
            raise RuntimeError(f"__getitem__ raised {error!r}") from error


async def _sample(dataset: UserDataset, index: Index) -> Sample:
    kind: Any = type(dataset)
    if _is_wrapper(kind):
        if not isinstance(dataset, StackDataset):
            return await _sample(*locate(dataset, index))
        return stacked_sample(dataset, [await _sample(part, index) for part in children(dataset)])
    sample = dataset[index]
    return await sample if inspect.isawaitable(sample) else sample


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()
        loop.run_until_complete(_wind_down(loop))


async def _wind_down(loop: asyncio.AbstractEventLoop) -> None:
    """Cancels the tasks that are left, as `asyncio.run` does at its end."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await loop.shutdown_asyncgens()
    await loop.shutdown_default_executor()


def _stop_loop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    if thread.is_alive():
        loop.call_soon_threadsafe(loop.stop)
        _join([thread])
