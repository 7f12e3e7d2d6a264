"""A report as one HTML page.

The results are JSON in the page, and become elements only when they are shown. That keeps a page
of many thousands quick to open and to filter.
"""

from typing import Any

from opdock_conformance import faults
from opdock_conformance.reports import matrix, models, notes, wording
from opdock_conformance.reports.plots import plots
from opdock_conformance.reports.templating import fill
from opdock_conformance.reports.text import counted, printable
from opdock_conformance.results import BAD, NEEDS, SEVERITIES, Report, Result, grouped

_OUTCOMES = {
    "passed": "every case was right",
    "failed": "a case gave a wrong result, or raised an error",
    "crashed": "a case killed its process, hung or filled the memory",
    "xfailed": "an expected failure: it failed, and a known defect covers that",
    "xpassed": "it passed, although an expected failure says that it must fail",
    "unsupported": "the device or runtime lacks this op, dtype or attribute",
    "skipped": "the check did not run",
    "-": "no check of this family applies, or none was selected",
}


def render(report: Report) -> str:
    results = faults.completed(report.results)
    rows = matrix.rows(results)
    shown = [finding for result in results for finding in result.findings or [result]]
    places = {id(finding): place for place, finding in enumerate(shown)}
    data = {
        "results": list(map(result_data, shown)),
        "rows": [_row_data(row, places) for row in rows],
        "faults": [
            {**fault_data(fault), "results": [places[id(result)] for result in fault.results]}
            for fault in faults.grouped(results)
        ],
    }
    return fill(
        "report.html",
        report=report,
        facts=run_facts(report),
        families=matrix.families(results),
        rows=rows,
        data=data,
        notes=notes.sections(report),
        verdicts=models.verdicts(report) if report.model else [],
        plots=plots(report),
        worst=matrix.worst,
        ulps=wording.ulps,
        bad=BAD,
        outcomes=_OUTCOMES,
        severities=SEVERITIES,
        needs=NEEDS,
    )


def run_facts(report: Report) -> dict[str, str]:
    """When, where and how the run was made."""
    facts = {
        "date": report.date.replace("T", " ").replace("+00:00", " UTC") or "not recorded",
        "cpu": "not recorded",
        "profile": report.profile,
        "seed": str(report.seed),
        **report.settings,
        **({"model": report.model} if report.model else {}),
        **report.environment,
    }
    return {name: value for name, value in facts.items() if value}


def fault_data(fault: faults.Fault) -> dict[str, Any]:
    """What a page's `faultElement` shows, besides the results."""
    return {
        "name": printable(fault.name),
        "severity": fault.lead.severity,
        "expected": fault.is_expected,
        "extent": printable(wording.extent(fault)),
    }


def result_data(result: Result) -> dict[str, str]:
    """What a page's `resultElement` shows. Empty values are left out, as there are thousands."""
    lines = [result.describe() or counted(result.cases, "case")]
    if result.findings:
        lines.append(wording.facts(result))
    elif result.ulps is not None:
        lines.append(f"worst error: {wording.ulps(result.ulps)} ULPs")
    if result.declared_tolerance:
        lines.append("declared tolerance: rtol {:g}, atol {:g}".format(*result.declared_tolerance))
    if result.slack_elements:
        elements = counted(result.slack_elements, "element")
        lines.append(f"{elements} passed only with the extra tolerance for rounded inputs")
    data = {
        "outcome": matrix.outcome(result),
        "id": result.id,
        "severity": result.severity,
        "text": "\n".join(lines),
        "script": result.detail and result.detail.script,
    }
    return {key: printable(value) for key, value in data.items() if value}


def _row_data(row: matrix.Row, places: dict[int, int]) -> dict[str, Any]:
    by_family = grouped(row.results, lambda result: result.family)
    return {
        "op": row.op,
        "kernel": row.kernel,
        "backend": row.backend,
        "plugin": row.results[0].plugin,
        "op_family": row.results[0].op_family,
        "results": {
            family: [places[id(each)] for result in own for each in result.findings or [result]]
            for family, own in by_family.items()
        },
    }
