"""Usage: python -m benchmarks [NAME ...] [--rounds N] [--no-peers]"""

import argparse
import os
import platform
import subprocess
import sys

import torch
from rich.console import Console

from benchmarks import scaling
from benchmarks.contenders import CONTENDERS
from benchmarks.race import race
from benchmarks.workloads import WORKLOADS


def main() -> None:
    workloads = {workload.name: workload for workload in WORKLOADS}
    known = [*workloads, "memory", "growth"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=7, help="timings of each loader")
    parser.add_argument("--no-peers", action="store_true", help="only torch and Stoker")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    console = Console(width=120)

    if len(options.names) != 1:
        console.print(
            f"torch {torch.__version__}, Python {platform.python_version()}, "
            f"{platform.machine()}, {os.cpu_count()} cores"
        )
        # A process each, so that no workload forks another's memory.
        flags = [f"--rounds={options.rounds}", *["--no-peers"] * options.no_peers]
        for name in options.names or known:
            subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], check=True)
    elif options.names == ["memory"]:
        console.print(scaling.memory())
    elif options.names == ["growth"]:
        console.print(scaling.growth(options.rounds))
    else:
        wanted = [c for c in CONTENDERS if c.package == "torch" or not options.no_peers]
        for absent in (contender for contender in wanted if not contender.installed):
            console.print(f"{absent.package} is not installed, and is left out")
        present = [contender for contender in wanted if contender.installed]
        console.print(*race(workloads[options.names[0]], present, options.rounds), "", sep="\n")


if __name__ == "__main__":
    main()
