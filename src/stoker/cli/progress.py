"""Showing the doctor's progress on the standard error."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


@contextlib.contextmanager
def showing(label: str, total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function that announces the next of `total` steps.

    A terminal gets a bar, and anything else, such as a job's log, a line for each step.
    """
    console = Console(stderr=True)
    done = itertools.count()
    if not console.is_terminal:
        yield lambda text: print(f"{label}[{next(done) + 1}/{total}] {text}", file=sys.stderr)
        return
    # It is redrawn between steps only: a thread would take time, and hold locks at a fork.
    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda text: bar.update(
            task, description=label + text, completed=next(done), refresh=True
        )
