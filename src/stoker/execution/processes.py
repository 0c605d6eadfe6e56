"""`ProcessExecutor`, which runs tasks in worker processes on this machine.

    main process                                     worker, one of several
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
from multiprocessing.process import BaseProcess

from stoker.diagnostics.errors import IMPORT_FAILED, WorkerError, start_error
from stoker.execution import os_limits
from stoker.execution.protocol import (
    OpaqueEpochConfig,
    Result,
    Task,
    WorkerExit,
    WorkerSpecProtocol,
    WorkerStatus,
)
from stoker.execution.tokens import can_withdraw
from stoker.execution.worker_handle import WorkerHandle
from stoker.forking import thread_pools
from stoker.forking.fork_safe_thread import GRACE_SECONDS
from stoker.forking.hooks import register_fork_reset
from stoker.forking.signals import call_uninterrupted
from stoker.transport import segments
from stoker.transport.channel import POLL_INTERVAL, Selector
from stoker.transport.receiver import SpareDescriptors, SpareSegments

# Bytes of pickled specs that may wait unsent while more workers are started.
_MAX_UNSENT = 256 << 20

_READ = selectors.EVENT_READ
_WRITE = selectors.EVENT_WRITE


class ProcessExecutor:
    """The `Executor` for local worker processes, which it starts at once."""

    def __init__(
        self,
        spec: WorkerSpecProtocol,
        workers: int,
        prefetch: int,
        context: BaseContext | None,
        spare_segments: SpareSegments,
        *,
        withdrawable: bool,
    ) -> None:
        context = context or multiprocessing.get_context()
        self._context = context
        self._prefetch = prefetch
        self._withdrawable = withdrawable and can_withdraw(prefetch)
        self._forked = context.get_start_method() == "fork"
        os_limits.check_capacity(workers, forked=self._forked)
        if self._forked:
            thread_pools.libraries()
        self._spare_segments = spare_segments
        self._handles: list[WorkerHandle] = []
        self._selector = Selector()
        #: The workers that have something to read, and whether their process has ended.
        self._ready: dict[WorkerHandle, bool] = {}
        self._writing: set[WorkerHandle] = set()
        self._gone: set[WorkerHandle] = set()
        #: The living workers whose exit has no descriptor.
        self._polled: set[WorkerHandle] = set()
        self._spare_descriptors = SpareDescriptors()
        self._owned = (
            self._handles,
            self._spare_descriptors,
            spare_segments if self._forked else None,
        )
        self._finalizer = weakref.finalize(self, _stop, *self._owned, GRACE_SECONDS)
        register_fork_reset(self)
        try:
            for number in range(workers):
                call_uninterrupted(self._start, number, spec)
                unsent = sum(
                    len(part) for handle in self._handles for part in handle.channel.backlog
                )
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
        handle = self._handles[task.worker]
        handle.submit(task)
        self._watch_backlog(handle)

    def withdraw(self, worker: int) -> int | None:
        return self._handles[worker].withdraw()

    def next_epoch(self, epoch_config: OpaqueEpochConfig) -> None:
        for handle in self._handles:
            handle.next_epoch(epoch_config)
            self._watch_backlog(handle)

    def replace(self, worker: int, spec: WorkerSpecProtocol) -> None:
        try:
            call_uninterrupted(self._restart, worker, spec)
        except (OSError, MemoryError, EOFError) as error:
            raise start_error(len(self._handles), error) from error
        self._watch_backlog(self._handles[worker])

    def status(self, worker: int) -> WorkerStatus:
        return self._handles[worker].status()

    def processes(self) -> list[BaseProcess | None]:
        """Returns the workers' `multiprocessing` processes."""
        return [handle.process for handle in self._handles]

    def memory(self) -> list[int]:
        return [
            os_limits.private_memory(handle.pid)
            for handle in self._handles
            if handle not in self._gone
        ]

    def wait(self, timeout: float | None) -> bool:
        if not self._polled:
            return self._select(timeout)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._select(min(POLL_INTERVAL, max(deadline - time.monotonic(), 0))):
            if exited := [handle for handle in self._polled if handle.channel.has_peer_exited()]:
                self._ready.update(dict.fromkeys(exited, True))
                break
            if time.monotonic() >= deadline:
                return False
        return True

    def collect(self) -> list[Result | WorkerExit]:
        events: list[Result | WorkerExit] = []
        ready = self._ready
        self._ready = {}
        for handle, exited in ready.items():
            if handle in self._writing:
                handle.flush()
                self._watch_backlog(handle)
            if not handle.read(events, exited=exited):
                self._gone.add(handle)
                self._writing.discard(handle)
                self._polled.discard(handle)
                self._selector.unregister(handle.channel.socket)
                if handle.channel.peer_exit is not None:
                    self._selector.unregister(handle.channel.peer_exit)
        return events

    def close(self) -> None:
        _stop(*self._owned, GRACE_SECONDS)
        self._finalizer.detach()
        self._selector.close()

    def reset_after_fork(self) -> None:
        while self._handles:
            handle = self._handles.pop()
            handle.receiver.retire()
            handle.close()
            handle.untrack()
        self._spare_descriptors.close()

    def _select(self, timeout: float | None) -> bool:
        events = self._selector.select(timeout)
        for key, _ in events:
            handle = key.data
            self._ready[handle] = (
                self._ready.get(handle, False) or key.fd == handle.channel.peer_exit
            )
        return bool(events)

    def _restart(self, worker: int, spec: WorkerSpecProtocol) -> None:
        dead = self._handles[worker]
        _release(dead, None)
        del self._handles[worker]
        self._gone.remove(dead)
        self._start(worker, spec)

    def _start(self, number: int, spec: WorkerSpecProtocol) -> None:
        named = not segments.has_memfd()
        if named:
            segments.prepare_names()
        inherited = self._spare_segments.take(number) if self._forked else []
        handle = WorkerHandle(number, inherited, self._spare_descriptors, self._prefetch)
        self._handles.insert(number, handle)
        handle.start(self._context, spec, named_segments=named, withdrawable=self._withdrawable)
        self._selector.register(handle.channel.socket, _READ, handle)
        if handle.channel.peer_exit is None:
            self._polled.add(handle)
        else:
            self._selector.register(handle.channel.peer_exit, _READ, handle)

    def _finish_sending(self) -> None:
        """Blocks until each worker has its spec, so that it starts while the caller works."""
        while waiting := [handle for handle in self._handles if handle.channel.backlog]:
            with Selector() as selector:
                for handle in waiting:
                    selector.register(handle.channel.socket, _WRITE, handle)
                for key, _ in selector.select(POLL_INTERVAL):
                    key.data.flush()
            for handle in waiting:
                if handle.channel.has_peer_exited():
                    handle.channel.backlog.clear()

    def _watch_backlog(self, handle: WorkerHandle) -> None:
        unsent = bool(handle.channel.backlog)
        if unsent != (handle in self._writing) and handle not in self._gone:
            self._writing ^= {handle}
            self._selector.modify(
                handle.channel.socket, _READ | _WRITE if unsent else _READ, handle
            )


def _stop(
    handles: list[WorkerHandle],
    spare_descriptors: SpareDescriptors,
    spare_segments: SpareSegments | None,
    grace: float,
) -> None:
    """Ends the workers, kills them after `grace` seconds or an interrupt, and empties `handles`."""

    def release_all() -> None:
        for handle in handles:
            _release(handle, spare_segments)
        handles.clear()
        spare_descriptors.close()

    try:
        deadline = time.monotonic() + grace
        for handle in handles:
            handle.channel.hang_up()
        for handle in handles:
            handle.await_exit(max(deadline - time.monotonic(), 0))
    finally:
        call_uninterrupted(release_all)


def _release(handle: WorkerHandle, spare_segments: SpareSegments | None) -> None:
    """Kills a worker if it still lives, and frees what is held for it. May be repeated."""
    handle.reap(0)
    handle.forget_process()
    unused = handle.receiver.retire()
    if spare_segments is not None:
        spare_segments.put(handle.number, unused)
    handle.close()
