"""The executor protocol, for one set of workers on their actors."""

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
from stoker.execution.protocol import Failure, Result, Task, WorkerExit, WorkerStatus
from stoker.execution.task_queue import encode_indices
from stoker.execution.worker import read_result
from stoker.forking.fork_safe_thread import GRACE_SECONDS, ForkSafeThread
from stoker.integrations.ray import actors, main_module
from stoker.integrations.ray.actors import Actor
from stoker.integrations.ray.serialized_job import SerializedJob, WorkerEnvironment
from stoker.integrations.ray.worker_proxy import RawResult
from stoker.transport.pool import Pool
from stoker.transport.segments import Bytes

_SECONDS_TO_ANSWER = 3.0
_keys = itertools.count()


@dataclass
class _PendingTask:
    number: int
    answer: RawResult | WorkerExit | BaseException | None = None


class _Worker:
    def __init__(self, number: int, actor: Actor) -> None:
        self.number, self.actor, self.key = number, actor, next(_keys)
        #: Answers may arrive in any order, and are reported in this one.
        self.owed: deque[_PendingTask] = deque()
        self.is_dead = False
        self._turn = 0
        actor.guests += 1

    def tell(self, method: str, *arguments: Any) -> Any:
        """The actor obeys these in order."""
        reply = getattr(self.actor.handle, method).remote(self.key, self._turn, *arguments)
        self._turn += 1
        return reply

    def ask(self, method: str) -> Any:
        return getattr(self.actor.handle, method).remote(self.key)

    def out_of_sight(self) -> WorkerStatus:
        greeting, task = self.actor.greeting, self.owed[0].number if self.owed else None
        return WorkerStatus(self.number, greeting.pid, task, None, "", greeting.where)


class RemoteWorkers:
    def __init__(
        self,
        job: Any,
        packing: SerializedJob,
        places: list[Actor],
        find_place: Callable[[], Actor],
        pool: Pool,
    ) -> None:
        self._packing, self._find_place, self._pool = packing, find_place, pool
        self._session, papers = actors.session(), packing.papers(job)
        self._workers = list(itertools.starmap(_Worker, enumerate(places)))
        self._landed: deque[_Worker] = deque()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lane, self._closed = ForkSafeThread("stoker-ray"), False
        self._starts: list[concurrent.futures.Future[None]] = []
        try:
            for worker in self._workers:
                self._start(worker, papers)
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task) -> None:
        self._check_session()
        if (worker := self._workers[task.worker]).is_dead:
            return
        indices = encode_indices(task.indices, main_module.dumps)
        worker.owed.append(owed := _PendingTask(task.number))
        # Ray brings a future's value to this node as soon as it exists.
        future = worker.tell("fetch", task.number, indices, task.terms).future()
        future.add_done_callback(functools.partial(self._on_arrival, worker, owed))

    def withdraw(self, worker: int) -> int | None:
        return None  # That would take a round trip, in which the task may have been begun.

    def next_epoch(self, briefing: Any) -> None:
        self._check_session()
        self._packing.check_shared_memory()
        for worker in self._workers:
            if not worker.is_dead:
                worker.tell("next_epoch", briefing)

    def replace(self, worker: int, job: Any) -> None:
        self._check_session()
        dead = self._workers[worker]
        actor = self._find_place() if dead.actor.is_lost else dead.actor
        self._stop(dead)
        self._workers[worker] = new = _Worker(worker, actor)
        self._start(new, self._packing.papers(job))

    def wait(self, timeout: float | None) -> bool:
        while not self._bell.empty():
            self._bell.get()
        if not self._landed and not self._closed:
            self._check_session()
            self._starts = [start for start in self._starts if not start.done()]
            try:
                self._bell.get(timeout=timeout)
            except queue.Empty:
                if not (timeout and self._starts):
                    return False
                # An actor's imports and unpickling are no part of `timeout=`.
                return not concurrent.futures.wait(self._starts, actors.SECONDS_TO_START).not_done
        return True

    def collect(self) -> list[Result | WorkerExit]:
        events: list[Result | WorkerExit] = []
        while self._landed:
            worker = self._landed.popleft()
            while worker.owed and worker.owed[0].answer is not None:
                events.append(event := _read(worker))
                worker.owed.popleft()
                if isinstance(event, WorkerExit):
                    worker.is_dead = True
                    worker.owed.clear()
        return events

    def look(self, worker: int) -> WorkerStatus:
        asked = self._workers[worker]
        seen: WorkerStatus = (
            _answers([asked.ask("look")], _SECONDS_TO_ANSWER)[0] or asked.out_of_sight()
        )
        seen.where = asked.actor.greeting.where
        return seen

    def memory(self) -> list[int]:
        if self._session != actors.session():
            return []
        asked = [worker.ask("memory") for worker in self._workers if not worker.is_dead]
        return [size or 0 for size in _answers(asked, _SECONDS_TO_ANSWER)]

    def close(self) -> None:
        self._closed = True
        self._lane.close()
        self._bell.put(None)
        self._landed.clear()
        workers, self._workers = self._workers, []
        if self._session == actors.session():
            _answers([reply for reply in map(self._stop, workers) if reply], GRACE_SECONDS + 1)

    def _start(self, worker: _Worker, papers: WorkerEnvironment) -> None:
        reply = worker.tell("start", worker.number, self._packing.cargo, papers)
        self._starts.append(reply.future())

    def _stop(self, worker: _Worker) -> Any:
        worker.actor.guests -= 1
        worker.owed.clear()
        return None if worker.actor.is_lost else worker.tell("stop")

    def _check_session(self) -> None:
        if self._session != actors.session():
            raise WorkerError(
                "Ray was shut down while this loader's workers were running on it. After the "
                "loader's close(), the next epoch starts new ones."
            )

    def _on_arrival(self, worker: _Worker, owed: _PendingTask, future: Any) -> None:
        """On a thread of Ray's, which must not be held up."""
        if not self._closed:
            self._lane.submit(functools.partial(self._land, worker, owed, future))

    def _land(self, worker: _Worker, owed: _PendingTask, future: Any) -> None:
        try:
            answer = future.result()
            if type(answer) is tuple:
                answer = bytes(answer[0]), list(map(self._own_copy, answer[1]))
        except Exception as error:
            answer = error.with_traceback(None)
        owed.answer = answer
        self._landed.append(worker)
        self._bell.put(None)

    def _own_copy(self, memory: Bytes) -> Bytes:
        """The object store's memory is read-only, and too small to keep batches in."""
        lease = self._pool.lease(len(memory))
        if lease is None:
            return memory.copy()
        (copy := lease.bytes()[: len(memory)])[:] = memory
        return copy


def _read(worker: _Worker) -> Result | WorkerExit:
    owed, where = worker.owed[0], worker.actor.greeting.where
    if isinstance(answer := owed.answer, ray.exceptions.RayError):
        worker.actor.is_lost = True
        return WorkerExit(worker.out_of_sight(), None, loss=type(answer).__name__)
    if isinstance(answer, BaseException):
        raise answer
    if isinstance(answer, WorkerExit):
        answer.status.where = where
        return answer
    assert answer is not None
    result = read_result(owed.number, worker.number, _unpickle, answer)
    if type(result.outcome) is Failure:
        note = f"Worker {worker.number} is{where}."
        if isinstance(result.outcome.error, FileNotFoundError):
            note += " Every node needs the dataset's files, at the same paths."
        add_note(result.outcome.error, note)
    return result


def _unpickle(sealed: RawResult) -> Any:
    return pickle.loads(sealed[0], buffers=sealed[1])


def _answers(replies: list[Any], seconds: float) -> list[Any]:
    """None for any that is late or lost. `ray.get` could not time out on Ray's own thread."""
    futures = [reply.future() for reply in replies]
    done = concurrent.futures.wait(futures, seconds).done
    return [f.result() if f in done and f.exception() is None else None for f in futures]
