"""What the parent process asks of a worker, and what the worker answers."""

from dataclasses import dataclass, field

from opdock import ExpectedFailure
from opdock_conformance.results import Result, Task, Worst
from opdock_conformance.sampling.cases import Case


@dataclass(frozen=True)
class Assignment:
    task: Task
    expected: tuple[ExpectedFailure, ...] = ()
    """The expected failures that name this task. A failure that one covers is not shrunk."""
    crashed: tuple[int, ...] = ()
    """The numbers of the cases that killed earlier workers as expected, and are left out."""


@dataclass(frozen=True)
class Progress:
    """Sent before a case runs, so that a crash can be attributed to it."""

    number: int
    case: Case


@dataclass(frozen=True)
class Evidence:
    """What a worker found in one task."""

    result: Result
    case: Case | None = None
    worst: Worst | None = None
    exercised: set[tuple[str, str]] = field(default_factory=set)
    earlier: tuple[Case, ...] = ()
    """The cases that must run first for this one to fail."""
