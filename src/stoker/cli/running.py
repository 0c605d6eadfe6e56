"""`stoker run`: a script as Python would run it, with every loader on Stoker."""

import os
import runpy
import sys
from pathlib import Path

from stoker import Explanation, install
from stoker.diagnostics.stats import StatsAccumulator, format_duration
from stoker.loader import extension


def run(command: list[str], *, is_module: bool) -> None:
    """Runs a script or a module, and prints its loaders' figures. The script's errors pass on."""
    # By the first line of their plans, since frameworks rebuild a loader for each epoch or stage.
    loaders: dict[str, list[StatsAccumulator]] = {}

    def totals_for(explanation: Explanation) -> list[StatsAccumulator]:
        return loaders.setdefault(str(explanation).splitlines()[0], [])

    install()
    extension.on_first_use(totals_for)
    pid = os.getpid()
    sys.argv = command
    sys.path[0] = os.getcwd() if is_module else str(Path(command[0]).resolve().parent)
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    finally:
        if os.getpid() == pid:
            sys.stderr.write(_summary(loaders))


def _summary(loaders: dict[str, list[StatsAccumulator]]) -> str:
    name = f"stoker, rank {os.environ['RANK']}" if "RANK" in os.environ else "stoker"
    lines = []
    for plan, all_stats in loaders.items():
        waited = sum(each.wait_seconds for each in all_stats)
        samples = sum(each.samples for each in all_stats)
        wall = sum(stats.latest_time - stats.start_time for stats in all_stats)
        fraction = waited / wall if wall else 0
        share = f"{format_duration(waited)} of {format_duration(wall)} ({fraction:.0%})"
        lines += [plan, f"  waited {share} for {samples:,} samples"]
    return "".join(f"{name}: {line}\n" for line in lines or ["no DataLoader was used"])
