"""What the judge needs of any check, whether its cases come from an op or from a model."""

import abc
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opdock import Example
from opdock_conformance.messages import Evidence
from opdock_conformance.oracle.failures import Failure
from opdock_conformance.results import Task
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Tally


class Skip(Exception):
    """The check cannot run here."""


class Exam(abc.ABC):
    """One check of one thing under test: its cases, and a function that fails by raising."""

    tally: Tally
    max_cases: float = math.inf
    max_refusals: float = math.inf
    """A kernel that supports none of this many cases is taken to support none."""
    max_shrink_attempts = 0
    """It is a count and not a time, so that runs are repeatable."""
    seeks: Sequence[str] = ()
    """The kinds of failure that it looks for, if it is only a few."""

    @abc.abstractmethod
    def cases(self) -> Iterator[Case]:
        """May raise as `run` does, which ends the cases."""

    @abc.abstractmethod
    def run(self, case: Case) -> None:
        """Raise for a fault, or `UnsupportedError`, `Skip` or `NotApplicable` for no verdict."""

    @abc.abstractmethod
    def attrs(self, case: Case) -> Mapping[str, Any]:
        """All of the case's attributes, with defaults and type attributes."""

    def example_case(self, example: Example) -> Case | None:
        """A known defect's example as a case, or None if it is not for this check."""
        return None

    def smaller(self, case: Case) -> Iterator[Case]:
        """Simpler cases to try when this one fails, the boldest steps first."""
        return iter(())

    def parts(self, task: Task, failure: Failure) -> Iterator[tuple[Task, "Exam"]]:
        """The causes of a failure, each of which gets a result of its own in place of this one."""
        return iter(())

    def completed(self, evidence: Evidence) -> Evidence:
        """The evidence, with what only this exam knows."""
        return evidence
