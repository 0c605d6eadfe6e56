"""Carrying an exception out of a worker with its type, its attributes and its traceback."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

from stoker._types import Reduction
from stoker.diagnostics.errors import add_note
from stoker.transport.pickling import dumps


@dataclass(slots=True)
class RemoteError:
    """An exception in a form that can always be pickled."""

    pickled: bytes | None
    summary: str
    note: str

    @classmethod
    def capture(cls, error: BaseException, worker: int) -> "RemoteError":
        """Packs an exception in a worker, with its traceback as text."""
        pickled = _pickle(error)
        original = traceback.TracebackException.from_exception(error)
        if pickled is not None:
            original.__notes__ = []  # They travel with the error.
        note = (
            f"Caught {type(error).__name__} in DataLoader worker process {worker}.\n"
            f"Original {''.join(original.format()).rstrip()}"
        )
        return cls(pickled, traceback.format_exception_only(error)[0].strip(), note)

    def rebuild(self) -> BaseException:
        """Returns the exception in the main process, or a `RuntimeError` with its text."""
        error: BaseException = RuntimeError(self.summary)
        if self.pickled is not None:
            with contextlib.suppress(Exception):
                error = pickle.loads(self.pickled)
        if isinstance(error, StopIteration):  # It would end the training loop silently.
            error = RuntimeError(self.summary)
        add_note(error, self.note)
        return error


def _pickle(error: BaseException) -> bytes | None:
    # Pickle calls the class with `args`, which breaks or garbles one with an __init__ of its own.
    for form in (error, _Fields(error)):
        with contextlib.suppress(Exception):
            pickled = dumps(form)
            copy = pickle.loads(pickled)
            if type(copy) is type(error) and (form is not error or str(copy) == str(error)):
                return pickled
    return None


@dataclass
class _Fields:
    """An exception as its fields, with a `repr` for each that cannot be pickled."""

    error: BaseException

    def __reduce__(self) -> Reduction:
        kind = type(self.error)
        base = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        # OSError and its kin keep more than `args`, and list that in their own reduction.
        args = base.__reduce__(self.error)[1]  # type: ignore[call-arg]
        state = {name: _sendable(value) for name, value in vars(self.error).items()}
        return _from_fields, (kind, base, tuple(map(_sendable, args)), state)


def _from_fields(kind: Any, base: Any, args: tuple[Any, ...], state: dict[str, object]) -> Any:
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    vars(error).update(state)
    return error


def _sendable(value: object) -> object:
    try:
        pickle.loads(dumps(value))
    except Exception:
        return repr(value)
    return value
