"""`RemoteWorkers`, the executor for one set of workers on their actors."""

import concurrent.futures
import functools
import itertools
import pickle
import queue
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from stoker.diagnostics.errors import WorkerError, add_note
from stoker.execution.protocol import (
    Failure,
    OpaqueEpochConfig,
    Result,
    Task,
    WorkerExit,
    WorkerSpecProtocol,
    WorkerStatus,
)
from stoker.execution.task_queue import encode_indices
from stoker.execution.worker import read_result
from stoker.forking.fork_safe_thread import GRACE_SECONDS, ForkSafeThread
from stoker.integrations.ray import actors, main_module
from stoker.integrations.ray.actors import Actor
from stoker.integrations.ray.serialized_job import SerializedJob, WorkerEnvironment
from stoker.integrations.ray.worker_proxy import RawResult
from stoker.runtime.worker_spec import WorkerSpec
from stoker.transport.pool import Pool
from stoker.transport.segments import Bytes

_SECONDS_TO_ANSWER = 3.0
_keys = itertools.count()


@dataclass
class _PendingTask:
    """A task that was sent to an actor, with its answer once that has arrived."""

    number: int
    answer: RawResult | WorkerExit | BaseException | None = None


class _Worker:
    """The main process's record of one worker on an actor."""

    def __init__(self, number: int, actor: Actor) -> None:
        self.number = number
        self.actor = actor
        self.key = next(_keys)
        #: Answers may arrive in any order, and are reported in this one.
        self.pending: deque[_PendingTask] = deque()
        self.is_dead = False
        self._turn = 0
        actor.worker_count += 1

    def call_in_order(self, method: str, *arguments: object) -> ray.ObjectRef:
        """Calls one of the actor's methods for this worker, after the calls before it."""
        reply = getattr(self.actor.handle, method).remote(self.key, self._turn, *arguments)
        self._turn += 1
        return reply

    def call(self, method: str) -> ray.ObjectRef:
        """Calls one of the actor's methods for this worker at once."""
        return getattr(self.actor.handle, method).remote(self.key)

    def assumed_status(self) -> WorkerStatus:
        """Returns what the worker is presumably doing, when its actor does not answer."""
        node = self.actor.node
        task = self.pending[0].number if self.pending else None
        return WorkerStatus(self.number, node.pid, task, None, "", node.location)


class RemoteWorkers:
    """The `Executor` for workers on Ray."""

    def __init__(
        self,
        spec: WorkerSpec,
        serialized: SerializedJob,
        assigned: list[Actor],
        find_actor: Callable[[], Actor],
        pool: Pool,
    ) -> None:
        self._serialized = serialized
        self._find_actor = find_actor
        self._pool = pool
        self._session = actors.session()
        environment = serialized.environment(spec)
        self._workers = list(itertools.starmap(_Worker, enumerate(assigned)))
        self._answered: deque[_Worker] = deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = ForkSafeThread("stoker-ray")
        self._closed = False
        self._starts: list[concurrent.futures.Future[None]] = []
        try:
            for worker in self._workers:
                self._start(worker, environment)
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task) -> None:
        self._check_session()
        if (worker := self._workers[task.worker]).is_dead:
            return
        indices = encode_indices(task.indices, main_module.dumps)
        pending = _PendingTask(task.number)
        worker.pending.append(pending)
        # Ray brings a future's value to this node as soon as it exists.
        future = worker.call_in_order("fetch", task.number, indices, task.options).future()
        future.add_done_callback(functools.partial(self._on_arrival, worker, pending))

    def withdraw(self, worker: int) -> int | None:
        return None  # That would take a round trip, in which the task may have been begun.

    def next_epoch(self, epoch_config: OpaqueEpochConfig) -> None:
        self._check_session()
        self._serialized.check_shared_memory()
        for worker in self._workers:
            if not worker.is_dead:
                worker.call_in_order("next_epoch", epoch_config)

    def replace(self, worker: int, spec: WorkerSpecProtocol) -> None:
        assert isinstance(spec, WorkerSpec)
        self._check_session()
        dead = self._workers[worker]
        actor = self._find_actor() if dead.actor.is_lost else dead.actor
        self._stop(dead)
        new = _Worker(worker, actor)
        self._workers[worker] = new
        self._start(new, self._serialized.environment(spec))

    def wait(self, timeout: float | None) -> bool:
        while not self._wakeups.empty():
            self._wakeups.get()
        if not self._answered and not self._closed:
            self._check_session()
            self._starts = [start for start in self._starts if not start.done()]
            try:
                self._wakeups.get(timeout=timeout)
            except queue.Empty:
                if not (timeout and self._starts):
                    return False
                # An actor's imports and unpickling are no part of `timeout=`.
                return not concurrent.futures.wait(self._starts, actors.SECONDS_TO_START).not_done
        return True

    def collect(self) -> list[Result | WorkerExit]:
        events: list[Result | WorkerExit] = []
        while self._answered:
            worker = self._answered.popleft()
            while worker.pending and worker.pending[0].answer is not None:
                events.append(event := _read(worker))
                worker.pending.popleft()
                if isinstance(event, WorkerExit):
                    worker.is_dead = True
                    worker.pending.clear()
        return events

    def status(self, worker: int) -> WorkerStatus:
        chosen = self._workers[worker]
        status: WorkerStatus = (
            _answers([chosen.call("status")], _SECONDS_TO_ANSWER)[0] or chosen.assumed_status()
        )
        status.location = chosen.actor.node.location
        return status

    def memory(self) -> list[int]:
        if self._session != actors.session():
            return []
        chosen = [worker.call("memory") for worker in self._workers if not worker.is_dead]
        return [size or 0 for size in _answers(chosen, _SECONDS_TO_ANSWER)]

    def close(self) -> None:
        self._closed = True
        self._thread.close()
        self._wakeups.put(None)
        self._answered.clear()
        workers = self._workers
        self._workers = []
        if self._session == actors.session():
            _answers([reply for reply in map(self._stop, workers) if reply], GRACE_SECONDS + 1)

    def _start(self, worker: _Worker, environment: WorkerEnvironment) -> None:
        reply = worker.call_in_order("start", worker.number, self._serialized.payload, environment)
        self._starts.append(reply.future())

    def _stop(self, worker: _Worker) -> ray.ObjectRef | None:
        worker.actor.worker_count -= 1
        worker.pending.clear()
        return None if worker.actor.is_lost else worker.call_in_order("stop")

    def _check_session(self) -> None:
        if self._session != actors.session():
            raise WorkerError(
                "Ray was shut down while this loader's workers were running on it. After the "
                "loader's close(), the next epoch starts new ones."
            )

    def _on_arrival(
        self, worker: _Worker, pending: _PendingTask, future: concurrent.futures.Future[Any]
    ) -> None:
        """Passes an answer on from a thread of Ray's, which must not be held up."""
        if not self._closed:
            self._thread.submit(functools.partial(self._store_answer, worker, pending, future))

    def _store_answer(
        self, worker: _Worker, pending: _PendingTask, future: concurrent.futures.Future[Any]
    ) -> None:
        try:
            answer = future.result()
            if type(answer) is tuple:
                pickled, buffers = answer
                answer = pickled, list(map(self._own_copy, buffers))
        except Exception as error:
            answer = error.with_traceback(None)
        pending.answer = answer
        self._answered.append(worker)
        self._wakeups.put(None)

    def _own_copy(self, memory: Bytes) -> Bytes:
        """Copies a buffer out of the object store, which is read-only and too small to keep it."""
        lease = self._pool.lease(len(memory))
        if lease is None:
            return memory.copy()
        (copy := lease.bytes()[: len(memory)])[:] = memory
        return copy


def _read(worker: _Worker) -> Result | WorkerExit:
    pending = worker.pending[0]
    location = worker.actor.node.location
    if isinstance(answer := pending.answer, ray.exceptions.RayError):
        worker.actor.is_lost = True
        return WorkerExit(worker.assumed_status(), None, node_loss=type(answer).__name__)
    if isinstance(answer, BaseException):
        raise answer
    if isinstance(answer, WorkerExit):
        answer.status.location = location
        return answer
    assert answer is not None
    result = read_result(pending.number, worker.number, _unpickle, answer)
    if type(result.outcome) is Failure:
        note = f"Worker {worker.number} is{location}."
        if isinstance(result.outcome.error, FileNotFoundError):
            note += " Every node needs the dataset's files, at the same paths."
        add_note(result.outcome.error, note)
    return result


def _unpickle(raw: RawResult) -> object:
    pickled, buffers = raw
    return pickle.loads(pickled, buffers=buffers)


def _answers(replies: list[ray.ObjectRef], seconds: float) -> list[Any]:
    """Returns the replies' values, with None for any that is late or lost."""
    futures = [reply.future() for reply in replies]
    done = concurrent.futures.wait(futures, seconds).done
    return [f.result() if f in done and f.exception() is None else None for f in futures]
