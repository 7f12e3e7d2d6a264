"""Says how severe a failure is, and which failures show one fault.

It reads only the fields of results. So the parts of a run, once merged, get the whole run's faults.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opdock.extend.testing import FailureKind, numbers
from opdock_conformance.results import NEEDS, SEVERITIES, Needs, Result, Severity

GROSS = 0.1
"""With this relative error, not even the first digit can be trusted."""
NEAR = 10.0
"""Errors within this factor of each other may have one cause."""
NOT_FINITE = ("nan", "infinity", "finite")
_SINGLE_PRECISION = 1e-6
_A_FEW_TOLERANCES = 4

_VALUES, _ZERO_SIGN, _KIT = "values", "wrong sign of zero", "the reference or the sampler fails"
_WORDS = {
    "nan": "NaN",
    "infinity": "infinity",
    "finite": "a lost NaN or infinity",
    "shape": "wrong shape or dtype",
    "no_gradient": "no gradient",
    "accepted": "no error",
    "crash": "crash",
    "other": "wrong behaviour",
}


def severity_of(kind: FailureKind, error: float, tolerance: float, epsilon: float) -> Severity:
    """The numbers are relative. A value is inexact if the first half of its digits are right."""
    if kind == "crash":
        return "crash"
    if kind in ("error", "no_gradient"):
        return "error"
    bound = max(math.sqrt(epsilon), _SINGLE_PRECISION, _A_FEW_TOLERANCES * tolerance)
    return "inexact" if kind == "value" and error <= min(bound, GROSS) else "wrong"


def epsilon_of(dtypes: Sequence[str]) -> float:
    """That of the coarsest float among them, or else of float32."""
    floats = [dtype for dtype in dtypes if dtype.startswith(("float", "bfloat"))]
    floats += ["float64" for dtype in dtypes if dtype == "complex128"]
    try:
        return max(map(numbers.epsilon, floats or ["float32"]))
    except TypeError:  # A saved report may name a dtype that numpy lacks here.
        return numbers.epsilon("float32")


@dataclass(frozen=True)
class Fault:
    """What is wrong with one kernel, and the results that show it."""

    name: str
    results: list[Result]
    """The one to read comes first."""

    @property
    def lead(self) -> Result:
        return self.results[0]

    @property
    def is_expected(self) -> bool:
        return self.lead.status == "xfailed"


def grouped(results: Iterable[Result]) -> list[Fault]:
    """The faults of results that are `named`, worst first. Expected ones are apart, and last."""
    groups = collections.defaultdict(list)
    for result in results:
        for finding in result.findings:
            groups[finding.fault or "", finding.status == "xfailed"].append(finding)
    found = [Fault(name, sorted(own, key=_reading_order)) for (name, _), own in groups.items()]
    return sorted(found, key=lambda f: (f.is_expected, min(map(worst_first, f.results))))


def unexpected(results: Iterable[Result]) -> list[Fault]:
    return [fault for fault in grouped(results) if not fault.is_expected]


def worst_first(result: Result) -> tuple[int, bool, bool, int]:
    """Within a severity, a NaN or a gross error comes before a small one."""
    is_mild = _manner(result) in (_VALUES, _ZERO_SIGN) and _relative(result) < GROSS
    return _rank(result), result.needs == "mistaken", is_mild, _plainness(result)


def _reading_order(result: Result) -> tuple[object, ...]:
    """Of one fault's results, the worst with the plainest inputs and the smallest case first."""
    size = math.inf if result.elements is None else result.elements
    is_direct = _scope(result) == _VALUES
    return _rank(result), _plainness(result), not is_direct, size, result.dtype != "float32"


def named(results: Sequence[Result]) -> list[Result]:
    """The results, with the name of its fault in each failure."""
    by_kernel = collections.defaultdict(list)
    results = [_with_facts(result) for result in results]
    for finding in (finding for result in results for finding in result.findings):
        if not finding.names_its_fault:
            by_kernel[_subject(finding)].append(finding)
    names = {
        id(finding): f"{subject}: {_description(group[0])}"
        for subject, findings in by_kernel.items()
        for group in with_one_cause(findings)
        for finding in group
    }

    def renamed(result: Result) -> Result:
        if not result.findings:
            return result
        others = [renamed(other) for other in result.other_faults]
        return result.changed(fault=names.get(id(result), result.fault), other_faults=others)

    return [renamed(result) for result in results]


def completed(results: Sequence[Result]) -> list[Result]:
    """As `named`, for a saved report: one of an earlier release has no severities or faults."""
    is_complete = all(f.fault and f.severity for result in results for f in result.findings)
    return list(results) if is_complete else named(results)


def with_one_cause(findings: Sequence[Result]) -> list[list[Result]]:
    """Groups of one kernel's failures. Each starts with its plainest, which explains the others."""
    groups: dict[_Key, list[Result]] = {}
    founders: dict[_Key, list[Result]] = collections.defaultdict(list)
    for finding in sorted(findings, key=_plainest_first):
        own = _key(finding)
        key = next((key for key in groups if _explains(founders[key], finding)), own)
        groups.setdefault(key, []).append(finding)
        if key == own:
            founders[key].append(finding)
    return list(groups.values())


class _Key(NamedTuple):
    """Failures that agree in all of this are taken for one fault."""

    manner: str
    scope: str
    needs: Needs | None
    severity: Severity | None


def _key(result: Result) -> _Key:
    if result.kit_error:
        return _Key(_KIT, "", None, None)
    return _Key(_manner(result), _scope(result), result.needs, result.severity)


def _plainest_first(result: Result) -> tuple[bool, int, int]:
    return _scope(result) != _VALUES, _plainness(result), _rank(result)


def _explains(founders: Sequence[Result], later: Result) -> bool:
    """Whether a fault is enough to cause a failure on harder inputs, or in another kind of call."""
    cause, effect = _key(founders[0]), _key(later)
    if cause.manner != effect.manner or cause.scope not in (_VALUES, effect.scope):
        return False
    if _plainness(founders[0]) > _plainness(later):
        return False
    if effect.needs in ("empty", "mistaken") and cause.needs != effect.needs:
        # A wrong computation cannot explain those, as they have nothing to compute.
        return cause.needs == "ordinary" and cause.manner not in (_VALUES, "not finite", "other")
    if cause.manner != _VALUES:
        return cause.manner != "other" or cause.scope == effect.scope
    errors = [_relative(founder) for founder in founders]
    is_as_large = _relative(later) >= min(errors) / NEAR
    is_as_small = _relative(later) <= max(errors) * NEAR
    if effect.scope == "gradients" and cause.scope != effect.scope:
        return is_as_large and is_as_small
    # A constant offset is a larger relative error where the right value is small.
    offset = max(founder.absolute_error or 0.0 for founder in founders)
    ratio = math.inf
    if offset and later.absolute_error and cause.needs == "ordinary":
        ratio = later.absolute_error / offset
    if effect.severity == "inexact":
        is_offset = effect.needs == "ordinary" and 1 / NEAR <= ratio <= NEAR
        return cause.severity == "inexact" or is_as_large or is_offset
    return is_as_small or ratio <= NEAR


def _manner(result: Result) -> str:
    if result.failure in NOT_FINITE:
        return "not finite"
    if result.failure == "value":
        return _ZERO_SIGN if result.relative_error == 0 else _VALUES
    if result.failure == "error":
        return f"raises {result.raised}".strip()
    return result.failure or "other"


def _scope(result: Result) -> str:
    """The kind of call that fails."""
    if result.family in ("shapes", "values") or result.needs == "mistaken":
        return _VALUES
    return result.check if result.family == "modes" else result.family


def _subject(result: Result) -> str:
    return f"{' + '.join(result.ops) or result.op} on {result.implementation}"


def _description(result: Result) -> str:
    manner, scope, needs, severity = _key(result)
    if manner == _KIT:
        return manner
    words = f"{severity} values" if manner == _VALUES else _WORDS.get(result.failure or "", manner)
    if scope != _VALUES and result.failure != "no_gradient":
        words += f" in {scope}"
    return words if needs in ("ordinary", None) else f"{words} on {needs} inputs"


def _rank(result: Result) -> int:
    return list(SEVERITIES).index(result.severity or "wrong")


def _plainness(result: Result) -> int:
    return list(NEEDS).index(result.needs or "ordinary")


def _relative(result: Result) -> float:
    return 1.0 if result.relative_error is None else min(result.relative_error, 1.0)


def _with_facts(result: Result) -> Result:
    """A failure that lacks its facts, as those of earlier releases do, with an estimate of them."""
    if not result.findings or (result.severity and result.needs):
        return result
    kind, error = _estimate(result)
    epsilon = epsilon_of([result.dtype])
    is_exact = not numbers.is_inexact(result.dtype) or error is None
    severity = severity_of(kind, math.inf if is_exact else error or 0.0, 0.0, epsilon)
    needs = _NEEDS_OF_CHECKS.get(result.check.rpartition(".")[2], "ordinary")
    return result.changed(
        failure=kind,
        severity=result.severity or ("error" if result.kit_error else severity),
        needs=result.needs or ("mistaken" if result.family == "inputs" else needs),
        relative_error=error,
    )


_NEEDS_OF_CHECKS: dict[str, Needs] = {
    "special": "special",
    "empty": "empty",
    **dict.fromkeys(("edges", "rows", "sweep"), "extreme"),
}


def _estimate(result: Result) -> tuple[FailureKind, float | None]:
    """The kind of failure and its relative error, from the worst element."""
    worst = result.detail and result.detail.worst
    if not worst:
        return result.failure or ("crash" if result.status == "crashed" else "other"), None
    try:
        got, expected = (complex(text.replace(" ", "")) for text in (worst.got, worst.expected))
    except ValueError:
        return result.failure or "value", None
    size, distance = (math.hypot(z.real, z.imag) for z in (expected, got - expected))
    if math.isfinite(distance):
        error = distance / size if size else math.inf
        return result.failure or "value", error if math.isfinite(error) else None
    actual = math.hypot(got.real, got.imag)
    kind: FailureKind = "nan" if math.isnan(actual) else "infinity"
    return result.failure or ("finite" if math.isfinite(actual) else kind), None
