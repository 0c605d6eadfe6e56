"""Worker processes.

    training process                                 worker, one of several
    submit ── indices, returned segments ──────────▶ fetch into a segment
    wait   ◀─ new segments, pickled batch ────────── pack
           ◀─ exit

Each worker has its own channel, so a death corrupts nothing that another uses. One `select`
waits on every channel and every exit. Where an exit has no descriptor, it is polled for.
"""

import math
import multiprocessing
import selectors
import time
import weakref
from multiprocessing.context import BaseContext
from typing import Any

from stoker.diagnostics.errors import IMPORT_FAILED, WorkerError, start_error
from stoker.execution import os_limits
from stoker.execution.protocol import Result, Task, WorkerExit, WorkerSpecProtocol, WorkerStatus
from stoker.execution.tokens import can_withdraw
from stoker.execution.worker_handle import WorkerHandle
from stoker.forking import thread_pools
from stoker.forking.fork_safe_thread import GRACE_SECONDS
from stoker.forking.hooks import register_fork_reset
from stoker.forking.signals import call_uninterrupted
from stoker.transport import segments
from stoker.transport.channel import POLL_INTERVAL, Selector
from stoker.transport.receiver import SpareDescriptors, SpareSegments

# Bytes of pickled job that may wait unsent while more workers are started.
_MAX_UNSENT = 256 << 20

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class ProcessExecutor:
    def __init__(
        self,
        job: WorkerSpecProtocol,
        workers: int,
        prefetch: int,
        context: BaseContext | None,
        spare_segments: SpareSegments,
        *,
        withdrawable: bool,
    ) -> None:
        self._context = context = context or multiprocessing.get_context()
        self._prefetch, self._withdrawable = prefetch, withdrawable and can_withdraw(prefetch)
        self._forked = context.get_start_method() == "fork"
        os_limits.check_capacity(workers, forked=self._forked)
        if self._forked:
            thread_pools.libraries()
        self._spare_segments = spare_segments
        self._links: list[WorkerHandle] = []
        self._selector = Selector()
        #: The links that have news, and whether their process has ended.
        self._ready: dict[WorkerHandle, bool] = {}
        self._writing: set[WorkerHandle] = set()
        self._gone: set[WorkerHandle] = set()
        #: The living workers whose exit has no descriptor.
        self._polled: set[WorkerHandle] = set()
        self._spare_descriptors = SpareDescriptors()
        self._owned = self._links, self._spare_descriptors, spare_segments if self._forked else None
        self._finalizer = weakref.finalize(self, _stop, *self._owned, GRACE_SECONDS)
        register_fork_reset(self)
        try:
            for number in range(workers):
                call_uninterrupted(self._start, number, job)
                unsent = sum(len(part) for link in self._links for part in link.channel.backlog)
                if unsent > _MAX_UNSENT:
                    self._finish_sending()
            self._finish_sending()
        except BaseException as error:
            _stop(*self._owned, grace=0)
            is_cut_off = isinstance(error, ConnectionError | EOFError)
            if is_cut_off and context.get_start_method() == "forkserver":
                raise WorkerError(f"the fork server has ended. {IMPORT_FAILED}") from error
            if isinstance(error, OSError | MemoryError | EOFError):
                raise start_error(workers, error) from error
            raise

    def submit(self, task: Task) -> None:
        link = self._links[task.worker]
        link.submit(task)
        self._watch_backlog(link)

    def withdraw(self, worker: int) -> int | None:
        return self._links[worker].withdraw()

    def next_epoch(self, briefing: Any) -> None:
        for link in self._links:
            link.next_epoch(briefing)
            self._watch_backlog(link)

    def replace(self, worker: int, job: WorkerSpecProtocol) -> None:
        try:
            call_uninterrupted(self._restart, worker, job)
        except (OSError, MemoryError, EOFError) as error:
            raise start_error(len(self._links), error) from error
        self._watch_backlog(self._links[worker])

    def look(self, worker: int) -> WorkerStatus:
        return self._links[worker].look()

    def processes(self) -> list[Any]:
        return [link.process for link in self._links]

    def memory(self) -> list[int]:
        return [
            os_limits.private_memory(link.pid) for link in self._links if link not in self._gone
        ]

    def wait(self, timeout: float | None) -> bool:
        if not self._polled:
            return self._select(timeout)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._select(min(POLL_INTERVAL, max(deadline - time.monotonic(), 0))):
            if exited := [link for link in self._polled if link.channel.has_peer_exited()]:
                self._ready.update(dict.fromkeys(exited, True))
                break
            if time.monotonic() >= deadline:
                return False
        return True

    def collect(self) -> list[Result | WorkerExit]:
        events: list[Result | WorkerExit] = []
        ready, self._ready = self._ready, {}
        for link, exited in ready.items():
            if link in self._writing:
                link.flush()
                self._watch_backlog(link)
            if not link.read(events, exited=exited):
                self._gone.add(link)
                self._writing.discard(link)
                self._polled.discard(link)
                self._selector.unregister(link.channel.socket)
                if link.channel.peer_exit is not None:
                    self._selector.unregister(link.channel.peer_exit)
        return events

    def close(self) -> None:
        _stop(*self._owned, GRACE_SECONDS)
        self._finalizer.detach()
        self._selector.close()

    def reset_after_fork(self) -> None:
        while self._links:
            link = self._links.pop()
            link.receiver.retire()
            link.close()
            link.disinherit()
        self._spare_descriptors.close()

    def _select(self, timeout: float | None) -> bool:
        events = self._selector.select(timeout)
        for key, _ in events:
            link = key.data
            self._ready[link] = self._ready.get(link, False) or key.fd == link.channel.peer_exit
        return bool(events)

    def _restart(self, worker: int, job: WorkerSpecProtocol) -> None:
        dead = self._links[worker]
        _release(dead, None)
        del self._links[worker]
        self._gone.remove(dead)
        self._start(worker, job)

    def _start(self, number: int, job: WorkerSpecProtocol) -> None:
        named = not segments.has_memfd()
        if named:
            segments.prepare_names()
        inherited = self._spare_segments.take(number) if self._forked else []
        link = WorkerHandle(number, inherited, self._spare_descriptors, self._prefetch)
        self._links.insert(number, link)
        link.start(self._context, job, named_segments=named, withdrawable=self._withdrawable)
        self._selector.register(link.channel.socket, _READ, link)
        if link.channel.peer_exit is None:
            self._polled.add(link)
        else:
            self._selector.register(link.channel.peer_exit, _READ, link)

    def _finish_sending(self) -> None:
        """Block until the jobs are with their workers, which then start while the trainer works."""
        while waiting := [link for link in self._links if link.channel.backlog]:
            with Selector() as selector:
                for link in waiting:
                    selector.register(link.channel.socket, _WRITE, link)
                for key, _ in selector.select(POLL_INTERVAL):
                    key.data.flush()
            for link in waiting:
                if link.channel.has_peer_exited():
                    link.channel.backlog.clear()

    def _watch_backlog(self, link: WorkerHandle) -> None:
        unsent = bool(link.channel.backlog)
        if unsent != (link in self._writing) and link not in self._gone:
            self._writing ^= {link}
            self._selector.modify(link.channel.socket, _READ | _WRITE if unsent else _READ, link)


def _stop(
    links: list[WorkerHandle],
    spare_descriptors: SpareDescriptors,
    spare_segments: SpareSegments | None,
    grace: float,
) -> None:
    """End the workers, killing them after `grace` seconds or an interrupt, and empty `links`."""

    def release_all() -> None:
        for link in links:
            _release(link, spare_segments)
        links.clear()
        spare_descriptors.close()

    try:
        deadline = time.monotonic() + grace
        for link in links:
            link.channel.hang_up()
        for link in links:
            link.await_exit(max(deadline - time.monotonic(), 0))
    finally:
        call_uninterrupted(release_all)


def _release(link: WorkerHandle, spare_segments: SpareSegments | None) -> None:
    """Kill a worker if it still lives, and free what the trainer holds for it. May be repeated."""
    link.reap(0)
    link.forget_process()
    unused = link.receiver.retire()
    if spare_segments is not None:
        spare_segments.put(link.number, unused)
    link.close()
