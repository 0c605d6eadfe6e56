"""`RayExecutor`: a set of actors, kept from one epoch to the next."""

import contextlib
import functools
import numbers
import weakref
from collections.abc import Mapping
from typing import Any

import ray
from typing_extensions import Self

from stoker._types import Reduction
from stoker.diagnostics.errors import WorkerError
from stoker.execution.protocol import Executor, RemoteBackend, WorkerSpecProtocol
from stoker.forking.hooks import register_fork_reset
from stoker.integrations.ray import actors
from stoker.integrations.ray.actors import Actor, Session
from stoker.integrations.ray.serialized_job import DatasetPayload, SerializedJob
from stoker.integrations.ray.workers import RemoteWorkers
from stoker.loader.extension import global_generators
from stoker.runtime.worker_spec import WorkerSpec
from stoker.transport.pool import Pool

_inherited: list[object] = []


class RayExecutor(RemoteBackend):
    """Runs a loader's workers on Ray: the one that this process has joined, or else `ray.init()`'s.

    The actors start with the first epoch, which takes seconds. They stay until the loader or the
    executor is closed, the executor's `with` block ends, or the executor is dropped. Loaders that
    are given the same executor share them.

    Args:
        num_cpus: What Ray reserves for each worker. It may be a fraction.
        resources: Ray's custom resources for each worker, to keep them to some of the nodes.
        wait: Seconds to wait for a cluster that is too small to grow.

    Raises:
        ValueError: If an amount is not a positive number.
        WorkerError: From `iter(loader)`, if the cluster has no room for the workers.

    Example:
        >>> executor = RayExecutor(num_cpus=0.5)
        >>> DataLoader(range(8), num_workers=4, executor=executor).executor
        RayExecutor(num_cpus=0.5, resources={}, wait=0)
    """

    __module__ = "stoker.integrations.ray"
    _name = "Ray"

    def __init__(
        self, *, num_cpus: float = 1, resources: Mapping[str, float] | None = None, wait: float = 0
    ) -> None:
        self._needs = {**(resources or {}), "CPU": num_cpus}
        amounts = {f"resources[{name!r}]": v for name, v in (resources or {}).items()}
        for name, amount in (amounts | {"num_cpus": num_cpus, "wait": wait or 1}).items():
            if not isinstance(amount, numbers.Real) or not 0 < float(amount) < float("inf"):
                raise ValueError(f"{name} should be a positive number, but got {name}={amount!r}")
        self._wait = wait
        self._actor_pool = _ActorPool()
        weakref.finalize(self, self._actor_pool.stop)

    def close(self) -> None:
        """Ends the actors, and any workers on them. Another epoch would start new ones."""
        self._actor_pool.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options().items())
        return f"RayExecutor({options})"

    def __reduce__(self) -> Reduction:
        return functools.partial(type(self), **self._options()), ()

    def _options(self) -> dict[str, Any]:
        resources = self._needs.copy()
        return {"num_cpus": resources.pop("CPU"), "resources": resources, "wait": self._wait}

    def _start(self, spec: WorkerSpecProtocol, workers: int, pool: Pool) -> Executor:
        assert isinstance(spec, WorkerSpec)
        with global_generators().preserved():  # Ray draws from `random`.
            if not ray.is_initialized():
                actors.start_ray()
            self._actor_pool.check_session()
            serialized = SerializedJob(spec, self._actor_pool.payloads)
            self._ensure_actors(workers)
        running = self._actor_pool.actors
        assigned = [running[worker % len(running)] for worker in range(workers)]
        return RemoteWorkers(
            spec, serialized, assigned, functools.partial(self._find_actor, workers), pool
        )

    def _release(self) -> None:
        if not any(actor.worker_count for actor in self._actor_pool.actors):
            self.close()

    def _ensure_actors(self, workers: int) -> None:
        """Starts actors until each worker has one. After a loss of nodes, fewer will do."""
        pool = self._actor_pool
        pool.drop_lost()
        if (missing := workers - len(pool.actors)) <= 0:
            return
        if workers > pool.peak:
            pool.actors += actors.start(missing, self._needs, self._wait)
            pool.peak = workers
            return
        missing = min(missing, actors.capacity(self._needs, ray.available_resources()))
        if not pool.actors:
            try:
                pool.actors += actors.start(max(missing, 1), self._needs, self._wait)
            except WorkerError as error:
                raise WorkerError(
                    "Every Ray actor that the workers ran on was lost, perhaps with its node, and "
                    f"no other can take over: {error}"
                ) from None
        elif missing:
            with contextlib.suppress(WorkerError):
                pool.actors += actors.start(missing, self._needs, 0)

    def _find_actor(self, workers: int) -> Actor:
        """Returns the actor for one of `workers` workers, whose own actor is lost."""
        with global_generators().preserved():
            self._actor_pool.check_session()
            self._ensure_actors(workers)
        return min(self._actor_pool.actors, key=lambda actor: actor.worker_count)


class _ActorPool:
    """The actors and the stored datasets that an executor has in one Ray session."""

    actors: list[Actor]
    payloads: dict[int, DatasetPayload]
    #: The most actors that there have been at once. Up to that, a loader makes do with fewer.
    peak: int
    _session: Session | None

    def __init__(self) -> None:
        self._forget()
        register_fork_reset(self)

    def check_session(self) -> None:
        if self._session != (current := actors.session()):
            self._forget()
            self._session = current

    def drop_lost(self) -> None:
        actors.mark_lost([actor for actor in self.actors if not actor.is_lost])
        actors.stop([actor for actor in self.actors if actor.is_lost])
        self.actors = [actor for actor in self.actors if not actor.is_lost]

    def stop(self) -> None:
        if self.actors and self._session == actors.session():
            actors.stop(self.actors)
        self._forget()

    def reset_after_fork(self) -> None:
        # To drop Ray's handles in a forked child would write to the parent's connections.
        _inherited.append((self.actors, self.payloads))
        self._forget()

    def _forget(self) -> None:
        self.actors = []
        self.payloads = {}
        self.peak = 0
        self._session = None
