"""Decides which results of an earlier report still stand."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from opdock_conformance.errors import UsageError
from opdock_conformance.expected.matching import names
from opdock_conformance.messages import Setup
from opdock_conformance.parts.settings import difference
from opdock_conformance.results import (
    CHAIN_CHECK,
    MODEL_CHECK,
    DeclaredTolerance,
    Report,
    Result,
    Task,
)


def standing(
    path: Path, old: Report, new: Report, tasks: Sequence[Task], setup: Setup
) -> dict[str, Result]:
    """By id, what passed and would pass again. `new` has this run's settings and environment."""
    if not old.date:
        raise UsageError(f"cannot resume {path}: it is of an earlier release, with other cases")
    if cause := difference(old, new):
        raise UsageError(f"cannot resume {path}: it and this run differ in {cause}")
    devices = {task.id: task.device for task in tasks if not task.skipped_because}
    return {
        result.id: result
        for result in old.results
        if result.status == "passed" and devices.get(result.id, "") == result.device
        if not any(entry.must_fail and names(entry, result) for entry in setup.entries)
        if _applying(old.tolerances, result) == _applying(setup.tolerances, result)
    }


def not_run_again(old: Result) -> Result:
    """An old result that does not stand, for the report of a run that was interrupted before it.

    A pass must not stay one, or the next run would keep it.
    """
    if old.status != "passed":
        return old
    return Result.of(old, "skipped", "it has to run again, and the run was interrupted")


def _applying(tolerances: Sequence[DeclaredTolerance], result: Result) -> list[DeclaredTolerance]:
    """In their order, since the first counts. A model or a chain may hold any op."""
    has_any_op = result.check in (MODEL_CHECK, CHAIN_CHECK)
    return [each for each in tolerances if has_any_op or fnmatchcase(result.op, each.op)]
