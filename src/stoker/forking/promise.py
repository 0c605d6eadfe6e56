"""The result of work on another thread, which the training thread can wait for."""

import queue
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_CANCELLED = None, CancelledError


class Promise(Generic[T]):
    """Like `concurrent.futures.Future`, but it holds no lock that an interrupt could leave held.

    The first outcome that is set counts. An error is raised only once, and then dropped, so that
    its traceback makes no reference cycle.
    """

    __slots__ = ("_outcomes", "_wake", "on_cancel")

    def __init__(self) -> None:
        self._outcomes: list[tuple[Any, Any]] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        #: Called by `cancel`, to stop work that has begun.
        self.on_cancel: Callable[[], object] | None = None

    def done(self) -> bool:
        return bool(self._outcomes)

    def set_result(self, value: T) -> None:
        self._set((value, None))

    def set_exception(self, error: BaseException) -> None:
        self._set((None, error))

    def cancel(self) -> None:
        if not self._outcomes:
            self._set(_CANCELLED)
            if (on_cancel := self.on_cancel) is not None:
                on_cancel()

    def result(self) -> T:
        """Wait for the outcome. Only one thread may."""
        if not self._outcomes:
            self._wake.get()
        if self._outcomes[0][1] is not None:
            self._outcomes.insert(1, _CANCELLED)
            raise self._outcomes.pop(0)[1]
        return self._outcomes[0][0]  # type: ignore[no-any-return]

    def _set(self, outcome: tuple[Any, Any]) -> None:
        self._outcomes.append(outcome)
        self._wake.put(None)
