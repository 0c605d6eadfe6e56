"""A `WorkerSpec` on its way to other machines: the dataset once, and the rest in each epoch."""

import contextlib
import dataclasses
import hashlib
import io
import os
import pickle
import sys
import sysconfig
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import ray
import torch
import torch.distributed as dist

from stoker import _torch
from stoker._types import Reduction, UserObject
from stoker.diagnostics.errors import add_note
from stoker.execution import spawn_pickling
from stoker.integrations.ray import main_module
from stoker.planning.planner import Planner
from stoker.runtime.torch_modes import TorchModes
from stoker.runtime.worker_spec import WorkerSpec
from stoker.transport.segments import Bytes, View

T = TypeVar("T")

# The environment variables by which streams split themselves among the ranks.
_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass
class DatasetPayload:
    """The dataset, `collate_fn` and `worker_init_fn`, pickled together in the object store."""

    #: The same for each epoch of one dataset, whose earlier payload is then not needed any more.
    slot: int
    digest: bytes
    #: In a list, or Ray would fetch it for an actor that has it.
    stored: list[ray.ObjectRef]


@dataclass
class WorkerEnvironment:
    """All that a worker needs beside the `DatasetPayload`."""

    #: Pickled, less what the payload has. A worker's state in it may hold the user's objects.
    spec: bytes
    has_plan: bool
    folder: str
    #: The entries of `sys.path` before the standard library, and the rest.
    import_path: tuple[list[str], list[str]]
    variables: dict[str, str]

    def apply(self) -> None:
        """Makes this process like the main one, as far as that makes sense on another machine."""
        os.environ.update(self.variables)
        (early, late) = self.import_path
        (own_early, own_late) = _import_path()
        from_ray = [each for each in own_early if each not in early]  # A runtime_env comes first.
        sys.path[:] = dict.fromkeys(from_ray + early + own_late + late)
        with contextlib.suppress(OSError):
            os.chdir(self.folder)


class SerializedJob:
    """One set of workers' spec, pickled as it was when they started."""

    def __init__(self, spec: WorkerSpec, known: dict[int, DatasetPayload]) -> None:
        """`known` has the payloads that are in the object store already, and is updated."""
        file = io.BytesIO()
        buffers = list[pickle.PickleBuffer]()
        pickler = _PayloadPickler(file, buffer_callback=buffers.append)
        try:
            pickler.pack((spec.fetch_spec, spec.worker_init_fn, dict(_torch.collate_fn_map)))
        except Exception as error:
            add_note(
                error,
                "The dataset, collate_fn and worker_init_fn are pickled for workers on Ray. Open "
                "files and connections in the worker, and share no memory or locks with it.",
            )
            raise
        parts = [
            np.frombuffer(part, np.uint8)
            for part in (file.getbuffer(), *(b.raw() for b in buffers))
        ]
        slot = id(spec.fetch_spec.dataset)
        digest = _digest(parts)
        if (payload := known.pop(slot, None)) is None or payload.digest != digest:
            payload = DatasetPayload(slot, digest, [ray.put(parts)])
        self.payload = remember(known, slot, payload)
        self._shared = pickler.shared
        self._modes = _SentModes(*spec.rank_and_world)
        self._shared_digest = self._digest_shared()
        rank, world = spec.rank_and_world
        self._variables = {"RANK": str(rank), "WORLD_SIZE": str(world)} if world > 1 else {}
        self._variables |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}

    def environment(self, spec: WorkerSpec) -> WorkerEnvironment:
        """Returns what a worker needs beside the payload, to begin as `spec` says."""
        bulk: dict[str, Any] = dict.fromkeys(("fetch_spec", "worker_init_fn", "planner"))
        _PayloadPickler(file := io.BytesIO()).pack(
            dataclasses.replace(spec, torch_modes=self._modes, **bulk)
        )
        has_plan = spec.planner is not None
        return WorkerEnvironment(
            file.getvalue(), has_plan, os.getcwd(), _import_path(), self._variables
        )

    def check_shared_memory(self) -> None:
        """Raises if a shared tensor has changed, of which the workers have only a copy."""
        if self._digest_shared() != self._shared_digest:
            raise RuntimeError(
                "A tensor in shared memory that the dataset holds has changed, and persistent "
                "workers on Ray have only a copy of it. Pass persistent_workers=False: the actors "
                "stay between epochs all the same."
            )

    def _digest_shared(self) -> bytes:
        return _digest(
            [View(s.data_ptr(), s.nbytes(), s).bytes() for s in self._shared if s.nbytes()]
        )


class LoadedPayload:
    """A `DatasetPayload` that an actor has unpickled."""

    def __init__(self, digest: bytes, parts: list[Bytes]) -> None:
        self.digest = digest
        self._planner = Planner()
        self._classes = main_module.ClassRegistry()
        with self._classes.in_force():
            # The object store's memory is read-only, and a dataset may write to its arrays.
            unpacked = spawn_pickling.unpack(parts[0].tobytes(), map(_own_copy, parts[1:]))
        self._fetch_spec, self._worker_init_fn, self._collators = unpacked

    def spec(self, environment: WorkerEnvironment) -> WorkerSpec:
        """Returns the whole spec for a worker that is about to be forked."""
        with self._classes.in_force():
            light: WorkerSpec = spawn_pickling.unpack(environment.spec)
        _torch.collate_fn_map.clear()
        _torch.collate_fn_map.update(self._collators)
        planner = self._planner if environment.has_plan else None
        if planner is not None:
            # Or each worker would check the plan and load its kernels. It reports any error.
            with contextlib.suppress(Exception):
                planner.plan(self._fetch_spec, None)
        bulk = {"fetch_spec": self._fetch_spec, "worker_init_fn": self._worker_init_fn}
        return dataclasses.replace(light, planner=planner, **bulk)


def remember(slots: dict[int, T], slot: int, payload: T) -> T:
    """Stores and returns a payload. A few are kept, as loaders may share an executor."""
    slots[slot] = payload
    if len(slots) > 4:
        del slots[next(iter(slots))]
    return payload


class _SentModes(TorchModes):
    """The main process's modes and rank, which unlike `TorchModes` survive pickling."""

    __reduce__ = object.__reduce__

    def __init__(self, rank: int, world: int) -> None:
        super().__init__()
        self._rank_and_world = (
            (rank, world) if dist.is_available() and dist.is_initialized() else None
        )

    def restore(self) -> None:
        super().restore()
        if self._rank_and_world is not None:
            # Streams split themselves by `get_rank()`. With no backend, a collective is an error.
            dist.group.WORLD = dist.ProcessGroup(dist.HashStore(), *self._rank_and_world)  # type: ignore[attr-defined]


class _PayloadPickler(spawn_pickling.SpecPickler):
    """A pickler for other machines, which share no memory and cannot import the script."""

    def __init__(self, file: io.BytesIO, **options: Any) -> None:
        super().__init__(file, **options)
        self.shared: list[torch.UntypedStorage] = []
        self._follows_torch = False

    def pack(self, spec: object) -> None:
        with main_module.by_value():
            super().pack(spec)

    def reducer_override(self, obj: UserObject) -> Reduction:
        if isinstance(obj, ray.ObjectRef | ray.actor.ActorHandle):
            raise TypeError(
                f"the dataset holds an {type(obj).__name__} of Ray's. A worker is a forked "
                "process, as with torch's loader, and cannot call Ray."
            )
        return super().reducer_override(obj)

    def _shares(self, storage: torch.UntypedStorage) -> bool:
        if storage.is_shared():
            self.shared.append(storage)
        return False

    def _is_in_workers_main(self, definition: UserObject) -> bool:
        return False


def _import_path() -> tuple[list[str], list[str]]:
    library = sysconfig.get_path("stdlib")
    split = sys.path.index(library) if library in sys.path else 0
    return sys.path[:split], sys.path[split:]


def _digest(parts: list[Bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.data)
    return digest.digest()


def _own_copy(memory: Bytes) -> Bytes:
    copy: Bytes = torch.empty(len(memory), dtype=torch.uint8).numpy()  # Aligned as torch aligns.
    copy[:] = memory
    return copy
