"""A run of the kit, from the plan to the report. This process never imports TensorFlow."""

import collections
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from opdock_conformance.expectations import Expectations, Finding, pattern
from opdock_conformance.expected_file import ExpectedFile
from opdock_conformance.options import Options
from opdock_conformance.results import Report, Result, Task, Unexercised
from opdock_conformance.scripts import with_detail
from opdock_conformance.workers.launcher import StartMethod
from opdock_conformance.workers.pickling import pickle_plugins
from opdock_conformance.workers.pool import Pool

MAX_DEFAULT_JOBS = 8


class Run:
    """Owns the workers; use it as a context manager. `plugins` are as for `opdock.Registry`."""

    def __init__(
        self,
        options: Options,
        plugins: Sequence[object] | None = None,
        jobs: int | None = None,
        expected: ExpectedFile | None = None,
        start_method: StartMethod = "auto",
    ) -> None:
        if expected:
            options = replace(options, tolerances=options.tolerances + expected.tolerances)
        self._options, self._file = options, expected
        self._pickled_plugins = None if plugins is None else pickle_plugins(plugins)
        self._exercised: dict[tuple[str, str], set[tuple[str, str]]] = collections.defaultdict(set)
        self._pool = Pool(options, self._pickled_plugins, jobs or _default_jobs(), start_method)
        try:
            self.plan = self._pool.plan(expected.entries if expected else ())
            self.expectations = self._read_expectations()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def findings(self, tasks: Sequence[Task]) -> Iterator[Finding]:
        """Run the tasks, and give what each found as it ends."""
        yield from (Finding(task) for task in tasks if isinstance(task, Result))
        runnable = [task for task in tasks if not isinstance(task, Result)]
        for evidence in self._pool.run([self.expectations.assignment(task) for task in runnable]):
            result = with_detail(evidence, self._options, self._pickled_plugins)
            if evidence.exercised:
                self._exercised[result.op, result.kernel] |= evidence.exercised
            entry = None
            if evidence.covered_by is not None:
                entry = self.expectations.entries_for(result)[evidence.covered_by]
            yield Finding(result, entry, evidence.is_kit_error)

    def results(self, tasks: Sequence[Task]) -> Iterator[Result]:
        """Run the tasks, and give their results before expected failures are applied."""
        return (finding.result for finding in self.findings(tasks))

    def update_expected(self, findings: Sequence[Finding]) -> None:
        """Rewrite the file of expected failures, so that these findings are as expected."""
        if self._file:
            self._file.update(self._in_order(findings), self.plan, self._options.checks_version)
            self.expectations = self._read_expectations()

    def report(self, findings: Sequence[Finding]) -> Report:
        return Report(
            checks_version=self._options.checks_version,
            environment=self.plan.environment,
            profile=self._options.profile,
            seed=self._options.seed,
            results=[self.expectations.apply(finding) for finding in self._in_order(findings)],
            problems=self.problems(),
            unexercised=self._unexercised(),
            notes=self.plan.notes,
            tolerances=list(self._options.tolerances),
        )

    def problems(self) -> list[str]:
        """Broken plugins and stale expected failures."""
        problems = list(self.plan.problems)
        for plugin, entry in self.expectations.stale():
            source = self._file.path if self._file and not plugin else f"plugin {plugin}"
            problems.append(
                f"{source}: the expected failure {pattern(entry)} is stale: it matches no check"
            )
        return problems

    def _read_expectations(self) -> Expectations:
        entries = self._file.entries if self._file else ()
        return Expectations(self.plan, entries, self._options.checks_version)

    def _in_order(self, findings: Sequence[Finding]) -> list[Finding]:
        order = {task.id: index for index, task in enumerate(self.plan.tasks)}
        return sorted(findings, key=lambda finding: order[finding.result.id])

    def _unexercised(self) -> list[Unexercised]:
        found = []
        for (op, kernel), seen in sorted(self._exercised.items()):
            for name, values in self.plan.attr_values.get(op, {}).items():
                if missed := [value for value in values if (name, value) not in seen]:
                    found.append(Unexercised(op=op, kernel=kernel, attribute=name, values=missed))
        return found


def _default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_DEFAULT_JOBS)
