"""Reduces saved reports to verdicts for each op, dtype and implementation."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from opdock_conformance import faults
from opdock_conformance.errors import UsageError
from opdock_conformance.reports.matrix import worst_ulps
from opdock_conformance.results import (
    CHAIN_CHECK,
    PASSING,
    SEVERITIES,
    Report,
    Result,
    Severity,
    grouped,
)

Verdict = Severity | Literal["partial", "right", "unsupported", "unjudged"]
MEANINGS: dict[Verdict, str] = {
    "right": "every check passed",
    "partial": "it refuses some calls, and is right on the others",
    **{severity: SEVERITIES[severity] for severity in reversed(SEVERITIES)},
    "unsupported": "it lacks this op or dtype",
    "unjudged": "no check ran, or the reference failed",
}
Aspect = Literal["shared", "gradients", "mistakes", "others"]
ASPECTS: dict[Aspect, str] = {
    "shared": "Checks that all columns had",
    "gradients": "Gradients",
    "mistakes": "Mistaken inputs",
    "others": "Checks that only some columns had",
}
"""Each result counts under one of these."""
NOT_RUN = "not run"

_VERSIONS = ("tensorflow", "onednn", "xla_flags", "device_plugins")
_RUNTIME_VERSIONS = {"tflite": ("ai-edge-litert",), "onnxruntime": ("onnxruntime", "tf2onnx")}
_Pair = tuple[str, str]
"""An op and a dtype."""


def word(verdict: Verdict) -> str:
    return "not judged" if verdict == "unjudged" else verdict


@dataclass(frozen=True)
class Score:
    """How one implementation did in some checks of one op and dtype."""

    verdict: Verdict
    faults: list[faults.Fault]
    """Worst first. An expected failure is still a wrong answer."""
    obstacles: list[Result]
    """The results that say which calls it refused, or why it was not judged."""
    passed: int

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Score":
        results = faults.completed(results)
        found = [fault for fault in faults.grouped(results) if not fault.lead.kit_error]
        found.sort(key=lambda fault: min(map(faults.worst_first, fault.results)))
        passed = [result for result in results if result.status in PASSING]
        refusals = [r for r in results if r.unsupported or (r.refused and r.status in PASSING)]
        kit_errors = [result for result in results if result.kit_error]
        values = [result for result in results if result.family == "values"]
        has_no_values = bool(values) and not any(result.status in PASSING for result in values)

        verdict: Verdict
        obstacles = [*kit_errors, *refusals]
        if found:
            verdict = found[0].lead.severity or "wrong"
        elif passed and not has_no_values and not kit_errors:
            verdict = "partial" if refusals else "right"
        elif refusals and not kit_errors:
            verdict = "unsupported"
        else:
            verdict = "unjudged"
            obstacles = obstacles or [result for result in results if result.status == "skipped"]
        return cls(verdict, found, obstacles, len(passed))

    @property
    def fails_on_ordinary_inputs(self) -> bool:
        return any(r.needs == "ordinary" for fault in self.faults for r in fault.results)


_NOT_JUDGED = Score("unjudged", [], [], 0)


@dataclass(frozen=True)
class Cell:
    """One op and dtype on one implementation."""

    scores: Mapping[Aspect, Score]
    ulps: float | None = None

    def score(self, aspect: Aspect = "shared") -> Score:
        return self.scores.get(aspect, _NOT_JUDGED)

    @property
    def fails_elsewhere(self) -> bool:
        return any(score.faults for aspect, score in self.scores.items() if aspect != "shared")


@dataclass(frozen=True)
class Implementation:
    """A column: the kernels of one name on one backend, in one report."""

    name: str
    description: str
    report: Report
    cells: dict[_Pair, Cell]
    chains: Sequence[Result] = ()

    def cell(self, op: str, dtype: str) -> Cell:
        return self.cells.get((op, dtype), Cell({}))


@dataclass(frozen=True)
class Board:
    implementations: list[Implementation]
    dtypes: dict[str, list[str]]
    """By op, those that any report has."""
    warnings: list[str]

    @property
    def aspects(self) -> list[Aspect]:
        """Those of which any column has run a check."""
        return [a for a in ASPECTS if any(self._scores(each, a) for each in self.implementations)]

    def totals(self, aspect: Aspect) -> dict[str, list[str]]:
        """By a row's label, each column's number of pairs of op and dtype."""
        columns = [self._scores(each, aspect) for each in self.implementations]
        counts = [collections.Counter(word(score.verdict) for score in own) for own in columns]
        labels = [word(verdict) for verdict in MEANINGS]
        if aspect == "shared":
            labels.append("failing on ordinary inputs")
            for count, own in zip(counts, columns, strict=True):
                count[labels[-1]] = sum(score.fails_on_ordinary_inputs for score in own)
        else:
            labels = [label for label in labels[:-1] if any(count[label] for count in counts)]
        return {label: [str(c[label]) if c else NOT_RUN for c in counts] for label in labels}

    @property
    def chain_totals(self) -> dict[str, list[str]]:
        """As `totals`, for reports of `--chains`. One record of a known defect is one fault."""
        columns = [each.chains for each in self.implementations]

        def count(results: Sequence[Result], of_one_op: bool) -> int:
            found = [r for r in results if r.findings and not r.kit_error]
            return len({r.known_defect or r.fault for r in found if (len(r.ops) < 2) == of_one_op})

        rows = {
            "chain faults": [count(own, of_one_op=False) for own in columns],
            "faults of one op": [count(own, of_one_op=True) for own in columns],
            "chains judged": [
                len({r.task_id for r in own if r.status != "skipped"}) for own in columns
            ],
        }
        return {
            label: [str(n) if own else NOT_RUN for n, own in zip(row, columns, strict=True)]
            for label, row in rows.items()
            if any(columns)
        }

    def _scores(self, implementation: Implementation, aspect: Aspect) -> list[Score]:
        """One for each pair, or none if it has run no such check."""
        pairs = ((op, dtype) for op, dtypes in self.dtypes.items() for dtype in dtypes)
        scores = [implementation.cell(*pair).score(aspect) for pair in pairs]
        has_run = aspect == "shared" or any(score.passed or score.faults for score in scores)
        return scores if has_run else []


@dataclass(frozen=True)
class _Column:
    name: str
    report: Report
    results: list[Result]
    chains: list[Result] = field(default_factory=list)


def read(paths: Sequence[Path]) -> Board:
    """A column is named after its file, and after its kernel too if the file has several."""
    paths = list(dict.fromkeys(paths))
    stems = collections.Counter(path.stem for path in paths)
    reports = [Report.load_whole(path) for path in paths]
    columns = []
    for path, report in zip(paths, reports, strict=True):
        found = _columns(path.stem if stems[path.stem] == 1 else str(path), report)
        if not found:
            raise UsageError(f"{path} has no result from a device that was present")
        columns += found

    columns = _with_chains_apart(columns)
    by_pair = [grouped(column.results, lambda r: (r.op, r.dtype)) for column in columns]
    pairs = sorted({pair for own in by_pair for pair in own})
    shared = {pair: _shared_checks(own.get(pair, []) for own in by_pair) for pair in pairs}
    implementations = [
        Implementation(
            column.name,
            _description(column),
            column.report,
            {pair: _cell(results, shared[pair]) for pair, results in own.items()},
            column.chains,
        )
        for column, own in zip(columns, by_pair, strict=True)
    ]
    dtypes = collections.defaultdict(list)
    for op, dtype in sorted(pairs, key=lambda pair: (pair[0], by_kind_and_size(pair[1]))):
        dtypes[op].append(dtype)
    return Board(implementations, dict(dtypes), _differences(reports))


def by_kind_and_size(dtype: str) -> tuple[str, int, str]:
    """Sorts int8 before int16."""
    return dtype.rstrip("0123456789"), len(dtype), dtype


def _columns(name: str, report: Report) -> list[_Column]:
    present = [r for r in faults.completed(report.results) if not r.is_on_absent_backend]
    groups = grouped(present, lambda result: (result.kernel, result.backend))
    return [
        _Column(name if len(groups) == 1 else f"{name}: {kernel}/{backend}", report, results)
        for (kernel, backend), results in groups.items()
    ]


def _with_chains_apart(columns: Sequence[_Column]) -> list[_Column]:
    """A report of chains joins the column of its implementation, if there is one."""
    kept = [column for column in columns if column.results[0].check != CHAIN_CHECK]
    for column in (column for column in columns if column.results[0].check == CHAIN_CHECK):
        own = _Column(column.name, column.report, [], column.results)
        free = (c for c in kept if not c.chains and _implementation(c) == _implementation(own))
        if same := next(free, None):
            same.chains.extend(column.results)
        else:
            kept.append(own)
    return kept


def _implementation(column: _Column) -> str:
    first = [*column.results, *column.chains][0]
    versions = [column.report.environment.get(key) for key in _VERSIONS]
    return f"{first.kernel} {first.backend} {versions}"


def _description(column: _Column) -> str:
    first, environment = [*column.results, *column.chains][0], column.report.environment
    keys = (*_RUNTIME_VERSIONS.get(first.kernel, ()), *_VERSIONS)
    facts = [f"{key} {environment[key]}" for key in keys if environment.get(key)]
    if relaxed := {result.op for result in column.results if result.declared_tolerance}:
        facts.append(f"own tolerances for {len(relaxed)} of its ops")
    return ", ".join([f"{first.kernel} on {first.backend}", *facts])


def _check(result: Result) -> str:
    """With the other type attributes, since those make it another test."""
    return f"{result.check} {sorted(result.types.items())}"


def _shared_checks(columns: Iterable[list[Result]]) -> set[str] | None:
    """Of one op and dtype, those of each column that ran any. None if no column did."""
    had = []
    for results in columns:
        forward = [r for r in results if r.family not in ("gradients", "inputs")]
        if any(result.status != "skipped" for result in forward):
            had.append({_check(r) for r in forward if r.status != "skipped" or r.unsupported})
    return set.intersection(*had) if had else None


def _cell(results: Sequence[Result], shared: set[str] | None) -> Cell:
    has_run = any(result.status != "skipped" for result in results)

    def aspect(result: Result) -> Aspect:
        if result.family in ("gradients", "inputs"):
            return "gradients" if result.family == "gradients" else "mistakes"
        return "shared" if shared is None or not has_run or _check(result) in shared else "others"

    scores = {name: Score.of(own) for name, own in grouped(results, aspect).items()}
    return Cell(scores, worst_ulps(results))


def _differences(reports: Sequence[Report]) -> list[str]:
    """Settings in which the runs differ, so that their columns rest on different cases."""
    warnings = []
    for setting in ("profile", "seed"):
        values = dict.fromkeys(str(getattr(report, setting)) for report in reports)
        if len(values) > 1:
            warnings.append(f"The reports differ in {setting} ({', '.join(values)}).")
    return warnings
