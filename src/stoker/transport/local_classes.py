"""Pickling the classes and functions that pickle cannot find by name: local ones, and lambdas.

A batch of a local class must arrive as the main process's own class, not as a copy. So a class
travels as the `id` that it has there, which a forked worker shares and a spawned one is told. Its
definition goes along, for a class that only the sender has.
"""

import contextlib
import gc
import pickle
import sys
import weakref
from typing import Any

import cloudpickle

from stoker._types import Reduction, UserObject

#: In a spawned worker, the classes that came by value, with their `id` in the main process.
main_process_ids: dict[type, int] = {}

# The arguments of `_find_class`.
_Reference = tuple[int | None, str, bytes | None]
_references: weakref.WeakKeyDictionary[type, _Reference] = weakref.WeakKeyDictionary()
_found: weakref.WeakValueDictionary[_Reference, type] = weakref.WeakValueDictionary()
_is_worker = False


def has_importable_name(definition: UserObject) -> bool:
    """Returns whether pickle can find a class or a function by its module and name."""
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def reduce_definition(definition: UserObject) -> Reduction:
    """Reduces a class or a function, or leaves it to pickle."""
    is_class = isinstance(definition, type)
    if not (is_class and definition in main_process_ids) and (
        definition.__module__ == "builtins" or has_importable_name(definition)
    ):
        return NotImplemented
    if not is_class:
        return pickle.loads, (cloudpickle.dumps(definition),)
    if definition not in _references:
        pickled = None
        # A closure may hold anything, and the definition is rarely needed.
        with contextlib.suppress(Exception):
            pickled = _dump_if_small(definition)
        identity = main_process_ids.get(definition) or (
            None if _is_new(definition) else id(definition)
        )
        _references[definition] = identity, definition.__name__, pickled
    return _find_class, _references[definition]


def mark_inherited() -> None:
    """Separates what a new worker has inherited from what it makes, whose `id` means nothing.

    It also keeps the collector from copying the parent's pages, and from finalising its objects.
    """
    global _is_worker
    _is_worker = True
    gc.freeze()


def _is_new(definition: type) -> bool:
    return _is_worker and any(young is definition for young in gc.get_objects())


class _SmallFile(bytearray):
    """A file in memory that refuses to grow beyond 32 KiB."""

    def write(self, chunk: bytes) -> None:
        if len(self) + memoryview(chunk).nbytes > 1 << 15:
            raise OverflowError
        self.extend(chunk)


def _dump_if_small(definition: type) -> bytes:
    cloudpickle.dump(definition, file := _SmallFile())
    return bytes(file)


def _find_class(identity: int | None, name: str, definition: bytes | None) -> type:
    key = identity, name, definition
    found = _found.get(key) or (None if identity is None else _search(identity, name))
    if found is None:
        if definition is None:
            raise pickle.UnpicklingError(
                f"class {name} exists only in the process that sent it, and its definition is too "
                "large or cannot be pickled. Define it at the top level of a module."
            )
        found = pickle.loads(definition)
    _found[key] = found
    return found


def _search(identity: int, name: str) -> type | None:
    for kind, known_id in main_process_ids.items():
        if known_id == identity:
            return kind
    seen = set()
    waiting = [object]
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if id(kind) == identity and kind.__name__ == name:
                return kind
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
    return None
