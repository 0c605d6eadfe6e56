"""`WorkerActor`, which hosts the workers on one of Ray's nodes."""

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
from stoker.execution.protocol import OpaqueEpochConfig, WorkerExit, WorkerStatus
from stoker.integrations.ray import serialized_job
from stoker.integrations.ray.serialized_job import DatasetPayload, LoadedPayload, WorkerEnvironment
from stoker.integrations.ray.worker_proxy import RawResult, WorkerProxy
from stoker.runtime.worker_spec import WorkerSpec
from stoker.transport.receiver import SpareSegments
from stoker.transport.remote_errors import RemoteError

# Those whose versions decide a sample's bits.
_PACKAGES = ("stoker", "torch", "torchvision", "numpy", "pillow")


@dataclass
class NodeInfo:
    """Where an actor is, in words, with its process and its packages' versions."""

    location: str
    pid: int
    versions: dict[str, str]


@functools.cache  # An actor is asked at every epoch's start.
def versions() -> dict[str, str]:
    """Returns the versions of the installed packages that decide a sample's bits."""
    found = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            # A node with no GPU may well have another build of torch.
            found[package] = importlib.metadata.version(package).partition("+")[0]
    return found


@dataclass
class _HostedWorker:
    """One worker on an actor. Ray may begin calls in any order, so its calls are numbered."""

    proxy: WorkerProxy | None = None
    #: The answer to every task, if it could not be started.
    start_error: RawResult | None = None
    turn: int = 0
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)

    @contextlib.asynccontextmanager
    async def in_turn(self, turn: int) -> AsyncIterator[None]:
        """Waits until the worker's earlier calls are done, and holds the later ones back."""
        async with self.changed:
            await self.changed.wait_for(lambda: self.turn == turn)
            try:
                yield
            finally:
                self.turn += 1
                self.changed.notify_all()


class WorkerActor:
    """Hosts one worker of each loader that uses it, and more after a node is lost.

    A worker is named by its `key`. The calls for it take effect in the order of their `turn`.
    """

    def __init__(self) -> None:
        self._workers: defaultdict[int, _HostedWorker] = defaultdict(_HostedWorker)
        self._payloads: dict[int, LoadedPayload] = {}
        self._spare_segments = SpareSegments()
        self._group = ray.util.get_current_placement_group()

    async def node_info(self) -> NodeInfo:
        node = ray.get_runtime_context().get_node_id()[:8]
        return NodeInfo(f" on Ray node {node} ({socket.gethostname()})", os.getpid(), versions())

    async def never(self) -> None:
        """Never returns, so its result fails only when the caller dies."""
        await asyncio.Event().wait()

    async def free_after(self, references: list[ray.ObjectRef]) -> None:
        """Frees this actor's placement group once the main process, which called `never`, has died.

        Ray keeps a placement group to the end of the job, even if a task or an actor made it. So
        this actor is detached, to outlive such a caller and give its own group back.
        """
        with contextlib.suppress(ray.exceptions.RayError):
            await references[0]
        ray.util.remove_placement_group(self._group)

    async def start(
        self,
        key: int,
        turn: int,
        worker: int,
        payload: DatasetPayload,
        environment: WorkerEnvironment,
    ) -> None:
        async with (hosted := self._workers[key]).in_turn(turn):
            try:
                hosted.proxy = WorkerProxy(
                    worker, await self._spec(payload, environment), self._spare_segments
                )
            except Exception as error:
                add_note(
                    error,
                    "The worker could not be started. Each node must be able to import the "
                    "dataset's modules: install them, or name them in Ray's runtime_env.",
                )
                hosted.start_error = pickle.dumps((RemoteError.capture(error, worker), None)), []

    async def fetch(self, key: int, turn: int, *task: Any) -> RawResult | WorkerExit | None:
        async with (hosted := self._workers[key]).in_turn(turn):
            if hosted.proxy is None:
                return hosted.start_error
            answer = hosted.proxy.fetch(*task)
        return await answer

    async def next_epoch(self, key: int, turn: int, epoch_config: OpaqueEpochConfig) -> None:
        async with (hosted := self._workers[key]).in_turn(turn):
            if hosted.proxy is not None:
                hosted.proxy.next_epoch(epoch_config)

    async def stop(self, key: int, turn: int) -> None:
        async with (hosted := self._workers[key]).in_turn(turn):
            del self._workers[key]
            if hosted.proxy is not None:
                await hosted.proxy.close()

    async def status(self, key: int) -> WorkerStatus | None:
        return None if (proxy := self._proxy(key)) is None else proxy.handle.status()

    async def memory(self, key: int) -> int:
        return 0 if (proxy := self._proxy(key)) is None else private_memory(proxy.handle.pid)

    def _proxy(self, key: int) -> WorkerProxy | None:
        return self._workers[key].proxy if key in self._workers else None

    async def _spec(self, payload: DatasetPayload, environment: WorkerEnvironment) -> WorkerSpec:
        parts = None if self._has(payload) else await payload.stored[0]
        # Nothing is awaited from here to the fork, so no other loader's settings come between.
        environment.apply()
        if parts is not None and not self._has(payload):
            self._payloads.pop(payload.slot, None)
            self._payloads[payload.slot] = LoadedPayload(payload.digest, parts)
        loaded = serialized_job.remember(
            self._payloads, payload.slot, self._payloads.pop(payload.slot)
        )
        return loaded.spec(environment)

    def _has(self, payload: DatasetPayload) -> bool:
        return (
            payload.slot in self._payloads and self._payloads[payload.slot].digest == payload.digest
        )
