"""Stoker's exceptions, and adding notes to any exception."""

import sys

if sys.version_info < (3, 11):
    import exceptiongroup  # noqa: F401 (importing it makes tracebacks show an error's notes)

IMPORT_FAILED = (
    "A worker that is not forked imports the main script first, and that failed: its own error is "
    'printed above. Usually the script lacks `if __name__ == "__main__":` around its loop.'
)


class WorkerError(RuntimeError):
    """A worker process could not be started, or died and could not be replaced.

    The message names the signal or the exit code, and the sample that the worker was on. After a
    death the epoch is over, but `DataLoader.state_dict()` still resumes at the lost batch.

    Example:
        >>> iter(DataLoader([0], num_workers=1_000_000))
        Traceback (most recent call last):
        stoker.WorkerError: cannot start num_workers=1000000 worker processes: ...
    """

    __module__ = "stoker"


class StateError(ValueError):
    """A saved state is damaged, or does not fit the loader that it is given to.

    The message says what differs. `DataLoader.state_dict()` raises it too, at a moment when no
    correct state can be taken.

    Example:
        >>> state = DataLoader(range(8)).state_dict()
        >>> DataLoader(range(9)).load_state_dict(state)
        Traceback (most recent call last):
        stoker.StateError: the state was saved with a dataset of length: 8, ...
    """

    __module__ = "stoker"


def start_error(workers: int, cause: object) -> WorkerError:
    """Returns the error for worker processes that cannot be started."""
    return WorkerError(
        f"cannot start num_workers={workers} worker processes: {cause}. "
        "Lower num_workers, or raise the limit."
    )


def add_note(error: BaseException, note: str) -> None:
    """Adds a note to an exception once, also on Python 3.10 and to a frozen dataclass."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
