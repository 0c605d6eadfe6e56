"""The doctor's findings, for a terminal."""

from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stoker.cli.doctor import DoctorReport
from stoker.diagnostics.stats import duration

_BAR = 32


def render(findings: DoctorReport) -> Group:
    sections: dict[str, RenderableType] = {
        "Environment": _environment(findings),
        "Plan": Text(findings.plan),
        "Where a sample's time goes, run as written": _breakdown(findings),
        "Samples a second": _speeds(findings),
        "Checks": _checks(findings),
    }
    parts: list[RenderableType] = []
    for title, body in sections.items():
        parts += [Text(title, "bold"), Padding(body, (0, 0, 1, 2), expand=False)]
    # Not wrapped, so that it is pasted as one line.
    line = Text(f"  {findings.line}", "cyan", no_wrap=True, overflow="ignore")
    return Group(*parts, Text("Use", "bold"), line)


def _grid(*justified: str) -> Table:
    table = Table.grid(padding=(0, 2))
    for justify in justified:
        table.add_column(justify=justify)  # type: ignore[arg-type]
    return table


def _environment(findings: DoctorReport) -> Text:
    return Text(", ".join(f"{name} {value}" for name, value in findings.environment.items()))


def _breakdown(findings: DoctorReport) -> Table:
    table = _grid("left", "right", "right", "left")
    times = [step["microseconds"] for step in findings.breakdown]
    for step, time in zip(findings.breakdown, times, strict=True):
        bar = Bar(max(times), 0, time, width=_BAR, color="yellow")
        table.add_row(Text(step["step"]), duration(time / 1e6), f"{time / sum(times):.0%}", bar)
    return table


def _speeds(findings: DoctorReport) -> Table:
    table = _grid("left", "left", "left", "right", "right")
    top = max(speed[name] or 0 for speed in findings.speeds for name in ("torch", "stoker"))
    for speed in findings.speeds:
        workers, theirs, ours = speed["workers"], speed["torch"], speed["stoker"]
        label = f"{workers} worker{'s' * (workers != 1)}"
        bar = Bar(top, 0, theirs or 0, width=_BAR, color="bright_black")
        table.add_row(label, "torch", bar, "fails" if theirs is None else f"{theirs:,.0f}")
        ratio = "" if theirs is None else f"{ours / theirs:,.1f}×"
        table.add_row(
            "", "Stoker", Bar(top, 0, ours, width=_BAR, color="green"), f"{ours:,.0f}", ratio
        )
    return table


def _checks(findings: DoctorReport) -> Table:
    table = _grid("left", "left")
    marks = {True: Text("✓", "green"), False: Text("✗", "red"), None: Text("?", "yellow")}
    same = {True: "are identical to", False: "differ from", None: "cannot be compared with"}
    identical, exact = findings.identical, findings.resume_exact
    table.add_row(
        marks[identical], Text(f"Batches {same[identical]} torch's: {findings.identical_note}")
    )
    table.add_row(
        marks[exact], Text(f"Resume is {'' if exact else 'not '}exact: {findings.resume_note}")
    )
    for trap in findings.traps:
        table.add_row(Text("!", "yellow"), Text(trap))
    if not findings.traps:
        table.add_row(marks[True], "No traps found")
    return table
