"""Putting into words what a worker is doing, or how it died."""

import signal

from stoker._types import UserDataset
from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.errors import WorkerError
from stoker.execution.protocol import WorkerExit, WorkerStatus
from stoker.fetching import error_context
from stoker.sampling.cursor import EndlessCursor, to_user_indices


def activity_of(status: WorkerStatus, progress: EpochProgress, dataset: UserDataset) -> str:
    """Returns words such as "on sample 7 of Photos" for what a worker is doing."""
    if status.task is None or (index_batch := progress.pending.get(status.task)) is None:
        return "starting, or between two batches"
    if isinstance(progress.cursor, EndlessCursor):
        first = progress.received_states[status.worker].get("samples", 0)
        position = first + (status.position or 0)
        what = "the batch from sample" if status.position is None else "sample"
        return f"on {what} {position} of its pass over {type(dataset).__name__}"
    if status.position is None:
        indices = to_user_indices(index_batch.indices)
        listed = error_context.show_many(
            indices if isinstance(indices, list | tuple) else [indices]
        )
        return f"making or sending the batch of the samples {listed}"
    text, file = error_context.describe(
        dataset, progress.index_at(index_batch.indices, status.position)
    )
    return f"on {text}" + ("" if file is None else f" (the file {file})")


def stall_report(
    statuses: list[WorkerStatus], progress: EpochProgress, dataset: UserDataset
) -> str:
    """Returns what each of these workers is doing, with its stack."""
    return "\n".join(
        f"Worker {status.worker} (pid {status.pid}{status.location}) is "
        f"{activity_of(status, progress, dataset)}{_stack(status)}"
        for status in statuses
    )


def how_it_ended(worker_exit: WorkerExit) -> str:
    """Returns words such as "was killed by SIGKILL" for a worker's exit."""
    return f"{worker_exit.status.location} {_cause(worker_exit)}".strip()


def _cause(worker_exit: WorkerExit) -> str:
    code = worker_exit.exit_code
    if worker_exit.node_loss is not None:
        return f"was lost ({worker_exit.node_loss})"
    if worker_exit.is_deliberate:
        return f"raised SystemExit, with exit code {code},"
    if code is None or code >= 0:
        return f"ended with exit code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def death_error(worker_exit: WorkerExit, activity: str, why_final: str) -> WorkerError:
    """Returns the error for a dead worker. `why_final` says why it is not replaced."""
    status = worker_exit.status
    advice = "Rerun with num_workers=0 to see a crash in this process."
    if worker_exit.node_loss is not None:
        advice = "Ray's logs on that node say why its actor ended."
    elif worker_exit.exit_code == -getattr(signal, "SIGKILL", 0):
        advice = (
            "SIGKILL often means that the machine, or the job's limit, ran out of memory: "
            "lower num_workers or prefetch_factor, and see stats().worker_memory."
        )
    return WorkerError(
        f"DataLoader worker (pid(s) {status.pid}) exited unexpectedly: worker {status.worker} "
        f"{how_it_ended(worker_exit)} while {activity}{_stack(status)}\n{why_final} {advice}"
    )


def _stack(status: WorkerStatus) -> str:
    return f", here:\n{status.stack}" if status.stack else "."
