"""Finds a smaller case that fails in the same way."""

from collections.abc import Callable

from opdock import UnsupportedError
from opdock_conformance import progress
from opdock_conformance.checks.exam import Skip
from opdock_conformance.faults import NOT_FINITE
from opdock_conformance.judging.facts import without_special_values
from opdock_conformance.judging.search import Fault, Search
from opdock_conformance.messages import Evidence, Progress
from opdock_conformance.oracle.failures import NotApplicable
from opdock_conformance.results import NEEDS
from opdock_conformance.sampling.cases import Case

_Finder = Callable[[Case, Callable[[Fault], bool]], Fault | None]


def smallest(search: Search, fault: Fault, unshrunk: Evidence) -> Fault:
    """`unshrunk` is what the parent reports if a smaller case ends this worker."""

    def find(case: Case, is_wanted: Callable[[Fault], bool]) -> Fault | None:
        progress.announce(Progress(None, case, unshrunk))
        try:
            return next(filter(is_wanted, search.faults_in(case)), None)
        except (NotApplicable, Skip, UnsupportedError):
            return None

    if fault.case is None or fault.case.mistake or fault.symptom.kind == "crash":
        return fault
    progress.announce(Progress(None, fault.case, unshrunk))
    element = fault.failure.case if fault.case.is_elementwise else None
    if element and not element.is_as_drawn and (again := find(element, _like(fault))):
        return again
    if not fault.entry:  # A known defect is not worth the time.
        fault = _in_the_smallest_case(search, fault, find)
    return _with_ordinary_values(fault, find) or fault


def _in_the_smallest_case(search: Search, fault: Fault, find: _Finder) -> Fault:
    assert fault.case is not None
    best, tried = fault, [fault.case.request]
    candidates = search.exam.smaller(fault.case)
    while len(tried) <= search.exam.max_shrink_attempts and (case := next(candidates, None)):
        if case.request not in tried:
            tried.append(case.request)
            if again := find(case, _like(best)):
                best, candidates = again, search.exam.smaller(case)
    return best


def _with_ordinary_values(fault: Fault, find: _Finder) -> Fault | None:
    """A kernel that takes the wrong elements also misplaces a NaN, which is no second fault."""
    worst, case = fault.failure.worst, fault.case
    is_about_a_nan = fault.symptom.kind in NOT_FINITE and fault.facts.needs == "special"
    if not (is_about_a_nan and worst and case and case.inputs):
        return None

    def is_there_too(other: Fault) -> bool:
        there = other.failure.worst
        is_same = there is not None and (there.tensor, there.index) == (worst.tensor, worst.index)
        return is_same and other.is_gross and other.entry is fault.entry

    return find(without_special_values(case), is_there_too)


def _like(fault: Fault) -> Callable[[Fault], bool]:
    def is_alike(again: Fault) -> bool:
        one, other, plainness = again.symptom, fault.symptom, list(NEEDS).index
        return (
            (one.kind, one.raised) == (other.kind, other.raised)
            and type(again.failure) is type(fault.failure)
            and again.entry is fault.entry
            and again.facts.severity == fault.facts.severity
            and again.is_gross >= fault.is_gross
            and plainness(again.facts.needs) <= plainness(fault.facts.needs)
        )

    return is_alike
