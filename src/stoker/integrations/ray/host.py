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
from stoker.execution.host import private_memory
from stoker.execution.protocol import Death, Sighting
from stoker.integrations.ray import cargo
from stoker.integrations.ray.cargo import Cargo, Papers, Unpacked
from stoker.integrations.ray.relay import Relay, Sealed
from stoker.transport.receiver import Reserve
from stoker.transport.remote_errors import RemoteError

# Those whose versions decide a sample's bits.
_PACKAGES = ("stoker", "torch", "torchvision", "numpy", "pillow")


@dataclass
class Greeting:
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
class _Guest:
    """One worker. Ray may begin calls in any order, so those for a worker are numbered."""

    relay: Relay | None = None
    #: The answer to every task, if it could not be started.
    refusal: Sealed | None = None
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


class Host:
    def __init__(self) -> None:
        self._guests: defaultdict[int, _Guest] = defaultdict(_Guest)
        self._unpacked: dict[int, Unpacked] = {}
        self._reserve, self._group = Reserve(), ray.util.get_current_placement_group()

    async def greet(self) -> Greeting:
        node = ray.get_runtime_context().get_node_id()[:8]
        return Greeting(f" on Ray node {node} ({socket.gethostname()})", os.getpid(), versions())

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

    async def start(self, key: int, turn: int, worker: int, bulk: Cargo, papers: Papers) -> None:
        async with (guest := self._guests[key]).in_turn(turn):
            try:
                guest.relay = Relay(worker, await self._job(bulk, papers), self._reserve)
            except Exception as error:
                add_note(
                    error,
                    "The worker could not be started. Each node must be able to import the "
                    "dataset's modules: install them, or name them in Ray's runtime_env.",
                )
                guest.refusal = pickle.dumps((RemoteError.capture(error, worker), None)), []

    async def fetch(self, key: int, turn: int, *order: Any) -> Sealed | Death | None:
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

    async def look(self, key: int) -> Sighting | None:
        return None if (relay := self._relay(key)) is None else relay.link.look()

    async def memory(self, key: int) -> int:
        return 0 if (relay := self._relay(key)) is None else private_memory(relay.link.pid)

    def _relay(self, key: int) -> Relay | None:
        return self._guests[key].relay if key in self._guests else None

    async def _job(self, bulk: Cargo, papers: Papers) -> Any:
        parts = None if self._has(bulk) else await bulk.stored[0]
        # Nothing is awaited from here to the fork, so no other loader's settings come between.
        papers.settle_in()
        if parts is not None and not self._has(bulk):
            self._unpacked.pop(bulk.slot, None)
            self._unpacked[bulk.slot] = Unpacked(bulk.digest, parts)
        unpacked = cargo.remember(self._unpacked, bulk.slot, self._unpacked.pop(bulk.slot))
        return unpacked.job(papers)

    def _has(self, bulk: Cargo) -> bool:
        return bulk.slot in self._unpacked and self._unpacked[bulk.slot].digest == bulk.digest
