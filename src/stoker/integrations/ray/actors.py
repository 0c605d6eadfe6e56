"""Starting actors on Ray, or saying why that is not possible."""

import contextlib
import math
import signal
import threading
import time
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stoker.diagnostics.errors import WorkerError
from stoker.integrations.ray.worker_actor import NodeInfo, WorkerActor, versions

# For Ray to reserve what it has, which actors that are ending may still hold.
_SECONDS_TO_RESERVE = 5
# Importing torch on a cold node, or building a runtime_env.
SECONDS_TO_START = 600

Session = tuple[str, str]


@dataclass(eq=False)
class Actor:
    """The main process's record of one `WorkerActor`."""

    handle: ray.actor.ActorHandle
    #: Reserved apart, since an actor that Ray has no room for just waits.
    group: PlacementGroup
    node: NodeInfo
    worker_count: int = 0
    is_lost: bool = False


def session() -> Session | None:
    """Returns what identifies the Ray session, or None if there is none. It never starts one."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def start_ray() -> None:
    """Starts or joins Ray, and keeps the program's handler of SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    ray.init()
    # Ray has put its own in the place of one that may save a checkpoint.
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def capacity(needs: dict[str, float], resources: dict[str, float]) -> int:
    """Returns how many actors with these needs fit into `resources`."""
    return int(min(resources.get(name, 0) / amount for name, amount in needs.items()) + 1e-9)


def start(count: int, needs: dict[str, float], wait: float) -> list[Actor]:
    """Starts `count` actors, or none of them and raises `WorkerError`."""
    if not wait and capacity(needs, ray.cluster_resources()) < count:
        raise _no_room(count, needs)
    groups: list[PlacementGroup] = []
    try:
        groups += (ray.util.placement_group([needs]) for _ in range(count))
        deadline = time.monotonic() + max(wait, _SECONDS_TO_RESERVE)
        is_reserved = all(g.wait(max(math.ceil(deadline - time.monotonic()), 1)) for g in groups)
        if is_reserved:
            return _start(groups, needs)
    except BaseException:
        _free(groups)
        raise
    error = _no_room(count, needs, reserved=sum(_is_reserved(group) for group in groups))
    _free(groups)
    raise error


def mark_lost(actors: list[Actor]) -> None:
    """Sets `is_lost` on the actors that no longer answer."""
    for actor, reply in [(actor, actor.handle.node_info.remote()) for actor in actors]:
        try:
            ray.get(reply)
        except ray.exceptions.RayError:
            actor.is_lost = True


def stop(actors: list[Actor]) -> None:
    """Ends the actors."""
    _free([actor.group for actor in actors])


def _start(groups: list[PlacementGroup], needs: dict[str, float]) -> list[Actor]:
    others = {name: amount for name, amount in needs.items() if name != "CPU"}
    kind = ray.remote(num_cpus=needs["CPU"], resources=others, lifetime="detached")(WorkerActor)
    strategies = map(PlacementGroupSchedulingStrategy, groups)
    handles = [kind.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    try:
        for handle in handles:
            handle.free_after.remote([handle.never.remote()])
        nodes = ray.get([each.node_info.remote() for each in handles], timeout=SECONDS_TO_START)
    except ray.exceptions.RayError as error:
        raise WorkerError(
            f"cannot start workers on Ray. Is Stoker installed on every node?\n{error}"
        ) from error
    ours = versions()
    for node in nodes:
        for package, version in node.versions.items():
            if ours.get(package, version) != version:
                raise WorkerError(
                    f"cannot start workers{node.location}: it has {package} {version}, and the "
                    f"trainer has {ours[package]}, so their samples could differ. Install the same."
                )
    return list(map(Actor, handles, groups, nodes))


def _free(groups: list[PlacementGroup]) -> None:
    """Removes placement groups, and with them their actors."""
    for group in groups:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.util.remove_placement_group(group)


def _is_reserved(group: PlacementGroup) -> bool:
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")


def _no_room(count: int, needs: dict[str, float], reserved: int | None = None) -> WorkerError:
    total = ray.cluster_resources()
    each = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
    whole = " and ".join(f"{total.get(name, 0):g} {name}" for name in needs)
    rest = "" if reserved is None else f", with room left for {reserved} of them"
    return WorkerError(
        f"cannot start {count} workers on Ray: each needs {each}, and the cluster has {whole}"
        f"{rest}. Lower num_workers or RayExecutor's num_cpus, add nodes, or give loaders one "
        "RayExecutor to share. If the cluster grows on demand, pass RayExecutor(wait=seconds)."
    )
