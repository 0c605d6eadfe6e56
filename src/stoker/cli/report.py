"""Rendering the doctor's report for a terminal."""

from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stoker.cli.doctor import DoctorReport
from stoker.diagnostics.stats import format_duration

_BAR = 32


def render(report: DoctorReport) -> Group:
    """Returns the report as something that `rich` can print."""
    sections: dict[str, RenderableType] = {
        "Environment": _environment(report),
        "Plan": Text(report.plan),
        "Where a sample's time goes, run as written": _breakdown(report),
        "Samples a second": _speeds(report),
        "Checks": _checks(report),
    }
    parts: list[RenderableType] = []
    for title, body in sections.items():
        parts += [Text(title, "bold"), Padding(body, (0, 0, 1, 2), expand=False)]
    # Not wrapped, so that it is pasted as one line.
    line = Text(f"  {report.line}", "cyan", no_wrap=True, overflow="ignore")
    return Group(*parts, Text("Use", "bold"), line)


def _grid(*justified: str) -> Table:
    table = Table.grid(padding=(0, 2))
    for justify in justified:
        table.add_column(justify=justify)  # type: ignore[arg-type]
    return table


def _environment(report: DoctorReport) -> Text:
    return Text(", ".join(f"{name} {value}" for name, value in report.environment.items()))


def _breakdown(report: DoctorReport) -> Table:
    table = _grid("left", "right", "right", "left")
    times = [step["microseconds"] for step in report.breakdown]
    for step, time in zip(report.breakdown, times, strict=True):
        bar = Bar(max(times), 0, time, width=_BAR, color="yellow")
        table.add_row(
            Text(step["step"]), format_duration(time / 1e6), f"{time / sum(times):.0%}", bar
        )
    return table


def _speeds(report: DoctorReport) -> Table:
    table = _grid("left", "left", "left", "right", "right")
    top = max(max(speed["torch"] or 0, speed["stoker"]) for speed in report.speeds)
    for speed in report.speeds:
        workers = speed["workers"]
        theirs = speed["torch"]
        ours = speed["stoker"]
        label = "1 worker" if workers == 1 else f"{workers} workers"
        bar = Bar(top, 0, theirs or 0, width=_BAR, color="bright_black")
        table.add_row(label, "torch", bar, "fails" if theirs is None else f"{theirs:,.0f}")
        ratio = "" if theirs is None else f"{ours / theirs:,.1f}×"
        table.add_row(
            "", "Stoker", Bar(top, 0, ours, width=_BAR, color="green"), f"{ours:,.0f}", ratio
        )
    return table


def _checks(report: DoctorReport) -> Table:
    table = _grid("left", "left")
    symbols = {True: Text("✓", "green"), False: Text("✗", "red"), None: Text("?", "yellow")}
    same = {True: "are identical to", False: "differ from", None: "cannot be compared with"}
    identical = report.identical
    exact = report.resume_exact
    table.add_row(
        symbols[identical], Text(f"Batches {same[identical]} torch's: {report.identical_note}")
    )
    table.add_row(
        symbols[exact], Text(f"Resume is {'' if exact else 'not '}exact: {report.resume_note}")
    )
    for trap in report.traps:
        table.add_row(Text("!", "yellow"), Text(trap))
    if not report.traps:
        table.add_row(symbols[True], "No traps found")
    return table
