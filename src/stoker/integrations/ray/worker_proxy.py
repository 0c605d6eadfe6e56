"""`WorkerProxy`, an actor's side of one worker process."""

import asyncio
import multiprocessing
from collections import deque

import numpy as np

from stoker._types import Indices
from stoker.execution.protocol import (
    OpaqueEpochConfig,
    OpaqueOptions,
    Result,
    Success,
    WorkerExit,
    WorkerSpecProtocol,
)
from stoker.execution.worker_handle import WorkerHandle
from stoker.forking import thread_pools
from stoker.forking.fork_safe_thread import GRACE_SECONDS
from stoker.forking.hooks import register_fork_reset
from stoker.transport import segments
from stoker.transport.messages import Payload
from stoker.transport.receiver import SpareDescriptors, SpareSegments
from stoker.transport.segments import Bytes

#: A worker's pickled answer, and its large buffers.
RawResult = tuple[bytes, list[Bytes]]
# Batches are handed on at once, so none waits in the worker's memory for long.
_PREFETCH = 8


class _RawWorkerHandle(WorkerHandle):
    """A handle that leaves the worker's results pickled, for the main process to open."""

    def _result(self, payload: Payload) -> Result:
        pickled, buffers = self.receiver.contents(payload)
        raw = bytes(pickled), [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        return Result(payload.task, self.number, Success(raw))


class WorkerProxy:
    """Forks one worker process, and drives it from the actor's event loop."""

    def __init__(
        self, worker: int, spec: WorkerSpecProtocol, spare_segments: SpareSegments
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._spare_segments = spare_segments
        self._spare_descriptors = SpareDescriptors()
        self._unanswered: deque[asyncio.Future[RawResult | WorkerExit | None]] = deque()
        self._exit: WorkerExit | None = None
        handle = _RawWorkerHandle(
            worker, spare_segments.take(worker), self._spare_descriptors, _PREFETCH
        )
        self.handle = handle
        register_fork_reset(self)
        thread_pools.libraries()
        try:
            context = multiprocessing.get_context("fork")
            named = not segments.has_memfd()
            handle.start(context, spec, named_segments=named, withdrawable=False)
        except BaseException:
            self.reset_after_fork()
            raise
        self._loop.add_reader(handle.channel.socket, self._read, False)
        if handle.channel.peer_exit is not None:
            self._loop.add_reader(handle.channel.peer_exit, self._read, True)

    def fetch(
        self, number: int, indices: Indices, options: OpaqueOptions
    ) -> asyncio.Future[RawResult | WorkerExit | None]:
        """Sends a task. The future gets its result, the worker's exit, or None on closing."""
        answer: asyncio.Future[RawResult | WorkerExit | None] = self._loop.create_future()
        if self._exit is not None:
            answer.set_result(self._exit)
            return answer
        self._unanswered.append(answer)
        self.handle.send_task(number, indices, options)
        self._flush()
        return answer

    def next_epoch(self, epoch_config: OpaqueEpochConfig) -> None:
        if self._exit is None:
            self.handle.next_epoch(epoch_config)
            self._flush()

    async def close(self) -> None:
        self._stop_listening(None)
        self.handle.channel.hang_up()
        await asyncio.to_thread(self.handle.reap, GRACE_SECONDS)
        self.handle.forget_process()
        self._spare_segments.put(self.handle.number, self.handle.receiver.retire())
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        self.handle.receiver.retire()
        self.handle.close()
        self.handle.untrack()
        self._spare_descriptors.close()

    def _flush(self) -> None:
        self.handle.flush()
        if self.handle.channel.backlog:
            self._loop.add_writer(self.handle.channel.socket, self._flush)
        else:
            self._loop.remove_writer(self.handle.channel.socket)

    def _read(self, exited: bool) -> None:
        events: list[Result | WorkerExit] = []
        try:
            self.handle.read(events, exited=exited)
        except Exception as error:  # The event loop would only log it, and the loader would wait.
            events.append(
                WorkerExit(
                    self.handle.status(),
                    None,
                    node_loss=f"its batch could not be received: {error}",
                )
            )
        for event in events:
            if isinstance(event, WorkerExit):
                self._stop_listening(event)
            else:
                assert isinstance(event.outcome, Success)
                self._unanswered.popleft().set_result(event.outcome.batch)

    def _stop_listening(self, worker_exit: WorkerExit | None) -> None:
        channel = self.handle.channel
        self._exit = worker_exit
        self._loop.remove_writer(channel.socket)
        self._loop.remove_reader(channel.socket)
        if channel.peer_exit is not None:
            self._loop.remove_reader(channel.peer_exit)
        while self._unanswered:
            self._unanswered.popleft().set_result(worker_exit)
