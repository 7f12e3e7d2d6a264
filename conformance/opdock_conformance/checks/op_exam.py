"""A check of the table, bound to one kernel."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from opdock import Example, SchemaError, UnsupportedError
from opdock.extend.testing import Request, Values
from opdock_conformance import progress
from opdock_conformance.checks.exam import Exam
from opdock_conformance.checks.spec import CheckSpec
from opdock_conformance.execution import raw
from opdock_conformance.execution.errors import describe
from opdock_conformance.messages import Progress
from opdock_conformance.oracle.failures import Failure, KitError
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.budget import Standing
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject, Tally

MIN_VALID_SHARE = 0.25
"""A check does not pass if fewer of its requests than this make a valid call."""
MAX_REFUSALS_OF_A_RUNTIME = 4
"""Finding out that a runtime lacks an op takes a conversion each time."""
_VALUES_OF_CHECKS: Mapping[str, Values] = {
    "values.special": "special",
    "values.rows": "rows",
    "values.sweep": "sweep",
}
"""The kinds of values that change how an example is compared."""


class OpExam(Exam):
    def __init__(self, subject: Subject, check: CheckSpec) -> None:
        self._subject, self._check = subject, check
        self.tally = subject.tally = Tally()
        self.seeks = check.seeks
        self.max_shrink_attempts = 120
        if check.traces:
            self.max_cases = 3 if subject.budget.is_ample else 1
            self.max_shrink_attempts = 30
            if subject.schema.optional_inputs:  # With them, and without.
                self.max_cases += 1
        if subject.kernel.is_runtime:
            self.max_refusals = MAX_REFUSALS_OF_A_RUNTIME
            self.max_shrink_attempts = 24 if subject.budget.is_thorough else 4

    def cases(self) -> Iterator[Case]:
        """The valid ones. A check that is here only for an example draws none."""
        check, valid, invalid = self._check, 0, []
        refusals: list[UnsupportedError] = []
        if not check.reaches(self._subject):
            return
        for wanted in check.cases(self._subject):
            try:
                case = wanted if isinstance(wanted, Case) else self._drawn(wanted)
            except SchemaError as error:
                if isinstance(wanted, Request) and wanted.is_given:
                    raise KitError(
                        f"no valid call has the sizes that were asked for: {error}"
                    ) from None
                invalid.append(error)
                continue
            except UnsupportedError as refusal:  # Of a kernel that `prepare` runs.
                refusals.append(refusal)
                if not valid and len(refusals) >= self.max_refusals:
                    break
                continue
            valid += 1
            yield from check.split(self._subject, case) if check.split else [case]
        if refusals:
            raise refusals[0]
        # A traced check needs one valid case, however many were refused before it.
        needed = 1 if check.traces else math.ceil(MIN_VALID_SHARE * (valid + len(invalid)))
        if invalid and valid < needed and not check.may_be_empty:
            share = f"only {valid} of {valid + len(invalid)} cases were valid"
            raise KitError(f"{share if valid else 'no valid case was drawn'}: {invalid[0]}")

    def run(self, case: Case) -> None:
        if self._subject.kernel.is_runtime and case.inputs:
            raw.try_in_a_graph(Oracle(self._subject, case))
        self._check.run(self._subject, case)
        if case.scenario is None and case.mistake is None:
            self._subject.note(case.with_dtypes(self._subject.schema))

    def attrs(self, case: Case) -> Mapping[str, Any]:
        return {**case.all_attrs(self._subject.schema), **self._subject.all_types}

    def example_case(self, example: Example) -> Case | None:
        if not is_for(example, self._subject, self._check):
            return None
        case = self._subject.sampler.example_case(example)
        if case is None:
            return None
        if self._check.split:  # Such a check's cases are mistakes.
            return replace(case, mistake="the inputs of a known defect's example")
        if values := _VALUES_OF_CHECKS.get(self._check.id):
            return replace(case, request=replace(case.request, values=values))
        return case

    def smaller(self, case: Case) -> Iterator[Case]:
        return self._subject.sampler.smaller(case) if case.is_as_drawn else iter(())

    def _drawn(self, request: Request) -> Case:
        runs_a_kernel = self._subject.spec.prepare is not None
        progress.announce(Progress(case=Case(request)))
        try:
            return self._subject.sampler.valid_case(request)
        except (SchemaError, UnsupportedError):
            raise
        except Exception as error:
            message = f"drawing the case raised {describe(error)}"
            failure = Failure.of_error(error, message) if runs_a_kernel else KitError(message)
            failure.case = Case(request)
            raise failure from error


def is_for(example: Example, subject: Subject, check: CheckSpec) -> bool:
    """Whether the example runs in this check. Of a dtype's variants, it takes those that fit."""
    if example.dtype != subject.dtype or not fnmatchcase(check.id, example.check):
        return False
    asked = {name: example.arguments[name] for name in subject.types if name in example.arguments}
    if not asked:
        return subject.standing < Standing.OTHER_TYPES
    return asked.items() <= subject.types.items()
