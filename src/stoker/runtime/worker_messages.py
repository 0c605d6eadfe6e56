"""Putting what workers are doing, or how one died, into words."""

import signal
from typing import Any

from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.errors import WorkerError
from stoker.execution.protocol import WorkerExit, WorkerStatus
from stoker.fetching import error_context
from stoker.sampling.cursor import EndlessCursor, to_user_indices


def doing(seen: WorkerStatus, progress: EpochProgress, dataset: Any) -> str:
    if seen.task is None or (index_batch := progress.pending.get(seen.task)) is None:
        return "starting, or between two batches"
    if isinstance(progress.cursor, EndlessCursor):
        position = progress.received[seen.worker].get("samples", 0) + (seen.place or 0)
        what = "the batch from sample" if seen.place is None else "sample"
        return f"on {what} {position} of its pass over {type(dataset).__name__}"
    if seen.place is None:
        indices = to_user_indices(index_batch.indices)
        listed = error_context.show_many(
            indices if isinstance(indices, list | tuple) else [indices]
        )
        return f"making or sending the batch of the samples {listed}"
    text, file = error_context.describe(dataset, progress.index_at(index_batch.indices, seen.place))
    return f"on {text}" + ("" if file is None else f" (the file {file})")


def stall_report(sightings: list[WorkerStatus], progress: EpochProgress, dataset: Any) -> str:
    return "\n".join(
        f"Worker {seen.worker} (pid {seen.pid}{seen.where}) is "
        f"{doing(seen, progress, dataset)}{_stack(seen)}"
        for seen in sightings
    )


def ending(death: WorkerExit) -> str:
    return f"{death.status.where} {_ending(death)}".strip()


def _ending(death: WorkerExit) -> str:
    code = death.exit_code
    if death.loss is not None:
        return f"was lost ({death.loss})"
    if death.deliberate:
        return f"raised SystemExit, with exit code {code},"
    if code is None or code >= 0:
        return f"ended with exit code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def death_error(death: WorkerExit, activity: str, why_final: str) -> WorkerError:
    seen, advice = death.status, "Rerun with num_workers=0 to see a crash in this process."
    if death.loss is not None:
        advice = "Ray's logs on that node say why its actor ended."
    elif death.exit_code == -getattr(signal, "SIGKILL", 0):
        advice = (
            "SIGKILL often means that the machine, or the job's limit, ran out of memory: "
            "lower num_workers or prefetch_factor, and see stats().worker_memory."
        )
    return WorkerError(
        f"DataLoader worker (pid(s) {seen.pid}) exited unexpectedly: worker {seen.worker} "
        f"{ending(death)} while {activity}{_stack(seen)}\n{why_final} {advice}"
    )


def _stack(seen: WorkerStatus) -> str:
    return f", here:\n{seen.stack}" if seen.stack else "."
