"""Worker processes.

    training process                                 worker, one of several
    submit ── indices, returned segments ──────────▶ fetch into a segment
    wait   ◀─ new segments, pickled batch ────────── pack
           ◀─ exit

Each worker has its own channel, so a death corrupts nothing that another uses. One `select`
waits on every channel and every exit.
"""

import multiprocessing
import selectors
import time
from multiprocessing.context import BaseContext
from typing import Any

from stoker.diagnostics.errors import start_error
from stoker.execution import host
from stoker.execution.link import Link
from stoker.execution.protocol import Death, Job, Result, Sighting, Task
from stoker.execution.tokens import can_withdraw
from stoker.forking import thread_pools
from stoker.forking.hooks import disown_in_children
from stoker.forking.lane import GRACE
from stoker.transport import segments
from stoker.transport.channel import Selector
from stoker.transport.receiver import Headroom, Reserve

# Bytes of pickled job that may wait unsent while more workers are started.
_MOST_UNSENT = 256 << 20

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class ProcessExecutor:
    def __init__(
        self,
        job: Job,
        workers: int,
        prefetch: int,
        context: BaseContext | None,
        reserve: Reserve,
        *,
        withdrawable: bool,
    ) -> None:
        self._context = context = context or multiprocessing.get_context()
        self._prefetch, self._withdrawable = prefetch, withdrawable and can_withdraw(prefetch)
        self._forked = context.get_start_method() == "fork"
        host.check_capacity(workers, forked=self._forked)
        if self._forked:
            thread_pools.libraries()
        self._reserve = reserve
        self._links: list[Link] = []
        self._selector = Selector()
        #: The links that have news, and whether their process has ended.
        self._ready: dict[Link, bool] = {}
        self._writing: set[Link] = set()
        self._gone: set[Link] = set()
        self._headroom = Headroom()
        disown_in_children(self)
        try:
            for number in range(workers):
                self._start(number, job)
                unsent = sum(len(part) for link in self._links for part in link.channel.backlog)
                if unsent > _MOST_UNSENT:
                    self._finish_sending()
            self._finish_sending()
        except BaseException as error:
            self._stop(grace=0)
            if isinstance(error, OSError | MemoryError | EOFError):
                raise start_error(workers, error) from error
            raise

    def submit(self, task: Task) -> None:
        link = self._links[task.worker]
        link.submit(task)
        self._watch_backlog(link)

    def withdraw(self, worker: int) -> int | None:
        tokens = self._links[worker].tokens
        return None if tokens is None else tokens.withdraw()

    def next_epoch(self, briefing: Any) -> None:
        for link in self._links:
            link.next_epoch(briefing)
            self._watch_backlog(link)

    def replace(self, worker: int, job: Job) -> None:
        dead = self._links.pop(worker)
        self._gone.remove(dead)
        dead.forget_process()
        dead.receiver.retire()
        dead.close()
        try:
            self._start(worker, job)
        except (OSError, MemoryError, EOFError) as error:
            raise start_error(len(self._links), error) from error
        self._watch_backlog(self._links[worker])

    def look(self, worker: int) -> Sighting:
        return self._links[worker].look()

    def memory(self) -> list[int]:
        return [host.private_memory(link.pid) for link in self._links if link not in self._gone]

    def wait(self, timeout: float | None) -> bool:
        events = self._selector.select(timeout)
        for key, _ in events:
            link = key.data
            self._ready[link] = self._ready.get(link, False) or key.fd == link.channel.peer_exit
        return bool(events)

    def collect(self) -> list[Result | Death]:
        news: list[Result | Death] = []
        ready, self._ready = self._ready, {}
        for link, exited in ready.items():
            if link in self._writing:
                link.flush()
                self._watch_backlog(link)
            if not link.read(news, exited=exited):
                self._gone.add(link)
                self._writing.discard(link)
                self._selector.unregister(link.channel.socket)
                if link.channel.peer_exit is not None:
                    self._selector.unregister(link.channel.peer_exit)
        return news

    def close(self) -> None:
        self._stop(GRACE)

    def disown(self) -> None:
        links, self._links = self._links, []
        for link in links:
            link.receiver.retire()
            link.close()
            link.disinherit()
        self._headroom.close()

    def _start(self, number: int, job: Job) -> None:
        named = not segments.has_memfd()
        if named:
            segments.prepare_names()
        inherited = self._reserve.take(number) if self._forked else []
        link = Link(number, inherited, self._headroom, self._prefetch)
        self._links.insert(number, link)
        link.start(self._context, job, named_segments=named, withdrawable=self._withdrawable)
        self._selector.register(link.channel.socket, _READ, link)
        if link.channel.peer_exit is not None:
            self._selector.register(link.channel.peer_exit, _READ, link)

    def _finish_sending(self) -> None:
        """Block until the jobs are with their workers, which then start while the trainer works."""
        while waiting := [link for link in self._links if link.channel.backlog]:
            with Selector() as selector:
                for link in waiting:
                    selector.register(link.channel.socket, _WRITE, link)
                for key, _ in selector.select():
                    key.data.flush()

    def _watch_backlog(self, link: Link) -> None:
        unsent = bool(link.channel.backlog)
        if unsent != (link in self._writing) and link not in self._gone:
            self._writing ^= {link}
            self._selector.modify(link.channel.socket, _READ | _WRITE if unsent else _READ, link)

    def _stop(self, grace: float) -> None:
        links = self._links
        deadline = time.monotonic() + grace
        for link in links:
            link.channel.hang_up()
        try:
            for link in links:
                link.reap(max(deadline - time.monotonic(), 0))
        finally:
            for link in links:
                link.reap(0)
                link.forget_process()
                if self._forked:
                    self._reserve.put(link.number, link.receiver.retire())
            self.disown()
            self._selector.close()
