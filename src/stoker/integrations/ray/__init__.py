"""Workers on the nodes of a Ray cluster: `DataLoader(..., executor=RayExecutor())`.

    main process                     a node
    RemoteWorkers ── tasks ────────▶ WorkerActor ── as on one machine ──▶ a forked worker
                  ◀─ object store ──             ◀──────────────────────

An actor unpickles the dataset once and runs none of its samples. It forks an ordinary worker for
each epoch, and passes that worker's messages on unopened. So an epoch starts in milliseconds from a
fresh copy of the dataset, and a crash or a hang is reported as on one machine.

In the main process, `executor` keeps the `actors`, and `workers` runs an epoch on them.
`serialized_job` and `main_module` carry the dataset over. On a node, `worker_actor` has a
`worker_proxy` for each worker.
"""

try:
    import ray  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(
        "RayExecutor needs Ray, which is not installed. Run `pip install ray`, or install Stoker "
        "with its [ray] extra.",
        name="ray",
    ) from None

from stoker.integrations.ray.executor import RayExecutor

__all__ = ["RayExecutor"]
