"""A host's hold on one worker process, driven by the actor's event loop."""

import asyncio
import multiprocessing
from collections import deque
from typing import Any

import numpy as np

from stoker.execution.link import Link
from stoker.execution.protocol import Batch, Death, Job, Result
from stoker.forking import thread_pools
from stoker.forking.hooks import disown_in_children
from stoker.forking.lane import GRACE
from stoker.transport import segments
from stoker.transport.messages import Parcel
from stoker.transport.receiver import Headroom, Reserve

#: A worker's pickled answer, and its large buffers.
Sealed = tuple[Any, list[Any]]
# Batches are handed on at once, so none waits in the worker's memory for long.
_PREFETCH = 8


class _SealedLink(Link):
    def _result(self, parcel: Parcel) -> Result:
        pickled, buffers = self.receiver.contents(parcel)
        sealed = pickled, [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        return Result(parcel.label, self.number, Batch(sealed))


class Relay:
    def __init__(self, worker: int, job: Job, reserve: Reserve) -> None:
        self._loop, self._reserve, self._headroom = asyncio.get_running_loop(), reserve, Headroom()
        self._owed: deque[asyncio.Future[Sealed | Death | None]] = deque()
        self._death: Death | None = None
        self.link = link = _SealedLink(worker, reserve.take(worker), self._headroom, _PREFETCH)
        disown_in_children(self)
        thread_pools.libraries()
        try:
            context, named = multiprocessing.get_context("fork"), not segments.has_memfd()
            link.start(context, job, named_segments=named, withdrawable=False)
        except BaseException:
            self.disown()
            raise
        self._loop.add_reader(link.channel.socket, self._read, False)
        if link.channel.peer_exit is not None:
            self._loop.add_reader(link.channel.peer_exit, self._read, True)

    def fetch(self, number: int, indices: Any, terms: Any) -> asyncio.Future[Sealed | Death | None]:
        answer: asyncio.Future[Sealed | Death | None] = self._loop.create_future()
        if self._death is not None:
            answer.set_result(self._death)
            return answer
        self._owed.append(answer)
        self.link.order(number, indices, terms)
        self._flush()
        return answer

    def next_epoch(self, briefing: Any) -> None:
        if self._death is None:
            self.link.next_epoch(briefing)
            self._flush()

    async def close(self) -> None:
        self._stop_listening(None)
        self.link.channel.hang_up()
        await asyncio.to_thread(self.link.reap, GRACE)
        self.link.forget_process()
        self._reserve.put(self.link.number, self.link.receiver.retire())
        self.disown()

    def disown(self) -> None:
        self.link.receiver.retire()
        self.link.close()
        self.link.disinherit()
        self._headroom.close()

    def _flush(self) -> None:
        self.link.flush()
        if self.link.channel.backlog:
            self._loop.add_writer(self.link.channel.socket, self._flush)
        else:
            self._loop.remove_writer(self.link.channel.socket)

    def _read(self, exited: bool) -> None:
        news: list[Any] = []
        try:
            self.link.read(news, exited=exited)
        except Exception as error:  # The event loop would only log it, and the trainer would wait.
            news.append(
                Death(self.link.look(), None, loss=f"its batch could not be received: {error}")
            )
        for event in news:
            if isinstance(event, Death):
                self._stop_listening(event)
            else:
                self._owed.popleft().set_result(event.outcome.value)

    def _stop_listening(self, death: Death | None) -> None:
        channel, self._death = self.link.channel, death
        self._loop.remove_writer(channel.socket)
        self._loop.remove_reader(channel.socket)
        if channel.peer_exit is not None:
            self._loop.remove_reader(channel.peer_exit)
        while self._owed:
            self._owed.popleft().set_result(death)
