"""Runs one task: draws its cases, runs them, and shrinks the first that fails."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from opdock import ExpectedFailure, SchemaError, UnsupportedError
from opdock_conformance.assignment import Assignment, Evidence, Progress
from opdock_conformance.checks import checks_for
from opdock_conformance.checks.check import Check, NotApplicable, Skip
from opdock_conformance.compare import Failure, KitError
from opdock_conformance.expectations import covering
from opdock_conformance.results import Result, Status, Task
from opdock_conformance.sampling.cases import Case, Recipe
from opdock_conformance.sampling.shrink import shrink
from opdock_conformance.subject import Subject
from opdock_conformance.subjects import Subjects

MAX_MESSAGE = 1500
MIN_VALID_SHARE = 0.25
"""A check does not pass if fewer of its recipes than this make a valid call."""
MAX_UNSUPPORTED = 4
"""A kernel that supports none of this many cases is taken to support none."""
MAX_HISTORY = 12
"""How many of the kernel's earlier tasks a failure's script can run again."""

_OUT_OF_MEMORY = (MemoryError, tf.errors.ResourceExhaustedError)


class Judge:
    """`announce` is told of each case before it runs, so that a crash can be attributed to it."""

    def __init__(
        self, subjects: Subjects, announce: Callable[[Progress], None] = lambda _: None
    ) -> None:
        self._subjects, self._announce = subjects, announce
        self._subject: Subject | None = None
        self._history: list[Task] = []

    def judge(self, assignment: Assignment) -> Evidence:
        task = assignment.task
        subject = self._subject_of(task)
        subject.slack_elements = 0
        earlier, self._history = tuple(self._history), [*self._history[1 - MAX_HISTORY :], task]
        check = checks_for(subject)[task.check]
        search = _Search(subject, check, assignment, self._announce, earlier)
        try:
            fault = search.run()
        except Skip as reason:
            return Evidence(Result.of(task, "skipped", str(reason)))
        if fault is None:
            return Evidence(
                search.result_without_fault(),
                exercised=subject.exercised,
                # A kernel that is known to mishandle mistakes can damage memory and still pass.
                spoils_worker=search.has_made_mistakes and bool(assignment.expected),
            )
        return search.evidence(fault)

    def _subject_of(self, task: Task) -> Subject:
        """The last task's subject if it is the same, since its memo holds shared work."""
        last = self._history[-1] if self._history else None
        if last and (last.op, last.kernel, last.device) != (task.op, task.kernel, task.device):
            last, self._history = None, []
        if not (self._subject and last and (last.dtype, last.types) == (task.dtype, task.types)):
            self._subject = self._subjects.of_task(task)
        return self._subject


@dataclass(frozen=True)
class _Fault:
    case: Case
    error: BaseException
    entry: ExpectedFailure | None = None
    """The expected failure that covers it."""


@dataclass
class _Search:
    """The search for a failing case in one task."""

    subject: Subject
    check: Check
    assignment: Assignment
    announce: Callable[[Progress], None]
    earlier: tuple[Task, ...]
    judged: int = 0
    invalid: list[SchemaError] = field(default_factory=list)
    skipped: collections.Counter[str] = field(default_factory=collections.Counter)
    """By their reason, the cases that the kernel may refuse and did."""
    inapplicable: NotApplicable | None = None
    unshrunk: Evidence | None = None
    has_made_mistakes: bool = False

    def run(self) -> _Fault | None:
        """The first fault that no expected failure covers, else the first that one does."""
        known = None
        for number, case in enumerate(self._cases()):
            if isinstance(case, _Fault):
                return case
            if number in self.assignment.crashed:
                self.judged += 1
                continue
            fault = self._count_and_run(number, case)
            if fault and fault.entry is None:
                return self._smallest(fault)
            known = known or fault
            if fault and fault.entry and not fault.entry.is_narrow:
                break
            if self.judged == self.check.case_limit(self.subject):
                break
            if not self.judged and self.skipped.total() >= self._max_skipped:
                break
        return (self._one_element(known) or known) if known else self._lack_of_cases()

    def evidence(self, fault: _Fault) -> Evidence:
        status: Status = "crashed" if isinstance(fault.error, _OUT_OF_MEMORY) else "failed"
        return Evidence(
            self.result(status, describe(fault.error)),
            fault.case,
            fault.error.worst if isinstance(fault.error, Failure) else None,
            self.subject.exercised,
            earlier=self.earlier,
            covered_by=self.assignment.expected.index(fault.entry) if fault.entry else None,
            is_kit_error=isinstance(fault.error, KitError),
            spoils_worker=fault.case.mistake is not None,
        )

    def result(self, status: Status, message: str = "", unsupported: bool = False) -> Result:
        task = self.assignment.task
        return Result.of(
            task,
            status,
            message,
            cases=self.judged,
            declared_tolerance=self.subject.declared_tolerance(task.dtype),
            slack_elements=self.subject.slack_elements,
            unsupported=unsupported,
        )

    def result_without_fault(self) -> Result:
        if self.judged:
            notes = (f"skipped {n} of its cases: {reason}" for reason, n in self.skipped.items())
            return self.result("passed", "\n".join(notes))
        if self.skipped:
            return self.result("skipped", next(iter(self.skipped)), unsupported=True)
        reason = self.inapplicable or "the op allows none of this check's cases"
        return self.result("skipped", str(reason))

    @property
    def _max_skipped(self) -> float:
        """Finding out that a runtime lacks an op takes a conversion each time."""
        return MAX_UNSUPPORTED if self.subject.kernel.only_when_named else float("inf")

    # Drawing.

    def _cases(self) -> Iterator[Case | _Fault]:
        """The valid cases. A fault in drawing one ends them."""
        case = Case(Recipe(0))
        try:
            for recipe in self.check.recipes():
                case = Case(recipe)
                if self.subject.spec.prepare:  # It may run a kernel too.
                    self.announce(Progress(None, case))
                try:
                    case = self.subject.sampler.valid_case(recipe)
                except SchemaError as error:
                    self.invalid.append(error)
                    continue
                yield from self.check.split(self.subject, case) if self.check.split else [case]
        except UnsupportedError as error:
            self.skipped[str(error)] += 1
        except Exception as error:
            message = f"drawing the case raised {describe(error)}"
            yield self._fault(
                case, Failure(message) if self.subject.spec.prepare else KitError(message)
            )

    def _lack_of_cases(self) -> _Fault | None:
        valid = self.judged + self.skipped.total()
        tried = valid + len(self.invalid)
        # A traced check stops at its first valid case, however many were refused before it.
        has_enough = valid > 0 if self.check.traces else valid >= MIN_VALID_SHARE * tried
        if has_enough or not self.invalid or self.check.may_be_empty:
            return None
        drawn = f"only {valid} of {tried} cases were valid" if valid else "no valid case was drawn"
        return _Fault(Case(Recipe(0)), KitError(f"{drawn}: {self.invalid[0]}"))

    # Running.

    def _count_and_run(self, number: int, case: Case) -> _Fault | None:
        self.has_made_mistakes |= case.mistake is not None
        try:
            fault = self._run(number, case)
        except NotApplicable as reason:
            self.inapplicable = reason
            return None
        except UnsupportedError as reason:
            self.skipped[str(reason)] += 1
            return None
        self.judged += 1
        if case.recipe.scenario is None and case.mistake is None:
            self.subject.note(case.with_dtypes(self.subject.schema))
        return fault

    def _run(self, number: int | None, case: Case) -> _Fault | None:
        self.announce(Progress(number, case, self._attrs(case), self.unshrunk))
        try:
            self.check.run(self.subject, case)
        except (Skip, NotApplicable, UnsupportedError):
            raise
        except (Exception, SystemExit) as error:
            if case.optional_because and isinstance(error, tf.errors.OpError):
                raise UnsupportedError(case.optional_because) from error
            return self._fault(case, error)
        return None

    def _fault(self, case: Case, error: BaseException) -> _Fault:
        """The first part of the error that no expected failure covers, or else all of it."""
        entry = self._covering(case, error)
        if entry and entry.is_narrow and isinstance(error, Failure):
            for other in error.others:
                if self._covering(case, other) is None:
                    return _Fault(case, other)
        return _Fault(case, error, entry)

    def _covering(self, case: Case, error: BaseException) -> ExpectedFailure | None:
        if isinstance(error, KitError) or not self.assignment.expected:
            return None
        named = error.case if isinstance(error, Failure) else None
        wrong = named or _element(case, error) or case
        return covering(self.assignment.expected, describe(error), self._attrs(wrong), wrong.inputs)

    def _attrs(self, case: Case) -> dict[str, object]:
        return {**case.all_attrs(self.subject.schema), **self.subject.all_types}

    # Shrinking.

    def _smallest(self, fault: _Fault) -> _Fault:
        if isinstance(fault.error, _OUT_OF_MEMORY) or fault.case.mistake:
            return fault

        def attempt(recipe: Recipe) -> tuple[Recipe, _Fault] | None:
            try:
                case = self.subject.sampler.draw(recipe)
            except Exception:  # A simpler recipe need not be a valid one.
                return None
            if case.optional_because and not fault.case.optional_because:
                return None  # A rare feature makes no case simpler, and has faults of its own.
            again = self._fails_alike(case, fault)
            return (case.recipe, again) if again else None

        self.unshrunk = self.evidence(fault)
        self.announce(Progress(None, fault.case, unshrunk=self.unshrunk))
        if element := self._one_element(fault):
            return element
        return shrink(self.subject.sampler, fault.case.recipe, fault, attempt)

    def _one_element(self, fault: _Fault) -> _Fault | None:
        element = _element(fault.case, fault.error)
        return self._fails_alike(element, fault) if element else None

    def _fails_alike(self, case: Case, fault: _Fault) -> _Fault | None:
        try:
            again = self._run(None, case)
        except (NotApplicable, UnsupportedError):
            return None
        if again and type(again.error) is type(fault.error) and again.entry is fault.entry:
            return again
        return None


def _element(case: Case, error: BaseException) -> Case | None:
    """The one element at which an elementwise case has a wrong value."""
    if (
        case.is_elementwise
        and isinstance(error, Failure)
        and error.worst
        and error.shape is not None
    ):
        # The check may have drawn a further case, and a gradient has the shape of only one input.
        with contextlib.suppress(ValueError):
            return (error.case or case).element(error.shape, tuple(error.worst.index))
    return None


def describe(error: BaseException) -> str:
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    if isinstance(error, tf.errors.OpError):  # Leave out the Python stack of each node.
        text = re.sub(r"(?s)Graph execution error:.*\n\n(?=\S)", "", text)
        text = re.split("Python Code Location:|Stack trace for op definition:", text)[0]
    # Numbers that TensorFlow makes up differ from run to run.
    text = re.sub(r"(__\w*?(?:inference|forward|backward)\S*?)_\d+\b", r"\1", text).strip()
    if not isinstance(error, Failure):
        text = f"{type(error).__name__}: {text}"
    if len(text) > MAX_MESSAGE:
        return f"{text[: MAX_MESSAGE // 2]} ... {text[-MAX_MESSAGE // 2 :]}"
    return text
