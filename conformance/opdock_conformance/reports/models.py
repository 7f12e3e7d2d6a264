"""What a run with `--model` found: a line for each runtime, and then each cause."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from opdock_conformance.reports.screen import Screen
from opdock_conformance.results import BAD, WHOLE_MODEL, Report, Result, grouped

MAX_CAUSES = 8
MAX_NAMES = 3


class Verdict(NamedTuple):
    """That of one runtime."""

    word: str
    line: str
    causes: Sequence[str]
    is_bad: bool


def verdicts(report: Report) -> list[Verdict]:
    by_runtime: dict[str, list[Result]] = {}
    for result in report.results:
        place = result.kernel if result.backend == "cpu" else f"{result.kernel}, {result.backend}"
        by_runtime.setdefault(place, []).append(result)
    path = PurePath(report.model or "")
    name = path.parent.name if path.stem == "saved_model" and path.suffix else path.stem
    return [_verdict(f"{name} on {place}", own) for place, own in by_runtime.items()]


def show(screen: Screen, report: Report, suggests_scripts: bool) -> None:
    found = verdicts(report)
    for verdict in found:
        screen.say(
            f"{verdict.word:6} {verdict.line}", "bold red" if verdict.is_bad else "bold green"
        )
        if len(found) == 1 and verdict.causes:
            screen.say("\n".join(verdict.causes), indent="  ")
    for verdict in found:
        if len(found) > 1 and verdict.causes:
            screen.say(f"\n{verdict.line.partition(': ')[0]}", "bold")
            screen.say("\n".join(verdict.causes), indent="  ")
    if suggests_scripts and any(result.detail for result in report.failures):
        screen.say("\n--scripts FOLDER writes a script for each piece.", "dim")


def _verdict(subject: str, results: Sequence[Result]) -> Verdict:
    order = (*BAD, "xfailed", "passed", "skipped")
    results = sorted(results, key=lambda result: order.index(result.status))
    first = results[0]
    shown = [r for r in results if r.status in BAD or r.status == "xfailed"] or results
    groups = grouped(shown, lambda r: (r.status, r.op, r.dtype, r.failure))
    headline = _lines(first)[0]
    causes: list[str] = []
    for own in list(groups.values())[:MAX_CAUSES]:
        start, *rest = _lines(own[0])
        if causes and rest:
            causes.append("")
        causes += rest if start == headline else [start, *rest]
        if others := [result.nodes[0] for result in own[1:] if result.nodes]:
            more = f" and {len(others) - MAX_NAMES} more" if len(others) > MAX_NAMES else ""
            causes.append(f"The same holds for {', '.join(others[:MAX_NAMES])}{more}.")
    if len(groups) > MAX_CAUSES:
        causes.append(f"{len(groups) - MAX_CAUSES} more are in --json and --html.")
    return Verdict(_word(first), f"{subject}: {headline}", causes, first.status in BAD)


def _lines(result: Result) -> list[str]:
    lines = result.message.splitlines() or [result.status]
    if result.op != WHOLE_MODEL and result.status in ("passed", "skipped"):
        lines[0] = f"{result.op}: {lines[0]}"
    return lines


def _word(result: Result) -> str:
    if result.status == "failed" and not result.kit_error:
        return "FAILS" if result.failure == "error" else "WRONG"
    words = {"passed": "RIGHT", "crashed": "CRASH", "xfailed": "KNOWN", "xpassed": "FIXED"}
    return words.get(result.status, "UNTESTED")
