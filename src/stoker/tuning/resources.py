"""This rank's share of the machine's cores and memory."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from stoker import _linux

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# From torchrun, Open MPI, MPICH and Slurm.
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def local_ranks() -> int:
    """Returns how many ranks share this machine."""
    for name in _LOCAL_SIZES:
        if match := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(match[0])
    world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return min(world, torch.cuda.device_count() or world) if world > 1 else 1


def cores() -> int:
    """Returns this rank's share of the cores, within its affinity and its cgroup's quota."""
    ranks = local_ranks()
    allowed = float(os.cpu_count() or 1)
    is_ours_alone = False
    if _linux.IS_AVAILABLE:
        allowed = len(ours := os.sched_getaffinity(0))
        with contextlib.suppress(OSError):
            # A launcher that binds each rank to cores of its own has divided them already.
            launchers = os.sched_getaffinity(os.getppid())
            is_ours_alone = len(ours) * ranks <= len(launchers)
    share = min(allowed if is_ours_alone else allowed / ranks, _cpu_quota() / ranks)
    return max(int(share), 1)


def free_memory() -> int:
    """Returns this rank's share of the free bytes, within its cgroup's limit."""
    free = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        for limit, used, spare in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            with contextlib.suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                free = min(free, left + _statistic(folder, spare))
    return max(int(free), 0) // local_ranks()


def _cpu_quota() -> float:
    least = math.inf
    for folder in _cgroups("cpu"):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                least = min(least, quota / period) if quota > 0 else least
    return least


def _statistic(folder: Path, name: str) -> int:
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{name} (\d+)", (folder / "memory.stat").read_text(), re.M):
            return int(match[1])
    return 0


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and those above it, any of which may have a limit."""
    lines = []
    with contextlib.suppress(OSError):
        lines = MEMBERSHIP.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            root = CGROUPS / (controller if controllers else "")
            yield from (root / folder for folder in (group, *group.parents))
