"""Usage: python -m benchmarks [NAME ...] [--data FOLDER] [--rounds N] [--no-peers] [--auto]"""

import argparse
import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import (
    automatic,
    on_ray,
    own_classes,
    remote,
    scaling,
    seeded,
    sequences,
    startup,
    text,
)
from benchmarks.contenders import CONTENDERS
from benchmarks.race import race
from benchmarks.workloads import WORKLOADS, Workload

console = Console(width=120, markup=False)


def parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help="all, if none is named")
    parser.add_argument("--data", type=Path, help="real images; see benchmarks/vision_data.py")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each loader")
    parser.add_argument("--no-peers", action="store_true", help="leave other libraries out")
    parser.add_argument("--auto", action="store_true", help="time num_workers='auto' instead")
    parser.add_argument("--record", type=Path, help="write published's ratios, for the chart")
    options = parser.parse_args()
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    return parser, options


def run(workload: Workload, options: argparse.Namespace) -> None:
    if options.auto:
        console.print(automatic.measure(workload, options.rounds))
        return
    everyone = [*CONTENDERS, *workload.extras]
    wanted = [c for c in everyone if c.package == "torch" or not options.no_peers]
    for absent in (contender for contender in wanted if not contender.installed):
        console.print(f"{absent.package} is not installed, and is left out")
    table, verdict = race(workload, [c for c in wanted if c.installed], options.rounds)
    console.print(table, verdict, "", sep="\n")


def _recipes(options: argparse.Namespace) -> Table:
    from benchmarks import recipes  # It imports torchvision.

    return recipes.measure(recipes.own_recipes(options.data), options.rounds, None)


def _published(options: argparse.Namespace) -> Table:
    from benchmarks import published, recipes  # They import torchvision.

    return recipes.measure(published.recipes(options.data), options.rounds, options.record)


def _training_step(options: argparse.Namespace) -> Table:
    from benchmarks import training_step  # It imports torchvision.

    return training_step.measure(options.data, options.rounds)


def _corpus(part: str, options: argparse.Namespace) -> Table:
    from benchmarks import corpus  # It imports pyarrow.

    peers = {"peers": not options.no_peers} if part == "tokens" else {}
    return getattr(corpus, part)(options.data, options.rounds, **peers)


def _training_epoch(options: argparse.Namespace) -> Table:
    from benchmarks import training_epoch  # It imports torchvision.

    return training_epoch.measure(options.data, options.rounds)


def main() -> None:
    parser, options = parse()
    workloads = {workload.name: workload for workload in (*WORKLOADS, *own_classes.WORKLOADS)}
    others = {
        "memory": scaling.memory,
        "growth": lambda: scaling.growth(options.rounds),
        "startup": startup.measure,
        "published": lambda: _published(options),
        "recipes": lambda: _recipes(options),
        "epoch": lambda: _training_epoch(options),
        "step": lambda: _training_step(options),
        "sequences": lambda: sequences.measure(options.data, options.rounds),
        "text": lambda: text.measure(options.data, options.rounds),
        "remote": lambda: remote.measure(options.rounds, peers=not options.no_peers),
        "seeded": lambda: seeded.measure(options.data, options.rounds),
        **{
            f"corpus-{part}": functools.partial(_corpus, part, options)
            for part in ("tokens", "photos", "reads", "memory", "resume", "http", "shuffle")
        },
        "ray": lambda: on_ray.measure(
            [workloads[name] for name in on_ray.NAMES], options.rounds, peers=not options.no_peers
        ),
    }
    # Importing torchvision makes every fork slower, so only its own workloads do.
    if len(options.names) != 1 or options.names[0] not in {*workloads, *others} - {"ray"}:
        from benchmarks import vision

        workloads |= {workload.name: workload for workload in vision.workloads(options.data)}
    if unknown := set(options.names) - {*workloads, *others}:
        parser.error(f"{', '.join(unknown)} is none of {', '.join(workloads | others)}")

    if len(options.names) != 1:
        console.print(
            f"torch {torch.__version__}, Python {platform.python_version()}, "
            f"{platform.machine()}, {os.cpu_count()} cores"
        )
        # A process each, so that no workload forks another's memory.
        flags = [argument for argument in sys.argv[1:] if argument not in options.names]
        for name in options.names or workloads | ({} if options.auto else others):
            subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], check=True)
    elif options.names[0] in others:
        console.print(others[options.names[0]]())
    else:
        run(workloads[options.names[0]], options)


if __name__ == "__main__":
    main()
