"""Stoker's own errors and warnings."""

import signal


class DataWarning(UserWarning):
    """The data is what torch would give, but something about it deserves a look."""

    __module__ = "stoker"


class WorkerError(RuntimeError):
    """A worker process could not be started, or died."""

    __module__ = "stoker"


def death_error(worker: int, pid: int, exit_code: int | None) -> WorkerError:
    if exit_code is None or exit_code >= 0:
        how = f"ended with exit code {exit_code}. Its own error, if it had one, is printed above"
    elif -exit_code == getattr(signal, "SIGKILL", None):
        how = "was killed by SIGKILL, which often means that the machine ran out of memory"
    else:
        how = f"was killed by {_signal_name(-exit_code)}"
    return WorkerError(
        f"DataLoader worker (pid(s) {pid}) exited unexpectedly: worker {worker} {how}. "
        "Rerun with num_workers=0 to see a crash in this process."
    )


def start_error(workers: int, cause: object) -> WorkerError:
    return WorkerError(
        f"cannot start num_workers={workers} worker processes: {cause}. "
        "Lower num_workers, or raise the limit."
    )


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
