"""Parsing the command line."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console, Group

from stoker.cli import report, running
from stoker.cli.doctor import Doctor
from stoker.cli.findings import DoctorReport, ScriptReport
from stoker.cli.scripts import Request, examine_script
from stoker.cli.targets import TargetError, find_loader, is_script, one_line

_DOCTOR_USAGE = """stoker doctor [FLAG ...] (SCRIPT.py | -m MODULE) [ARGUMENT ...]
       stoker doctor FILE.py:NAME [FLAG ...]"""
_DOCTOR_DESCRIPTION = """Run each of a script's loaders briefly with torch and with Stoker, and say
what to change. The script is stopped before its first optimiser step, and its writes to existing
files are discarded. NAME is a loader, a dataset or a function that returns one, and MODULE:NAME
works too."""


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
        usage=_DOCTOR_USAGE,
        description=_DOCTOR_DESCRIPTION,
    )
    _add_doctor_arguments(doctor)
    options = parser.parse_args(arguments)
    if options.command == "doctor":
        if options.program[:1] == ["--"]:
            del options.program[0]
        if not options.program:
            doctor.error("name a script, a module after -m, or FILE.py:NAME")
        target = options.program[0]
        if options.is_module or is_script(target):
            return _doctor(target, _examine_script, options)
        if doctor.parse_args(options.program[1:], options).program:
            doctor.error(f"unrecognized arguments: {' '.join(options.program)}")
        return _doctor(target, _examine_target, options)
    if not options.program:
        run.error("name a script, or a module after -m")
    if not options.is_module and not os.path.exists(options.program[0]):
        run.error(f"there is no file {options.program[0]}")
    running.run(options.program, is_module=options.is_module)
    return 0


def _add_doctor_arguments(doctor: argparse.ArgumentParser) -> None:
    doctor.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    doctor.add_argument("program", nargs=argparse.REMAINDER, help="with its own arguments")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.add_argument(
        "--seconds", type=_positive, default=1.0, help="for each timing (default: 1)"
    )
    doctor.add_argument("--batch-size", type=int, default=64, help="for a dataset (default: 64)")
    doctor.add_argument(
        "--workers", type=_counts, metavar="N,N,...", help="to try (default: from 0 to the cores)"
    )
    doctor.add_argument(
        "--short-epochs",
        action="store_true",
        help="let the script go on with two batches an epoch, to reach its later loaders",
    )


def _doctor(
    target: str,
    examine: Callable[[str, argparse.Namespace], DoctorReport | ScriptReport],
    options: argparse.Namespace,
) -> int:
    try:
        result = examine(target, options)
    except TargetError as error:
        print(f"stoker doctor: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        print(f"stoker doctor: {target} failed: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if isinstance(result, DoctorReport):
        _print(result, report.render(result), options)
        return 0
    if not result.loaders:
        lines = [f"{target} built no DataLoader.", *report.describe_run(result)]
        if result.has_failed and len(options.program) > 1:
            lines.append("The doctor's own flags go before the script's name.")
        print(f"stoker doctor: {' '.join(lines)}", file=sys.stderr)
        return 1 if result.has_failed else 2
    _print(result, report.render_script(result), options)
    return int(result.has_failed or any(loader.error for loader in result.loaders))


def _examine_target(target: str, options: argparse.Namespace) -> DoctorReport:
    with _printing_to_stderr():
        loader = find_loader(target, options.batch_size)
        return Doctor(loader, options.seconds, options.workers).examine()


def _examine_script(target: str, options: argparse.Namespace) -> ScriptReport:
    print(f"Running {target} to find its loaders", file=sys.stderr, flush=True)
    flags = (options.is_module, options.short_epochs, options.seconds, options.workers)
    return examine_script(Request(options.program, *flags))


def _print(result: DoctorReport | ScriptReport, text: Group, options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        Console(highlight=False).print(text, crop=False)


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
