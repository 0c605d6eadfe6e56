"""Pickling a worker's spec for a process that is not forked.

multiprocessing's reducers keep shared tensors, locks and `Value`s shared. cloudpickle carries the
classes and functions that the worker could not import.
"""

import ast
import collections
import contextlib
import functools
import inspect
import io
import pickle
import shutil
import sys
import types
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np
import torch

from stoker import _linux, _torch
from stoker._types import Reduction, UserObject
from stoker.diagnostics.errors import add_note
from stoker.execution.protocol import WorkerSpecProtocol
from stoker.randomness import generators
from stoker.transport import local_classes
from stoker.transport.pickling import reduce_array, reduce_storage

# Each shared storage costs a descriptor, and a fork server passes at most 256.
_MAX_SHARED = 64


class PickledSpec:
    """Pickles a spec while its process is being started, which multiprocessing's reducers need.

    The bytes stay here, to be sent on the channel: multiprocessing's own pipe would block until
    each worker had started, and for ever if one died first.
    """

    def __init__(self, spec: WorkerSpecProtocol, *, imports_main: bool) -> None:
        self._spec = spec
        self._imports_main = imports_main
        self.pickled = b""

    def __reduce__(self) -> Reduction:
        file = io.BytesIO()
        # It keeps alive the tensors that a `__reduce__` makes, whose descriptors are passed later.
        pickler = SpecPickler(file, imports_main=self._imports_main)
        self._pickler = pickler
        try:
            pickler.pack(self._spec)
        except Exception as error:
            add_note(
                error,
                "The dataset, collate_fn and worker_init_fn are pickled for workers that are not "
                "forked. Open files and connections in the worker, or pass "
                "multiprocessing_context='fork'.",
            )
            raise
        self.pickled = file.getvalue()
        return type(None), ()


def unpack(pickled: bytes | bytearray, buffers: Iterable[Any] = ()) -> Any:
    """Unpickles what `SpecPickler.pack` wrote."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
    spec = unpickler.load()
    local_classes.main_process_ids.update(unpickler.load())
    return spec


class SpecPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler with multiprocessing's reducers, and cloudpickle's for what cannot be imported."""

    def __init__(self, file: io.BytesIO, *, imports_main: bool = True, **options: Any) -> None:
        self._imports_main = imports_main
        reducers = ForkingPickler(file).dispatch_table
        self.dispatch_table = collections.ChainMap(reducers, cloudpickle.Pickler.dispatch_table)
        super().__init__(file, **options)
        self._class_ids: dict[type, int] = {}
        self._shared = 0
        #: torch's spawned workers get copies of the global generators, which nothing seeds. That is
        #: followed only as long as torch could have pickled the spec.
        self._follows_torch = True

    def pack(self, spec: object) -> None:
        """Pickles the spec, and then the `id` of each class that went by value."""
        self.dump(spec)
        self.dump(self._class_ids.copy())

    def reducer_override(self, obj: UserObject) -> Reduction:
        if isinstance(obj, type | types.FunctionType):
            if obj.__module__ == "__main__" and self._is_in_workers_main(obj):
                return NotImplemented
            reduced = super().reducer_override(obj)
            if reduced is not NotImplemented:
                self._follows_torch = False
                if isinstance(obj, type):
                    self._class_ids[obj] = id(obj)
            return reduced
        if not self._follows_torch and issubclass(type(obj), generators.GENERATOR_TYPES):
            for position, each in enumerate(generators.global_objects()):
                if obj is each:
                    return _global_generator, (position,)
        if type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            return NotImplemented if self._shares(obj) else reduce_storage(obj)
        if type(obj) is np.ndarray:
            return reduce_array(obj)
        return _torch.reduce_datapipe_wrapper(obj) or NotImplemented

    def _shares(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether to share a storage, as torch does. Past the limits it is copied."""
        self._shared += 1
        return storage.is_shared() or (self._shared <= _MAX_SHARED and _fits_in_shm(storage))

    def _is_in_workers_main(self, definition: UserObject) -> bool:
        """Returns whether the worker gets this definition by importing the main script."""
        missing = _missing_from_workers_main()
        return (
            self._imports_main
            and missing is not None
            and definition.__qualname__.partition(".")[0] not in missing
            and local_classes.has_importable_name(definition)
        )


def _global_generator(position: int) -> object:
    return generators.global_objects()[position]


def _fits_in_shm(storage: torch.UntypedStorage) -> bool:
    return not _linux.IS_AVAILABLE or storage.nbytes() < _free_shm()


def _free_shm() -> int:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0


@functools.cache
def _missing_from_workers_main() -> frozenset[str] | None:
    """Returns the names bound under the main guard, or None if workers import no script."""
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", "")
    if not hasattr(main, "__file__") or module.rpartition(".")[2] == "__main__":
        return None
    names = set()
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        for statement in ast.parse(inspect.getsource(main)).body:
            if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
                for node in ast.walk(statement):
                    if isinstance(node, ast.ClassDef | ast.FunctionDef):
                        names.add(node.name)
                    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        names.add(node.id)
    return frozenset(names)
