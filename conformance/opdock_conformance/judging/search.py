"""The search for the faults that one exam can show."""

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opdock import ExpectedFailure, Symptom, UnsupportedError
from opdock_conformance import progress
from opdock_conformance.checks.exam import Exam, Skip
from opdock_conformance.execution.errors import REFUSALS, as_failure, gist
from opdock_conformance.expected.known import Expectations
from opdock_conformance.expected.matching import covers, matches
from opdock_conformance.faults import GROSS, NOT_FINITE
from opdock_conformance.judging.facts import Facts, barely_overflows, facts_of, needs_of
from opdock_conformance.messages import Crash, Progress
from opdock_conformance.oracle.failures import Failure, KitError, NotApplicable
from opdock_conformance.results import Identity, Needs
from opdock_conformance.sampling.cases import Case

MAX_CRASHES = 16
"""After this many expected ones, each of which costs a worker, the later cases do not run."""
MAX_UNEXPECTED_CRASHES = 3
"""A single one is enough if it is a hang, which costs the whole time limit."""
_ABORTS_IN_A_GRAPH = "TensorFlow cannot put it into a graph: its shape function aborts"


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong in one case."""

    case: Case | None
    failure: Failure
    symptom: Symptom
    entry: ExpectedFailure | None
    """The expected failure that covers it."""
    facts: Facts

    @property
    def is_gross(self) -> bool:
        """Whether it is a finite value of which no digit is right."""
        error = self.facts.relative_error
        is_wrong = self.symptom.kind == "value" and self.facts.severity == "wrong"
        return is_wrong and (error is None or error >= GROSS)

    @property
    def sort(self) -> Hashable:
        """Of the faults that agree in this, one is enough to keep."""
        kind = "not finite" if self.symptom.kind in NOT_FINITE else self.symptom.kind
        how = kind, self.symptom.raised, self.is_gross, isinstance(self.failure, KitError)
        return id(self.entry), self.facts.severity, self.facts.needs, *how


@dataclass
class Search:
    """Runs the known defects' examples and the exam's cases, and keeps a fault of each sort."""

    task: Identity
    exam: Exam
    expectations: Expectations

    found: dict[Hashable, Fault] = field(default_factory=dict)
    """The first fault of each sort."""
    symptoms: list[Symptom] = field(default_factory=list)
    """Of every fault that no entry covers, so that an update can record them all."""
    fixed: list[ExpectedFailure] = field(default_factory=list)
    """The entries that name this task, and whose example has passed."""
    judged: int = 0
    refused: collections.Counter[str] = field(default_factory=collections.Counter)
    """By their reason, the cases that the kernel may refuse and did."""
    inapplicable: str = ""
    has_made_mistakes: bool = False
    _is_over: bool = False
    _crashed: frozenset[int | None] = frozenset()
    _end: float = math.inf
    """The number of the first case that does not run."""
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    _latest_needs: tuple[object, object, Needs] | None = None

    @property
    def unexpected(self) -> list[Fault]:
        return [fault for fault in self.found.values() if not fault.entry]

    @property
    def expected(self) -> list[Fault]:
        return [fault for fault in self.found.values() if fault.entry]

    def run(self, crashes: Sequence[Crash] = ()) -> None:
        """Raises `Skip`, unless it has found a fault. `crashes` are those of earlier workers."""
        self._crashed = frozenset(crash.number for crash in crashes)
        unexpected = []
        for crash in crashes:
            if crash.is_tensorflows:
                self.refused[_ABORTS_IN_A_GRAPH] += 1
                self._is_over |= self.refused.total() >= self.exam.max_refusals
                continue
            self.judged += 1
            fault = self._fault(crash.case, Failure(crash.message, "crash"))
            self._record([fault])
            if not fault.entry:
                unexpected.append(crash)
        self._is_over |= None in self._crashed
        is_costly = len(unexpected) >= MAX_UNEXPECTED_CRASHES or len(crashes) >= MAX_CRASHES
        if is_costly or any(crash.passed_a_limit for crash in unexpected):
            self._end = max(crash.number or 0 for crash in crashes)
        try:
            self._run_examples()
            self._run_cases()
        except UnsupportedError as reason:  # These are from making a case.
            self.refused[str(reason)] += 1
        except Failure as failure:
            self._record(self.faults_of(failure.case, failure))
        except Skip:
            if not self.found:
                raise

    def faults_in(self, case: Case) -> Iterable[Fault]:
        """Run one case. Raises `UnsupportedError`, `NotApplicable` or `Skip` for no verdict."""
        try:
            self.exam.run(case)
        except (Skip, NotApplicable, UnsupportedError):
            raise
        except (Exception, SystemExit) as error:
            if case.optional_because and isinstance(error, REFUSALS):
                raise UnsupportedError(f"{case.optional_because} ({gist(error)})") from error
            return self.faults_of(case, as_failure(error))
        return []

    def faults_of(self, case: Case | None, first: Failure) -> Iterator[Fault]:
        """The case's faults, as far as they can change the verdict."""
        try:
            for failure in first.with_others():
                yield (fault := self._fault(case, failure))
                if self._is_decisive(fault):
                    return
        except Failure as late:  # The others are worked out only now, which may itself fail.
            yield self._fault(case, late)

    def _run_examples(self) -> None:
        for example, entry in self.expectations.examples:
            case = None if self._is_over else self.exam.example_case(example)
            if case and self._passes(case) and any(entry is e for e in self.expectations.entries):
                self.fixed.append(entry)

    def _run_cases(self) -> None:
        cases, enough = self.exam.cases(), self.judged + self.exam.max_cases
        while not self._is_over and self.judged < enough and (case := next(cases, None)):
            self._passes(case)
            self._is_over |= not self.judged and self.refused.total() >= self.exam.max_refusals

    def _passes(self, case: Case) -> bool:
        """Run the case, and record what it shows."""
        number = next(self._numbers)
        self._is_over |= number >= self._end
        if self._is_over or number in self._crashed:
            return False
        self.has_made_mistakes |= case.mistake is not None
        progress.announce(Progress(number, case))
        try:
            faults = list(self.faults_in(case))
        except NotApplicable as reason:
            self.inapplicable = self.inapplicable or str(reason)
            return False
        except UnsupportedError as reason:
            self.refused[str(reason)] += 1
            return False
        self.judged += 1
        self._record(faults)
        return not faults

    def _record(self, of_one_case: Iterable[Fault]) -> None:
        faults = list(of_one_case)
        self.symptoms += [replace(fault.symptom, inputs={}) for fault in faults if not fault.entry]
        self._is_over |= any(map(self._is_decisive, faults))
        values = [fault for fault in faults if fault.symptom.kind == "value"]
        with_values = {id(fault.entry) for fault in values}
        with_wrong_values = {id(f.entry) for f in values if f.facts.severity == "wrong"}
        for fault in faults:
            # Among many wrong elements, some are nearly right by chance, and some overflow.
            if fault.facts.severity == "inexact" and id(fault.entry) in with_wrong_values:
                continue
            if barely_overflows(self.task, fault.symptom) and id(fault.entry) in with_values:
                continue
            self.found.setdefault(fault.sort, fault)

    def _fault(self, case: Case | None, failure: Failure) -> Fault:
        symptom, wrong = failure.symptom, failure.case or case
        if wrong:
            symptom = replace(symptom, attrs=self.exam.attrs(wrong), inputs=wrong.inputs)
        entries = () if isinstance(failure, KitError) else self.expectations.entries
        broadest_first = sorted(entries, key=lambda entry: entry.is_narrow)
        entry = next((entry for entry in broadest_first if covers(entry, symptom)), None)
        facts = facts_of(self.task, symptom, self._needs_of(case or wrong, symptom.inputs))
        if isinstance(failure, KitError):
            facts = facts._replace(severity="error")
        return Fault(case, failure, symptom, entry, facts)

    def _needs_of(self, case: Case | None, inputs: Mapping[str, Any]) -> Needs:
        """It reads all inputs, so it is kept for the hundreds of wrong elements of one call."""
        latest = self._latest_needs
        if not (latest and latest[0] is case and latest[1] is inputs):
            latest = self._latest_needs = case, inputs, needs_of(self.task, case, inputs)
        return latest[2]

    def _is_decisive(self, fault: Fault) -> bool:
        """Whether no further fault could matter. An entry that is not narrow would cover it too."""
        entry, sought = fault.entry, self.exam.seeks
        if entry is None:
            return isinstance(fault.failure, KitError)
        if sought and all(matches(kind, entry.failure) for kind in sought):
            entry = replace(entry, failure="")
        return not entry.is_narrow
