"""The table of kernels by families of checks, which the terminal and the HTML page show."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opdock_conformance.results import BAD, FAMILIES, Result, grouped

OUTCOMES = ("passed", *BAD, "xfailed", "unsupported", "skipped")
_WORST_FIRST = ("crashed", "failed", "xpassed", "xfailed", "passed", "unsupported", "skipped")


def outcome(result: Result) -> str:
    """The status, except that a skip for something that the device lacks is `unsupported`."""
    return "unsupported" if result.status == "skipped" and result.unsupported else result.status


def count_outcomes(results: Iterable[Result]) -> dict[str, int]:
    """The counts that are not zero, in the order of `OUTCOMES`."""
    counts = collections.Counter(map(outcome, results))
    return {name: counts[name] for name in OUTCOMES if counts[name]}


def worst(outcomes: Iterable[str]) -> str | None:
    return min(outcomes, key=_WORST_FIRST.index, default=None)


def worst_ulps(results: Iterable[Result]) -> float | None:
    """Of the values. A gradient's are those of a finite difference."""
    measured = [r.ulps for r in results if r.ulps is not None and r.family != "gradients"]
    return max(measured, default=None)


@dataclass(frozen=True)
class Row:
    """One kernel on one backend."""

    op: str
    kernel: str
    backend: str
    results: list[Result]

    @property
    def has_run(self) -> bool:
        return any(result.status != "skipped" for result in self.results)

    @property
    def ulps(self) -> float | None:
        return worst_ulps(self.results)

    def counts(self, family: str) -> dict[str, int]:
        return count_outcomes(result for result in self.results if result.family == family)


def families(results: Sequence[Result]) -> list[str]:
    present = {result.family for result in results}
    return [family for family in FAMILIES if family in present]


def rows(results: Sequence[Result]) -> list[Row]:
    groups = grouped(results, lambda result: (result.op, result.kernel, result.backend))
    return [Row(*key, own) for key, own in groups.items()]
