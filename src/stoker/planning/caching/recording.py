"""The recorders of the calls in progress, and telling all of them what is read."""

import contextlib
import types
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from stoker.planning.caching.recorder import RETURN, Candidate, Recorder, Result, Saving
from stoker.planning.caching.trace import (
    ATTRIBUTE,
    CELL,
    CLASS_ATTRIBUTE,
    ITEM,
)

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

#: The recorders of the calls in progress, outermost first. A library's call begins with none.
RECORDERS: ContextVar[tuple[Recorder, ...]] = ContextVar("recorders", default=())
#: While a library runs a call that is being recorded, the open recorders.
HIDDEN: ContextVar[tuple[Recorder, ...]] = ContextVar("hidden", default=())
#: What `step` returns for a value that it has not read.
FAILED: Any = object()


def open_recorders() -> list[Recorder]:
    """Returns the recorders that still follow what happens."""
    return [recorder for recorder in RECORDERS.get() if recorder.is_open]


def is_dry_run() -> bool:
    """Returns whether the current call is made only to see what would be stored."""
    return any(recorder.is_dry_run for recorder in (*HIDDEN.get(), *RECORDERS.get()))


def leave_to_recorder(key: bytes, what: str, seconds: float, header: bytes, body: Any) -> bool:
    """Hands an entry to the recorder of a call around it, if there is one.

    That call may yet store something smaller that covers this work.
    """
    if not (recorders := [*HIDDEN.get(), *open_recorders()]):
        return False
    if not recorders[-1].is_declared:  # The whole result of a declared call is stored.
        candidate = Candidate(RETURN, Saving(seconds, len(body)), header, [body], 0)
        recorders[-1].inner.append(Result(key, what, candidate))
    return True


def watching(value: Any) -> list[Recorder]:
    """Returns the open recorders to which a value is from outside the call."""
    return [each for each in RECORDERS.get() if each.is_open and id(value) in each.numbers]


def step(owner: Any, kind: int, operand: Any) -> Any:
    """Reads a value for the recorders that watch its owner. Returns `FAILED` if it cannot."""
    if not (recorders := watching(owner)):
        return FAILED
    try:
        value = recorders[0].reader.read(owner, kind, operand)
    except Exception:
        return FAILED
    for recorder in recorders:
        recorder.note(owner, kind, operand, value)
    return value


def field(owner: Any, name: str) -> Any:
    """Reads an attribute of a method or a function."""
    step(owner, ATTRIBUTE, name)
    return getattr(owner, name)


def method_of(owner: Any, name: str, passed: int = 0) -> Any:
    """Returns what Python's syntax would call on an object, if that is a function."""
    method = step(owner, CLASS_ATTRIBUTE, (name, passed))
    return method if type(method) is types.FunctionType else None


def enclosed(function: types.FunctionType) -> list[Any]:
    """Records the closure and the defaults of a function, and returns their values."""
    found = [step(function, CELL, place) for place in range(len(function.__closure__ or ()))]
    for name in ("__defaults__", "__kwdefaults__"):
        if defaults := getattr(function, name):
            step(function, ATTRIBUTE, name)
            keys = defaults if type(defaults) is dict else range(len(defaults))
            found += [step(defaults, ITEM, key) for key in keys]
    return found


def used(value: Any) -> Any:
    """Is shown a value whose whole content matters."""
    result = value
    for recorder in watching(value):
        result = recorder.use(value)
    return result


def unknown(value: Any = None) -> Any:
    """Is called before anything that may not be repeatable."""
    for recorder in RECORDERS.get():
        if not recorder.is_declared:
            recorder.close()
    return value


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hides the recorders while a library runs."""
    outer = RECORDERS.get(), HIDDEN.get()
    try:
        HIDDEN.set((*outer[1], *open_recorders()))
        RECORDERS.set(())
        yield
    finally:
        RECORDERS.set(outer[0])
        HIDDEN.set(outer[1])
