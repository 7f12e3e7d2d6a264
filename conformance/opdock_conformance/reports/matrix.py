"""The op by kernel by check matrix, and the notes under it, which every format shows."""

import collections
import re
from dataclasses import dataclass

from opdock_conformance.results import FAMILIES, Report, Result, Status

_WORST_FIRST: tuple[Status, ...] = ("crashed", "failed", "xpassed", "xfailed", "passed", "skipped")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Cell:
    results: list[Result]

    @property
    def status(self) -> Status | None:
        present = {result.status for result in self.results}
        return next((status for status in _WORST_FIRST if status in present), None)

    @property
    def text(self) -> str:
        count = sum(result.status == self.status for result in self.results)
        return f"{count} {self.status}" if self.status else "-"


@dataclass(frozen=True)
class Row:
    op: str
    kernel: str
    backend: str
    cells: list[Cell]

    @property
    def results(self) -> list[Result]:
        return [result for cell in self.cells for result in cell.results]

    @property
    def has_run(self) -> bool:
        return any(result.status != "skipped" for result in self.results)


def families(report: Report) -> list[str]:
    present = {result.family for result in report.results}
    return [family for family in FAMILIES if family in present]


def rows(report: Report) -> list[Row]:
    grouped = collections.defaultdict(list)
    for result in report.results:
        grouped[result.op, result.kernel, result.backend].append(result)
    columns = families(report)
    return [
        Row(*key, [Cell([r for r in results if r.family == family]) for family in columns])
        for key, results in grouped.items()
    ]


def notes(report: Report) -> dict[str, list[str]]:
    """Lines by heading. Headings with no lines are left out."""
    defects: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for result in report.results:
        if result.status == "xfailed":
            defects[result.message.partition("\n")[0]][f"{result.op} {result.kernel}"] = None
    skips = collections.Counter(r.message for r in report.results if r.status == "skipped")
    tolerances = {
        f"{r.op} {r.kernel} {r.dtype}: rtol {declared[0]:g}, atol {declared[1]:g}": None
        for r in report.results
        if (declared := r.declared_tolerance)
    }
    sections = {
        "Expected failures": [f"{', '.join(who)}: {reason}" for reason, who in defects.items()],
        "Skipped": [f"{count} checks: {reason}" for reason, count in skips.items()],
        "Tolerances declared by the plugin, in place of the kit's": list(tolerances),
        "Attribute values that no case exercised": [
            f"{u.op} {u.kernel}: {u.attribute} = {', '.join(u.values)}" for u in report.unexercised
        ],
        "Problems": report.problems,
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def printable(text: str) -> str:
    """Control characters spelt out: they would drive a terminal, and XML cannot hold them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)
