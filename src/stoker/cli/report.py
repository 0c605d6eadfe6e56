"""Rendering the doctor's report for a terminal."""

from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from stoker.cli.findings import MIN_SPEEDUP, DoctorReport, ScriptReport
from stoker.diagnostics.stats import format_duration

_BAR = 24
_FILES_SHOWN = 5


def render_script(script: ScriptReport) -> Group:
    """Returns the report on each of a script's loaders, and on how far the script ran."""
    parts: list[RenderableType] = []
    for number, report in enumerate(script.loaders, 1):
        title = f"Loader {number} of {len(script.loaders)}, built at {report.location}"
        failure = Text(f"It could not be examined: {report.error}", "red")
        parts += [Rule(Text(title, "bold"), align="left"), Text()]
        parts += [failure if report.error else render(report), Text()]
    lines = [Text(line) for line in describe_run(script)]
    return Group(*parts, Rule(Text("The script", "bold"), align="left"), *lines)


def describe_run(script: ScriptReport) -> list[str]:
    """Returns sentences on where the script ended, and on what the doctor left out or held back."""
    lines = [script.ending]
    if script.not_reached:
        lines.append(
            f"It had not built the DataLoader at {', '.join(script.not_reached)}. For a loader "
            "that is built later, use --short-epochs, or name its function as FILE.py:NAME."
        )
    if script.not_examined:
        lines.append(f"Other loaders from the same lines were left out: {script.not_examined}.")
    if files := script.protected_files:
        more = f" and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
        lines.append(f"It was kept from changing {', '.join(files[:_FILES_SHOWN])}{more}.")
    return lines


def render(report: DoctorReport) -> Group:
    """Returns the report on one loader as something that `rich` can print."""
    sections: dict[str, RenderableType] = {
        "Environment": _environment(report),
        "Plan": Text(report.plan),
        "Where a sample's time goes, run as written on one thread": _breakdown(report),
        "Samples a second": _speeds(report),
        "Checks": _checks(report),
        "What Stoker gains": _gain(report),
        "The change that gains most": _changes(report),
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


def _gain(report: DoctorReport) -> Text:
    current = report.current
    assert current is not None
    ours = f"{current['stoker']:,.0f} samples a second"
    if report.gain is None:
        return Text(f"torch's loader fails on this dataset. Stoker gives {ours}.")
    figures = f"{ours} against {current['torch']:,.0f}, with num_workers={current['workers']}."
    if report.gain < MIN_SPEEDUP:
        return Text(f"No clear gain with the same arguments ({report.gain:.2f}×): {figures}")
    return Text.assemble(
        (f"{report.gain:,.1f}× torch's speed", "green"),
        f" with the same arguments: {figures}\n",
        "Training gains only the time that it now waits for data.",
    )


def _changes(report: DoctorReport) -> RenderableType:
    if not report.changes:
        text = "No other argument that was tried is clearly faster."
        if report.level != "full":
            slowest = max(report.breakdown, key=lambda step: step["microseconds"])
            text += f" As written, the slowest step is {slowest['step']}."
        return Text(text)
    table = _grid("left", "left")
    for number, change in enumerate(report.changes):
        text = f"a further {change['speedup']:,.1f}×"
        text += f" ({change['note']})" if change["note"] else ""
        argument = f"{change['option']}={change['value']!r}"
        table.add_row(Text(f"or {argument}") if number else Text(argument, "green"), Text(text))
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
