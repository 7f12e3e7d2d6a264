"""A run of the kit, from the plan to the report. This process never imports TensorFlow."""

import collections
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from opdock import OpdockError
from opdock_conformance.assignment import Evidence
from opdock_conformance.baseline import Baseline
from opdock_conformance.expectations import Expectations, Finding, pattern
from opdock_conformance.expected_file import ExpectedFile
from opdock_conformance.options import Options, StartMethod
from opdock_conformance.results import Report, Result, Task, Unexercised
from opdock_conformance.scripts import with_detail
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
        baseline: Baseline | None = None,
    ) -> None:
        if expected:
            options = replace(options, tolerances=options.tolerances + expected.tolerances)
        self._scratch = None
        if options.model:
            self._scratch = tempfile.TemporaryDirectory(prefix="opdock-model-")
            options = replace(options, model=replace(options.model, scratch=self._scratch.name))
        self._options, self._file, self._baseline = options, expected, baseline
        self.unwritten: list[str] = []
        """Says so if the file of expected failures could not be updated."""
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
        if self._scratch:
            self._scratch.cleanup()

    @property
    def has_work(self) -> bool:
        """False if the plan has nothing but skips."""
        return not all(isinstance(task, Result) for task in self.plan.tasks)

    def findings(self, tasks: Sequence[Task]) -> Iterator[Finding]:
        """Run the tasks, and give what each found as it ends."""
        yield from (Finding(task) for task in tasks if isinstance(task, Result))
        runnable = [task for task in tasks if not isinstance(task, Result)]
        for evidence in self._pool.run([self.expectations.assignment(task) for task in runnable]):
            result = self._with_detail(evidence)
            if evidence.exercised:
                self._exercised[result.op, result.kernel] |= evidence.exercised
            entry = None
            if evidence.covered_by is not None:
                entry = self.expectations.entries_for(result)[evidence.covered_by]
            yield Finding(result, entry)

    def results(self, tasks: Sequence[Task]) -> Iterator[Result]:
        """Run the tasks, and give their results before expected failures are applied."""
        return (finding.result for finding in self.findings(tasks))

    def report(self, findings: Sequence[Finding], update_file: bool = False) -> Report:
        """The verdict on these findings, after the file of expected failures is updated, if so."""
        findings = self._in_order(findings)
        if self._file and update_file:
            self._update(self._file, findings)
        results = [self.expectations.apply(finding) for finding in findings]
        report = Report(
            checks_version=self._options.checks_version,
            environment=self.plan.environment,
            model=self._options.model.path if self._options.model else None,
            profile=self._options.profile,
            seed=self._options.seed,
            results=results,
            problems=[*self.problems(), *self.regressions(results), *self.unwritten],
            unexercised=self._unexercised(),
            notes=self.plan.notes,
            tolerances=list(self._options.tolerances),
        )
        if self._options.device and report.judged_nothing:
            problem = f"nothing was judged on {self._options.device}"
            return report.changed(problems=[*report.problems, problem])
        return report

    def problems(self, will_update_file: bool = False) -> list[str]:
        """What fails the run and is known from the plan alone."""
        problems = list(self.plan.problems)
        for plugin, entry in self.expectations.stale():
            if plugin or not will_update_file:
                source = self._file.path if self._file and not plugin else f"plugin {plugin}"
                problems.append(
                    f"{source}: the expected failure {pattern(entry)} is stale: it matches no check"
                )
        if self._baseline:
            problems += self._baseline.missing_from(self.plan.tasks)
        return problems

    def regressions(self, results: Sequence[Result]) -> list[str]:
        return self._baseline.regressions(results) if self._baseline else []

    def _update(self, file: ExpectedFile, findings: Sequence[Finding]) -> None:
        try:
            file.update(findings, self.plan, self._options.checks_version)
        except (OSError, OpdockError) as error:  # The verdict stands, on the entries as they were.
            self.unwritten.append(f"{file.path} was not updated: {error}")
        else:
            self.expectations = self._read_expectations()

    def _with_detail(self, evidence: Evidence) -> Result:
        try:
            result = with_detail(evidence, self._options, self._pickled_plugins)
        except Exception as error:  # A case that cannot be written out still has its verdict.
            message = f"{evidence.result.message}\n(There is no script for it: {error!r})"
            result = evidence.result.changed(message=message)
        return result.changed(kit_error=True) if evidence.is_kit_error else result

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
