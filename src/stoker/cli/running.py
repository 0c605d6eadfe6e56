"""`stoker run`: a script as Python would run it, with every loader on Stoker."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from stoker.diagnostics.stats import StatsAccumulator, duration
from stoker.loader.engine import Engine
from stoker.loader.installation import install


def run(command: list[str], *, is_module: bool) -> None:
    """Raises what the script raises, `SystemExit` included."""
    # By the first line of their plans, since frameworks rebuild a loader for each epoch or stage.
    loaders: dict[str, list[StatsAccumulator]] = {}

    def meet(loader: DataLoader[Any], engine: Engine) -> None:
        plan = str(engine.explain(loader)).partition("\n")[0]
        engine.ledger.all_stats = loaders.setdefault(plan, [])

    install()
    Engine.on_first_use, pid = staticmethod(meet), os.getpid()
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
        waited, samples = sum(t.waiting for t in all_stats), sum(t.samples for t in all_stats)
        wall = sum(stats.latest - stats.began for stats in all_stats)
        share = f"{duration(waited)} of {duration(wall)} ({waited / wall if wall else 0:.0%})"
        lines += [plan, f"  waited {share} for {samples:,} samples"]
    return "".join(f"{name}: {line}\n" for line in lines or ["no DataLoader was used"])
