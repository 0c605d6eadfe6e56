"""Pickling the main script's classes and functions by value, since no node can import them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle

from stoker.transport import local_classes


@contextlib.contextmanager
def by_value() -> Iterator[None]:
    """Has cloudpickle pickle the main script by value, also under a spawned rank's name for it."""
    main = sys.modules["__main__"]
    if main.__name__ in {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
        yield
        return
    cloudpickle.register_pickle_by_value(main)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(main)


def dumps(value: object) -> bytes:
    """Pickles a value, with the main script's definitions."""
    with by_value():
        return bytes(cloudpickle.dumps(value))


class ClassRegistry:
    """The classes that one dataset has brought to an actor by value.

    cloudpickle keeps one copy of a class in a process, and overwrites its attributes and its
    methods' globals whenever it comes again. Loaders that share an actor each need their own.
    """

    def __init__(self) -> None:
        self._tables: list[Any] = [
            cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID,
            local_classes.main_process_ids,
        ]
        self._entries: list[dict[Any, Any]] = [{}, {}]

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Uses these classes for what is unpickled in the block, and in later forks."""
        for table, entries in zip(self._tables, self._entries, strict=True):
            table.clear()
            table.update(entries)
        yield
        self._entries = list(map(dict, self._tables))
