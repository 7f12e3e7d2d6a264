"""The progress bar and the table."""

import textwrap
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from opdock_conformance.expectations import Finding
from opdock_conformance.reports import matrix
from opdock_conformance.results import BAD, Report

MAX_FAILURES_SHOWN = 20
_STYLES = {"passed": "green", "xfailed": "yellow", "skipped": "dim", None: "dim"}


def track(results: Iterable[Finding], total: int) -> Iterator[Finding]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        yield from progress.track(results, total, description="Checking")


def show(report: Report) -> None:
    # Lines are never wrapped or cut, so that a log can be searched.
    console = Console(soft_wrap=True, highlight=False)

    def say(text: str, style: str = "", indent: str = "") -> None:
        console.print(Text(textwrap.indent(matrix.printable(text), indent), style))

    for line in _table(report):
        console.print(line)
    for result in report.failures[:MAX_FAILURES_SHOWN]:
        say(f"\n{result.status.upper()} {result.id}", "bold red")
        say(result.describe(), indent="  ")
    if len(report.failures) > MAX_FAILURES_SHOWN:
        say(
            f"\n{len(report.failures) - MAX_FAILURES_SHOWN} more failures are in --json and --html."
        )
    if any(result.detail for result in report.failures):
        say("\n--scripts FOLDER writes a script for each failure that runs it again.", "dim")
    for heading, lines in matrix.notes(report).items():
        say(f"\n{heading}", "bold")
        say("\n".join(lines), indent="  ")
    say(f"\n{report.summary()}", "bold green" if report.ok else "bold red")


def _table(report: Report) -> Iterator[Text]:
    rows = matrix.rows(report)
    lines = [[Text(name, "bold") for name in ("op", "kernel", "backend", *matrix.families(report))]]
    for row in [row for row in rows if row.has_run] or rows:
        names = [Text(matrix.printable(name)) for name in (row.op, row.kernel, row.backend)]
        styles = ("bold red" if cell.status in BAD else _STYLES[cell.status] for cell in row.cells)
        lines.append([*names, *map(Text, (cell.text for cell in row.cells), styles)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines if rows else ():
        for text, width in zip(line[:-1], widths, strict=False):
            text.pad_right(width - len(text))
        yield Text("  ").join(line)
