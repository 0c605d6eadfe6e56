"""`Promise`, the result of work on another thread."""

import queue
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Generic, NamedTuple, TypeVar

from stoker._types import UserObject

T = TypeVar("T")


class _Outcome(NamedTuple):
    """A value, or the error that is raised in its place."""

    value: UserObject
    error: BaseException | type[BaseException] | None


_CANCELLED = _Outcome(None, CancelledError)


class Promise(Generic[T]):
    """A `concurrent.futures.Future` without the lock that an interrupt could leave held.

    The first outcome that is set counts. An error is raised only once, and then dropped, so that
    its traceback makes no reference cycle.
    """

    __slots__ = ("_outcomes", "_wake", "on_cancel")

    def __init__(self) -> None:
        self._outcomes: list[_Outcome] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        #: Called by `cancel`, to stop work that has begun.
        self.on_cancel: Callable[[], object] | None = None

    def done(self) -> bool:
        return bool(self._outcomes)

    def set_result(self, value: T) -> None:
        self._set(_Outcome(value, None))

    def set_exception(self, error: BaseException) -> None:
        self._set(_Outcome(None, error))

    def cancel(self) -> None:
        if not self._outcomes:
            self._set(_CANCELLED)
            if (on_cancel := self.on_cancel) is not None:
                on_cancel()

    def result(self) -> T:
        """Waits for the value and returns it, or raises the error. Only one thread may wait."""
        if not self._outcomes:
            self._wake.get()
        if self._outcomes[0].error is not None:
            self._outcomes.insert(1, _CANCELLED)
            raise self._outcomes.pop(0).error  # type: ignore[misc]
        return self._outcomes[0].value  # type: ignore[no-any-return]

    def _set(self, outcome: _Outcome) -> None:
        self._outcomes.append(outcome)
        self._wake.put(None)
