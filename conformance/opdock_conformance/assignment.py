"""What the parent process asks of a worker, and what the worker answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opdock import ExpectedFailure
from opdock_conformance.results import Result, Task, Worst
from opdock_conformance.sampling.cases import Case


@dataclass(frozen=True)
class PlanRequest:
    """Asks for the `Plan`."""

    entries: tuple[ExpectedFailure, ...]
    """The expected failures in the user's file."""


@dataclass(frozen=True)
class Plan:
    """What a run will do. A task that cannot run here is already its skipped `Result`."""

    tasks: list[Task]
    expected: list[tuple[str, ExpectedFailure]]
    """What each plugin expects of its own kernels."""
    attr_values: dict[str, dict[str, list[str]]]
    problems: list[str]
    environment: dict[str, str]
    stale: list[str] = field(default_factory=list)
    """The expected failures that name no check, from `expectations.find_stale`."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the report, such as which ops were left out and how to run them."""


@dataclass(frozen=True)
class Assignment:
    """Asks for the `Evidence` of one task."""

    task: Task
    expected: tuple[ExpectedFailure, ...] = ()
    """The expected failures that name this task. A failure that one covers is not shrunk."""
    crashed: tuple[int, ...] = ()
    """The numbers of the cases that killed earlier workers as expected, and are left out."""


@dataclass(frozen=True)
class Progress:
    """Announced before a case runs, so that a crash can be attributed to it."""

    number: int | None
    """The case's place in its task. None while a failure is being shrunk."""
    case: Case
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """All of the case's attributes, with defaults and type attributes."""
    unshrunk: "Evidence | None" = None
    """The failure that is being shrunk, so that it survives a crash in a smaller case."""


@dataclass(frozen=True)
class Evidence:
    """What a worker found in one task. Expected failures have not changed its status yet."""

    result: Result
    case: Case | None = None
    worst: Worst | None = None
    exercised: set[tuple[str, str]] = field(default_factory=set)
    earlier: tuple[Task, ...] = ()
    """The tasks that this worker ran before on this kernel, on which the failure may depend."""
    covered_by: int | None = None
    """The index in `Assignment.expected` of the entry that covers the failure."""
    is_kit_error: bool = False
    """The reference or the sampler raised, which is never an expected failure."""
    spoils_worker: bool = False
    """A mistaken input reached a kernel and may have corrupted memory: replace the worker."""


@dataclass(frozen=True)
class CrashQuestion:
    """Asks for the index of the entry that covers a crash, or None.

    A worker answers it, since an entry's `when` is a plugin's code and may import TensorFlow.
    """

    expected: tuple[ExpectedFailure, ...]
    message: str
    progress: Progress
