"""Stoker's own errors and warnings."""

import sys
import warnings
from types import FrameType

if sys.version_info < (3, 11):
    import exceptiongroup  # noqa: F401 (importing it makes tracebacks show an error's notes)

IMPORT_FAILED = (
    "A worker that is not forked imports the main script first, and that failed: its own error is "
    'printed above. Usually the script lacks `if __name__ == "__main__":` around its loop.'
)


class DataWarning(UserWarning):
    """The data is what torch would give, but something about it deserves a look."""

    __module__ = "stoker"


class WorkerError(RuntimeError):
    """A worker process could not be started, or died and could not be replaced."""

    __module__ = "stoker"


class StateError(ValueError):
    """A saved state is damaged, or does not fit the loader."""

    __module__ = "stoker"


def start_error(workers: int, cause: object) -> WorkerError:
    return WorkerError(
        f"cannot start num_workers={workers} worker processes: {cause}. "
        "Lower num_workers, or raise the limit."
    )


def add_note(error: BaseException, note: str) -> None:
    """As `error.add_note`, which Python 3.10 lacks and a frozen dataclass would refuse."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


class WarnOnce:
    """Gives each kind of `DataWarning` once, at the user's own line."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def warn(self, kind: str, message: str) -> None:
        if kind in self.given:
            return
        self.given.add(kind)
        frame: FrameType | None = sys._getframe()
        level = 1
        while frame and frame.f_globals.get("__name__", "").startswith(("stoker.", "torch.")):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, DataWarning, stacklevel=level)
