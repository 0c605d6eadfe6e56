"""The actor. It hosts one worker of each loader that uses it, and more after a node is lost."""

import asyncio
import contextlib
import functools
import importlib.metadata
import os
import pickle
import socket
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import ray

from stoker.diagnostics.errors import add_note
from stoker.execution.os_limits import private_memory
from stoker.execution.protocol import WorkerExit, WorkerStatus
from stoker.integrations.ray import serialized_job
from stoker.integrations.ray.serialized_job import DatasetPayload, LoadedPayload, WorkerEnvironment
from stoker.integrations.ray.worker_proxy import RawResult, WorkerProxy
from stoker.transport.receiver import SpareSegments
from stoker.transport.remote_errors import RemoteError

# Those whose versions decide a sample's bits.
_PACKAGES = ("stoker", "torch", "torchvision", "numpy", "pillow")


@dataclass
class NodeInfo:
    where: str
    pid: int
    versions: dict[str, str]


@functools.cache  # An actor is greeted at every epoch's start.
def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            # A node with no GPU may well have another build of torch.
            found[package] = importlib.metadata.version(package).partition("+")[0]
    return found


@dataclass
class _HostedWorker:
    """One worker. Ray may begin calls in any order, so those for a worker are numbered."""

    relay: WorkerProxy | None = None
    #: The answer to every task, if it could not be started.
    refusal: RawResult | None = None
    turn: int = 0
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)

    @contextlib.asynccontextmanager
    async def in_turn(self, turn: int) -> AsyncIterator[None]:
        async with self.changed:
            await self.changed.wait_for(lambda: self.turn == turn)
            try:
                yield
            finally:
                self.turn += 1
                self.changed.notify_all()


class WorkerActor:
    def __init__(self) -> None:
        self._guests: defaultdict[int, _HostedWorker] = defaultdict(_HostedWorker)
        self._unpacked: dict[int, LoadedPayload] = {}
        self._spare_segments, self._group = SpareSegments(), ray.util.get_current_placement_group()

    async def greet(self) -> NodeInfo:
        node = ray.get_runtime_context().get_node_id()[:8]
        return NodeInfo(f" on Ray node {node} ({socket.gethostname()})", os.getpid(), versions())

    async def never(self) -> None:
        await asyncio.Event().wait()

    async def free_after(self, trainers: list[Any]) -> None:
        """Given the trainer's reference to `never`, which fails when the trainer dies.

        Ray keeps a placement group to the end of the job, even if a task or an actor made it. So a
        host is detached, to outlive such a trainer and give its own back.
        """
        with contextlib.suppress(ray.exceptions.RayError):
            await trainers[0]
        ray.util.remove_placement_group(self._group)

    async def start(
        self, key: int, turn: int, worker: int, bulk: DatasetPayload, papers: WorkerEnvironment
    ) -> None:
        async with (guest := self._guests[key]).in_turn(turn):
            try:
                guest.relay = WorkerProxy(
                    worker, await self._job(bulk, papers), self._spare_segments
                )
            except Exception as error:
                add_note(
                    error,
                    "The worker could not be started. Each node must be able to import the "
                    "dataset's modules: install them, or name them in Ray's runtime_env.",
                )
                guest.refusal = pickle.dumps((RemoteError.capture(error, worker), None)), []

    async def fetch(self, key: int, turn: int, *order: Any) -> RawResult | WorkerExit | None:
        async with (guest := self._guests[key]).in_turn(turn):
            if guest.relay is None:
                return guest.refusal
            answer = guest.relay.fetch(*order)
        return await answer

    async def next_epoch(self, key: int, turn: int, briefing: Any) -> None:
        async with (guest := self._guests[key]).in_turn(turn):
            if guest.relay is not None:
                guest.relay.next_epoch(briefing)

    async def stop(self, key: int, turn: int) -> None:
        async with (guest := self._guests[key]).in_turn(turn):
            del self._guests[key]
            if guest.relay is not None:
                await guest.relay.close()

    async def look(self, key: int) -> WorkerStatus | None:
        return None if (relay := self._relay(key)) is None else relay.link.look()

    async def memory(self, key: int) -> int:
        return 0 if (relay := self._relay(key)) is None else private_memory(relay.link.pid)

    def _relay(self, key: int) -> WorkerProxy | None:
        return self._guests[key].relay if key in self._guests else None

    async def _job(self, bulk: DatasetPayload, papers: WorkerEnvironment) -> Any:
        parts = None if self._has(bulk) else await bulk.stored[0]
        # Nothing is awaited from here to the fork, so no other loader's settings come between.
        papers.settle_in()
        if parts is not None and not self._has(bulk):
            self._unpacked.pop(bulk.slot, None)
            self._unpacked[bulk.slot] = LoadedPayload(bulk.digest, parts)
        unpacked = serialized_job.remember(self._unpacked, bulk.slot, self._unpacked.pop(bulk.slot))
        return unpacked.job(papers)

    def _has(self, bulk: DatasetPayload) -> bool:
        return bulk.slot in self._unpacked and self._unpacked[bulk.slot].digest == bulk.digest
