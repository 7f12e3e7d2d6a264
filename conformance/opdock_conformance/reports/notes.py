"""What a reader should know beside the table: what was excused, left out or relaxed."""

import collections
from collections.abc import Sequence
from fnmatch import fnmatchcase

from opdock_conformance.reports.text import counted, listed
from opdock_conformance.results import DeclaredTolerance, Report, Result, grouped


def sections(report: Report) -> dict[str, list[str]]:
    """Lines by heading. Headings with no lines are left out."""
    results = report.results
    left_out = {}
    if not report.model:  # A model's verdict says what was left out.
        left_out = {
            "Unsupported": _unsupported(results),
            "Skipped": _absent_backends(results) + _other_skips(results),
            "Passed, with some cases left out": _partly_judged(results),
        }
    found = {
        "Expected failures": _expected_failures(results),
        **left_out,
        "Tolerances declared in place of the kit's": _tolerances(report),
        "Elements that passed only with the extra tolerance for rounded inputs": _slack(results),
        "Attribute values that no case exercised": [
            f"{u.op} {u.kernel}: {u.attribute} = {', '.join(u.values)}"
            for u in report.unexercised
            if not report.shard  # Another shard may exercise them.
        ],
        "Notes": [*report.notes, *_of_a_shard(report)],
    }
    return {heading: lines for heading, lines in found.items() if lines}


def _of_a_shard(report: Report) -> list[str]:
    if not (shard := report.shard):
        return []
    return [f"This is shard {shard.index}/{shard.count}. `opdock report` merges all the shards."]


def _expected_failures(results: Sequence[Result]) -> list[str]:
    xfailed = (result for result in results if result.status == "xfailed")
    return [
        f"{listed(f'{r.op} {r.kernel}' for r in own)}: {reason}"
        for reason, own in grouped(xfailed, lambda r: _first_line(r.known_defect)).items()
    ]


def _unsupported(results: Sequence[Result]) -> list[str]:
    """For each kernel name and backend: the ops that it lacks, the dtypes, and what else."""
    lines = []
    for (kernel, backend), own in grouped(results, lambda r: (r.kernel, r.backend)).items():
        judged = {(r.op, r.dtype) for r in own if r.status != "skipped"}
        judged_ops = {op for op, _ in judged}
        whole_ops: dict[str, None] = {}
        ops_by_dtype: dict[str, dict[str, None]] = collections.defaultdict(dict)
        partly: dict[str, None] = {}
        for result in own:
            if not result.unsupported:
                continue
            if result.op not in judged_ops:
                whole_ops[result.op] = None
            elif (result.op, result.dtype) not in judged:
                ops_by_dtype[result.dtype][result.op] = None
            else:
                partly[result.op] = None
        lacks = f"{kernel} on {backend} lacks"
        if whole_ops:
            lines.append(f"{lacks} {counted(len(whole_ops), 'op')}: {listed(whole_ops)}")
        for dtype, ops in ops_by_dtype.items():
            lines.append(f"{lacks} {dtype} for {counted(len(ops), 'op')}: {listed(ops)}")
        if partly:
            lines.append(f"{lacks} some cases of {counted(len(partly), 'op')}: {listed(partly)}")
    return lines


def _absent_backends(results: Sequence[Result]) -> list[str]:
    lines = []
    absent = [result for result in results if result.is_on_absent_backend]
    for backend, own in grouped(absent, lambda r: r.backend).items():
        kernels = counted(len({(result.op, result.kernel) for result in own}), "kernel")
        reason = collections.Counter(result.message for result in own).most_common(1)[0][0]
        lines.append(f"{backend} is skipped for {kernels}: {reason}")
    return lines


def _other_skips(results: Sequence[Result]) -> list[str]:
    reasons = collections.Counter(
        _first_line(result.message)
        for result in results
        if result.status == "skipped" and not (result.unsupported or result.is_on_absent_backend)
    )
    return [f"{counted(count, 'check')}: {reason}" for reason, count in reasons.most_common()]


def _partly_judged(results: Sequence[Result]) -> list[str]:
    """Each reason for which kernels refused some cases, with those kernels."""
    kernels_by_reason = collections.defaultdict(list)
    for result in results:
        if result.status == "passed":
            for reason in result.refused:
                kernels_by_reason[reason].append(f"{result.op} {result.kernel}")
    return [f"{listed(kernels)}: {reason}" for reason, kernels in kernels_by_reason.items()]


def _tolerances(report: Report) -> list[str]:
    """Each tolerance of the user's file with its use, and then those that kernels declare."""
    uses: collections.Counter[DeclaredTolerance] = collections.Counter()
    of_kernels: dict[str, None] = {}
    for result in report.results:
        if result.declared_tolerance is None:
            continue
        if source := next((t for t in report.tolerances if _is_source(t, result)), None):
            uses[source] += 1
        else:
            rtol, atol = result.declared_tolerance
            name = f"{result.op} {result.kernel} {result.dtype}"
            of_kernels[f"{name}: rtol {rtol:g}, atol {atol:g}"] = None
    of_file = [
        f"{t.op} {t.dtype}: rtol {t.rtol:g}, atol {t.atol:g}, "
        f"used by {counted(uses[t], 'check')}. {t.reason}".strip()
        for t in report.tolerances
    ]
    return [*of_file, *of_kernels]


def _is_source(tolerance: DeclaredTolerance, result: Result) -> bool:
    return (
        fnmatchcase(result.op, tolerance.op)
        and fnmatchcase(result.dtype, tolerance.dtype)
        and result.declared_tolerance == (tolerance.rtol, tolerance.atol)
    )


def _slack(results: Sequence[Result]) -> list[str]:
    relaxed = (result for result in results if result.slack_elements)
    return [
        f"{op} {kernel}: {sum(r.slack_elements for r in own)} in {listed(r.dtype for r in own)}"
        for (op, kernel), own in grouped(relaxed, lambda r: (r.op, r.kernel)).items()
    ]


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
