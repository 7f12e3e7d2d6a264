"""Gives one task its result. Every check of an op or of a model comes through here."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opdock import ExpectedFailure
from opdock_conformance import faults, progress
from opdock_conformance.checks.exam import Exam, Skip
from opdock_conformance.execution.errors import describe
from opdock_conformance.expected.known import Expectations
from opdock_conformance.expected.narrowest import narrowest_entry
from opdock_conformance.judging.search import Fault, Search
from opdock_conformance.judging.shrink import smallest
from opdock_conformance.messages import Assignment, Crash, Evidence, Progress
from opdock_conformance.oracle.failures import KitError
from opdock_conformance.results import Result, Status, Task

MAX_FAULTS = 4
"""How many faults one result holds. Each costs a shrinking."""


class Judge:
    def __init__(
        self,
        exam_of: Callable[[Task], Exam],
        expectations_of: Callable[[Task], Expectations],
        is_for_an_update: bool = False,
    ) -> None:
        self._exam_of, self._expectations_of = exam_of, expectations_of
        self._is_for_an_update = is_for_an_update

    def judge(self, assignment: Assignment) -> Evidence:
        task = assignment.task
        try:
            search = self._search(task, self._exam_of(task), assignment.crashes)
        except Skip as reason:
            return Evidence(Result.of(task, "skipped", str(reason)))

        evidence = self._verdict(task, search)
        if fault := next(iter(search.found.values()), None):
            evidence = replace(evidence, parts=self._of_parts(task, search, fault, evidence))
        # A kernel that is known to mishandle mistakes can damage memory and still pass.
        is_suspect = bool(search.unexpected or search.expectations.entries)
        return replace(evidence, spoils_worker=search.has_made_mistakes and is_suspect)

    def _search(self, task: Task, exam: Exam, crashes: Sequence[Crash] = ()) -> Search:
        search = Search(task, exam, self._expectations_of(task))
        search.run(crashes)
        return search

    def _verdict(self, task: Task, search: Search) -> Evidence:
        if search.unexpected:
            evidence = self._of_unexpected(task, search)
        elif disproved := _disproved(search):
            evidence = _evidence(task, search, "xpassed", _no_longer_fails(disproved))
        elif search.expected:
            evidence = _of_smallest(task, search)
        else:
            evidence = _without_fault(task, search)
        return search.exam.completed(evidence)

    def _of_parts(
        self, task: Task, search: Search, fault: Fault, whole: Evidence
    ) -> tuple[Evidence, ...]:
        """The search for the cause of a crash may crash again, and then goes on in a new worker."""
        is_crash = fault.symptom.kind == "crash"
        progress.announce(Progress(0, fault.case) if is_crash else Progress(None, None, whole))
        parts = list(search.exam.parts(task, fault.failure))
        return tuple(self._verdict(own, self._search(own, exam)) for own, exam in parts)

    def _of_unexpected(self, task: Task, search: Search) -> Evidence:
        if not self._is_for_an_update or any(map(_is_of_the_kit, search.unexpected)):
            return _of_smallest(task, search)
        # A failure that is about to be expected is not worth shrinking.
        evidence = _of_faults(task, search, _distinct(task, search, list(search.found.values())))
        return replace(evidence, new_entry=narrowest_entry(task, search.symptoms))


def _is_of_the_kit(fault: Fault) -> bool:
    return isinstance(fault.failure, KitError)


def _disproved(search: Search) -> ExpectedFailure | None:
    """An entry that demands a failure which did not come."""
    candidates = list(search.fixed)
    if search.judged and not search.expected:
        candidates += [entry for entry in search.expectations.entries if not entry.examples]
    return next((entry for entry in candidates if entry.must_fail), None)


def _no_longer_fails(entry: ExpectedFailure) -> str:
    if entry.examples:
        return f"the example of this defect passed, so it seems to be fixed: {entry.reason}"
    return f"it passed, but must fail: {entry.reason}"


def _of_smallest(task: Task, search: Search) -> Evidence:
    """The worst fault that no entry covers, or else the worst, with the others attached."""
    shown = _distinct(task, search, list(search.found.values()))
    for at, fault in enumerate(shown):
        shown[at] = smallest(search, fault, _of_faults(task, search, shown))
    # Two may turn out to be one, now that they are small.
    return _of_faults(task, search, _distinct(task, search, shown))


def _distinct(task: Task, search: Search, found: Sequence[Fault]) -> list[Fault]:
    """The worst of each group that has one cause."""
    results = [_of_fault(task, search, fault).result for fault in found]
    fault_of = {id(result): fault for result, fault in zip(results, found, strict=True)}
    leads = [
        min(group, key=faults.worst_first)
        for reason in dict.fromkeys(result.known_defect for result in results)
        for group in faults.with_one_cause([r for r in results if r.known_defect == reason])
    ]
    leads.sort(key=lambda r: (bool(r.known_defect), r.kit_error, faults.worst_first(r)))
    return [fault_of[id(result)] for result in leads[:MAX_FAULTS]]


def _of_faults(task: Task, search: Search, shown: Sequence[Fault]) -> Evidence:
    first, *others = (_of_fault(task, search, fault) for fault in shown)
    result = first.result.changed(other_faults=[other.result for other in others])
    return replace(first, result=result, others=tuple(others))


def _of_fault(task: Task, search: Search, fault: Fault) -> Evidence:
    kind = fault.symptom.kind
    evidence = _evidence(
        task,
        search,
        "crashed" if kind == "crash" else "failed",
        describe(fault.failure),
        failure=kind,
        raised=fault.symptom.raised,
        elements=sum(array.size for array in fault.case.arrays) if fault.case else None,
        kit_error=_is_of_the_kit(fault),
        fault=task.fault or None,
        names_its_fault=bool(task.fault),
        **fault.facts._asdict(),
    )
    result = evidence.result.as_expected(fault.entry) if fault.entry else evidence.result
    return replace(evidence, result=result, case=fault.case, worst=fault.failure.worst)


def _without_fault(task: Task, search: Search) -> Evidence:
    if search.judged:
        lines = [f"skipped {n} of its cases: {reason}" for reason, n in search.refused.items()]
        return _evidence(task, search, "passed", "\n".join(lines))
    if search.refused:
        return _evidence(task, search, "skipped", next(iter(search.refused)), unsupported=True)
    reason = search.inapplicable or "the op allows none of this check's cases"
    return _evidence(task, search, "skipped", reason)


def _evidence(task: Task, search: Search, status: Status, message: str, **fields: Any) -> Evidence:
    tally = search.exam.tally
    result = Result.of(
        task,
        status,
        message,
        cases=search.judged,
        refused=dict(search.refused),
        declared_tolerance=tally.declared_tolerance,
        ulps=tally.ulps and float(f"{tally.ulps:.3g}"),
        slack_elements=tally.slack_elements,
        **fields,
    )
    return Evidence(result, exercised=tally.exercised)
