"""Compares a run with an earlier report, so that a lost kernel is seen."""

import collections
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from opdock_conformance.errors import UsageError
from opdock_conformance.options import Options, selects_check
from opdock_conformance.results import PASSING, Report, Result, Task


class Baseline:
    """The checks that passed in a saved report, of those that the run's filters select."""

    def __init__(self, path: Path, options: Options) -> None:
        report = Report.load(path)
        if report.profile == "full" and options.profile != "full":
            raise UsageError(f"the baseline {path} is of the full profile: add --profile full")
        self._path, self._has_device = path, options.device is not None
        self._passed = {
            result.id: result
            for result in report.results
            if result.status in PASSING and _is_selected(result, options)
        }

    def missing_from(self, tasks: Sequence[Task]) -> list[str]:
        """A problem for each kernel with checks that passed, and that the plan lacks."""
        passed = list(self._passed.values())
        if self._has_device and tasks:
            backends = {task.backend for task in tasks}
            passed = [result for result in passed if result.backend in backends]
        if not passed:
            return [f"baseline {self._path}: none of the checks that passed there is selected"]
        planned = {task.id for task in tasks}
        return self._problems([(old, "no longer exist") for old in passed if old.id not in planned])

    def regressions(self, results: Sequence[Result]) -> list[str]:
        """A problem for each kernel with checks that passed, and that have another status now."""
        return self._problems(
            [
                (result, f"are now {result.status}")
                for result in results
                if result.id in self._passed and result.status not in PASSING
            ]
        )

    def _problems(self, changes: Sequence[tuple[Result, str]]) -> list[str]:
        groups = collections.defaultdict(list)
        for result, change in changes:
            groups[f"{result.op}/{result.kernel}/{result.backend}", change].append(result)
        problems = []
        for (kernel, change), results in groups.items():
            dtypes = ", ".join(dict.fromkeys(result.dtype for result in results))
            problems.append(
                f"baseline {self._path}: checks of {kernel} that passed {change}: "
                f"{len(results)} in {dtypes}, such as {results[0].id}"
            )
        return problems


def _is_selected(result: Result, options: Options) -> bool:
    filters = (
        (result.plugin, options.plugins),
        (result.op, options.ops),
        (result.kernel, options.kernels),
        (result.dtype, options.dtypes),
    )
    for name, wanted in filters:
        if wanted and not any(fnmatchcase(name, pattern) for pattern in wanted):
            return False
    if options.checks and not any(selects_check(p, result.check) for p in options.checks):
        return False
    return result.checks_version <= options.checks_version
