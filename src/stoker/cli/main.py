"""Parsing the command line."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from stoker.cli import report, running
from stoker.cli.doctor import Doctor, DoctorReport
from stoker.cli.targets import TargetError, find_loader, one_line


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, or those of the process, and returns its exit code."""
    parser = argparse.ArgumentParser(prog="stoker", description="Tools for PyTorch data loaders.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run a script with every DataLoader on Stoker",
        usage="stoker run (SCRIPT.py | -m MODULE) [ARGUMENT ...]",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="with its own arguments")
    doctor = commands.add_parser(
        "doctor",
        help="time a loader, check it, and say what to change",
        description="Run a loader briefly with torch and with Stoker, and report on it.",
    )
    doctor.add_argument(
        "target",
        metavar="FILE.py:NAME",
        help="a loader, a dataset, or a function that returns one; MODULE:NAME works too",
    )
    doctor.add_argument("--json", action="store_true", help="print the findings for a script")
    doctor.add_argument(
        "--seconds", type=_positive, default=1.0, help="for each timing (default: 1)"
    )
    doctor.add_argument("--batch-size", type=int, default=64, help="for a dataset (default: 64)")
    doctor.add_argument(
        "--workers", type=_counts, metavar="N,N,...", help="to try (default: from 0 to the cores)"
    )
    options = parser.parse_args(arguments)
    if options.command == "doctor":
        return _doctor(options)
    if not options.program:
        run.error("name a script, or a module after -m")
    if not options.is_module and not os.path.exists(options.program[0]):
        run.error(f"there is no file {options.program[0]}")
    running.run(options.program, is_module=options.is_module)
    return 0


def _doctor(options: argparse.Namespace) -> int:
    try:
        with _printing_to_stderr():
            result = _examine(options)
    except TargetError as error:
        print(f"stoker doctor: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        print(f"stoker doctor: {options.target} failed: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if options.json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        Console(highlight=False).print(report.render(result), crop=False)
    return 0


def _examine(options: argparse.Namespace) -> DoctorReport:
    loader = find_loader(options.target, options.batch_size)
    doctor = Doctor(loader, options.seconds, options.workers)
    console = Console(stderr=True)
    steps = doctor.steps()
    # It is redrawn between steps only: a thread would take time, and hold locks at a fork.
    with Progress(
        BarColumn(),
        TextColumn("{task.description}"),
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(steps))
        for done, (description, step) in enumerate(steps):
            progress.update(task, description=description, completed=done, refresh=True)
            step()
    return doctor.report


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keeps what the target prints, from any process, out of the report."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return number


def _counts(text: str) -> list[int]:
    if not all(part.isdigit() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text} is not a list such as 0,2,4")
    return sorted({int(part) for part in text.split(",")})
