"""A host's hold on one worker process, driven by the actor's event loop."""

import asyncio
import multiprocessing
from collections import deque
from typing import Any

import numpy as np

from stoker.execution.protocol import Result, Success, WorkerExit, WorkerSpecProtocol
from stoker.execution.worker_handle import WorkerHandle
from stoker.forking import thread_pools
from stoker.forking.fork_safe_thread import GRACE_SECONDS
from stoker.forking.hooks import register_fork_reset
from stoker.transport import segments
from stoker.transport.messages import Payload
from stoker.transport.receiver import SpareDescriptors, SpareSegments

#: A worker's pickled answer, and its large buffers.
RawResult = tuple[Any, list[Any]]
# Batches are handed on at once, so none waits in the worker's memory for long.
_PREFETCH = 8


class _RawWorkerHandle(WorkerHandle):
    def _result(self, payload: Payload) -> Result:
        pickled, buffers = self.receiver.contents(payload)
        sealed = pickled, [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        return Result(payload.label, self.number, Success(sealed))


class WorkerProxy:
    def __init__(self, worker: int, job: WorkerSpecProtocol, spare_segments: SpareSegments) -> None:
        self._loop, self._spare_segments, self._spare_descriptors = (
            asyncio.get_running_loop(),
            spare_segments,
            SpareDescriptors(),
        )
        self._owed: deque[asyncio.Future[RawResult | WorkerExit | None]] = deque()
        self._death: WorkerExit | None = None
        self.link = link = _RawWorkerHandle(
            worker, spare_segments.take(worker), self._spare_descriptors, _PREFETCH
        )
        register_fork_reset(self)
        thread_pools.libraries()
        try:
            context, named = multiprocessing.get_context("fork"), not segments.has_memfd()
            link.start(context, job, named_segments=named, withdrawable=False)
        except BaseException:
            self.reset_after_fork()
            raise
        self._loop.add_reader(link.channel.socket, self._read, False)
        if link.channel.peer_exit is not None:
            self._loop.add_reader(link.channel.peer_exit, self._read, True)

    def fetch(
        self, number: int, indices: Any, terms: Any
    ) -> asyncio.Future[RawResult | WorkerExit | None]:
        answer: asyncio.Future[RawResult | WorkerExit | None] = self._loop.create_future()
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
        await asyncio.to_thread(self.link.reap, GRACE_SECONDS)
        self.link.forget_process()
        self._spare_segments.put(self.link.number, self.link.receiver.retire())
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        self.link.receiver.retire()
        self.link.close()
        self.link.disinherit()
        self._spare_descriptors.close()

    def _flush(self) -> None:
        self.link.flush()
        if self.link.channel.backlog:
            self._loop.add_writer(self.link.channel.socket, self._flush)
        else:
            self._loop.remove_writer(self.link.channel.socket)

    def _read(self, exited: bool) -> None:
        events: list[Any] = []
        try:
            self.link.read(events, exited=exited)
        except Exception as error:  # The event loop would only log it, and the trainer would wait.
            events.append(
                WorkerExit(self.link.look(), None, loss=f"its batch could not be received: {error}")
            )
        for event in events:
            if isinstance(event, WorkerExit):
                self._stop_listening(event)
            else:
                self._owed.popleft().set_result(event.outcome.value)

    def _stop_listening(self, death: WorkerExit | None) -> None:
        channel, self._death = self.link.channel, death
        self._loop.remove_writer(channel.socket)
        self._loop.remove_reader(channel.socket)
        if channel.peer_exit is not None:
            self._loop.remove_reader(channel.peer_exit)
        while self._owed:
            self._owed.popleft().set_result(death)
