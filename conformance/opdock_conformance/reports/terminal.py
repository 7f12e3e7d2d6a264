"""A run in the terminal: its progress, and then its faults, table and notes."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from opdock_conformance import faults
from opdock_conformance.reports import matrix, models, notes, wording
from opdock_conformance.reports.screen import Screen
from opdock_conformance.reports.text import counted
from opdock_conformance.results import BAD, CHAIN_CHECK, WHOLE_CHAIN, Report, Result, grouped

MAX_ROWS = 80
"""A table with more kernels than this is summed up by family of ops."""
MAX_FAULTS = 20
"""Further ones get one line each."""
MAX_NOTE_LINES = 20
LOG_SECONDS = 30
"""The time between two lines of progress, where standard error is no terminal."""
_STYLES = {
    **dict.fromkeys(BAD, "bold red"),
    **dict.fromkeys(("unsupported", "skipped"), "dim"),
    "passed": "green",
    "xfailed": "yellow",
}
_Item = TypeVar("_Item")


def track(items: Iterable[_Item], total: int) -> Iterator[_Item]:
    """Yield the items, and show on standard error how many have come."""
    console = Console(stderr=True)
    if not console.is_terminal:
        items = _logged(items, total, console)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        yield from progress.track(items, total, description="Checking")


def _logged(items: Iterable[_Item], total: int, console: Console) -> Iterator[_Item]:
    """A log gets the bar only at the end, and CI services stop a job that is silent for long."""
    last_line = time.monotonic()
    for count, item in enumerate(items, start=1):
        if time.monotonic() - last_line >= LOG_SECONDS:
            console.print(f"Checked {count} of {total}")
            last_line = time.monotonic()
        yield item


def show(report: Report, on_stderr: bool = False, suggests_scripts: bool = False) -> None:
    screen = Screen(on_stderr)
    # An absent backend gets one line among the notes, and no place in the counts.
    present = [result for result in report.results if not result.is_on_absent_backend]
    if report.model:
        models.show(screen, report, suggests_scripts)
    else:
        _show_faults(screen, faults.unexpected(faults.completed(report.results)), suggests_scripts)
        _show_table(screen, present)
        _show_unexpected_passes(screen, [r for r in report.results if r.status == "xpassed"])
    _show_notes(screen, report)
    summary = report.changed(results=present or report.results).summary()
    if report.problems:
        summary += f"; {counted(len(report.problems), 'problem')}"
    screen.say(f"\n{summary}", "bold green" if report.ok else "bold red")


def _show_table(screen: Screen, results: Sequence[Result]) -> None:
    # The ops of a chain's failing piece are among the faults.
    results = [r.changed(op=WHOLE_CHAIN) if r.check == CHAIN_CHECK else r for r in results]
    rows = [row for row in matrix.rows(results) if row.has_run]
    if len(rows) > MAX_ROWS:
        _show_families(screen, results)
    elif rows:
        _show_kernels(screen, rows, matrix.families(results))


def _show_kernels(screen: Screen, rows: Sequence[matrix.Row], families: Sequence[str]) -> None:
    lines: list[list[str | Text]] = [
        [row.op, row.kernel, row.backend, *(_cell(row.counts(family)) for family in families)]
        for row in rows
    ]
    header = ["op", "kernel", "backend", *families]
    if any(row.ulps is not None for row in rows):
        header.append("worst ULPs")
        for line, row in zip(lines, rows, strict=True):
            line.append(Text("-", "dim") if row.ulps is None else wording.ulps(row.ulps))
    screen.table(header, lines)


def _cell(counts: Mapping[str, int]) -> Text:
    parts = [Text(f"{count} {name}", _STYLES[name]) for name, count in counts.items()]
    return Text(", ").join(parts) if parts else Text("-", "dim")


def _show_families(screen: Screen, results: Sequence[Result]) -> None:
    columns = list(matrix.count_outcomes(results))
    groups = grouped(results, lambda r: (r.op_family or r.plugin, r.kernel, r.backend))
    lines: list[list[str | Text]] = []
    for names, own in groups.items():
        counts = matrix.count_outcomes(own)
        judged_ops = {result.op for result in own if result.status != "skipped"}
        cells = [
            Text(str(counts[name]), _STYLES[name]) if name in counts else Text("-", "dim")
            for name in columns
        ]
        lines.append([*names, str(len(judged_ops)), *cells])
    screen.table(["family", "kernel", "backend", "ops judged", *columns], lines)


def _show_faults(screen: Screen, found: Sequence[faults.Fault], suggests_scripts: bool) -> None:
    if not found:
        return
    screen.say(counted(len(found), "fault") + (", worst first" if found[1:] else ""), "bold")
    for fault in found[:MAX_FAULTS]:
        screen.say(f"\n{wording.headline(fault.lead)}", "bold red")
        screen.say(wording.account(fault), indent="  ")
    if rest := found[MAX_FAULTS:]:
        screen.say(f"\n{len(rest)} more. --json and --html have their cases.", "bold")
        lines = [
            [str(f.lead.severity), f.name, wording.relative_error(f.lead) or "-", f.lead.id]
            for f in rest
        ]
        screen.table(["severity", "fault", "relative error", "smallest case"], lines)
    if suggests_scripts and any(fault.lead.detail for fault in found):
        screen.say("\n--scripts FOLDER writes a script for each failure that runs it again.", "dim")
    screen.say("")


def _show_unexpected_passes(screen: Screen, results: Sequence[Result]) -> None:
    for message, own in grouped(results, lambda result: result.message).items():
        screen.say("\n" + "\n".join(f"XPASSED {result.id}" for result in own), "bold red")
        screen.say(message, indent="  ")


def _show_notes(screen: Screen, report: Report) -> None:
    for heading, lines in notes.sections(report).items():
        screen.say(f"\n{heading}", "bold")
        screen.say("\n".join(lines[:MAX_NOTE_LINES]), indent="  ")
        if len(lines) > MAX_NOTE_LINES:
            screen.say(f"{len(lines) - MAX_NOTE_LINES} more are in --html.", "dim", indent="  ")
    if report.problems:
        screen.say("\nProblems", "bold red")
        screen.say("\n".join(report.problems), indent="  ")
