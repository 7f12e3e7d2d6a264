"""A run of the kit, from the plan to the report. This process never imports TensorFlow."""

import collections
import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Self

from opdock import ExpectedFailure, OpdockError
from opdock_conformance.expected.baseline import Baseline
from opdock_conformance.expected.file import ExpectedFile
from opdock_conformance.interruption import Interruption
from opdock_conformance.messages import Assignment, Evidence, Setup
from opdock_conformance.options import Options
from opdock_conformance.parts import merging, resuming, shards
from opdock_conformance.parts.settings import settings_of
from opdock_conformance.reports.files import ReportFiles
from opdock_conformance.results import (
    BAD,
    Report,
    Result,
    Selection,
    Shard,
    Task,
    Unexercised,
    grouped,
)
from opdock_conformance.scripts.writing import ScriptFolder, with_detail
from opdock_conformance.workers.pickling import pickle_plugins
from opdock_conformance.workers.pool import Pool

Tracker = Callable[[Iterable[Result], int], Iterable[Result]]
"""Passes results on as they come. It is told how many will."""


class Run:
    """Owns the workers; use it as a context manager. `plugins` are as for `opdock.Registry`.

    Mistakes in the options and their files are raised before any work.
    """

    def __init__(self, options: Options, plugins: Sequence[object] | None = None) -> None:
        options = options.with_room_for_the_model()
        self.options, self.files = options, ReportFiles.of(options)
        self._file = None
        if options.expected_failures:
            self._file = ExpectedFile(options.expected_failures, options.update_expected)
        self._settings = settings_of(options)
        self._baseline = options.baseline and Baseline(options.baseline, options, self._settings)
        self._resumed = Report.load(options.resume) if options.resume else None
        date = datetime.now(UTC).isoformat(timespec="seconds")
        pickled_plugins = None if plugins is None else pickle_plugins(plugins)
        self._scripts = ScriptFolder(self.files.scripts, pickled_plugins)
        self.interruption = Interruption()
        self._results: dict[str, list[Result]] = {}
        """By task. A model that fails has one for each cause."""
        self._new_entries: dict[str, ExpectedFailure] = {}
        self._exercised: dict[tuple[str, str], set[tuple[str, str]]] = collections.defaultdict(set)
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="opdock-"))
            entries = tuple(self._file.entries) if self._file else ()
            self._setup = Setup(
                options, entries, self._file.tolerances if self._file else (), scratch
            )
            self._pool = stack.enter_context(contextlib.closing(Pool(self._setup, pickled_plugins)))
            self.plan = self._pool.plan()
            self.tasks = shards.share(self.plan.tasks, *(options.shard or (1, 1)))
            self._head = self._without_results(date)
            self._standing: dict[str, Result] = {}
            if options.resume and self._resumed:
                self._standing = resuming.standing(
                    options.resume, self._resumed, self._head, self.tasks, self._setup
                )
            self.files.refuse_loss(task.id for task in self.tasks)
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def complete(self, track: Tracker = lambda results, total: results) -> Report:
        """Run every task. After Ctrl-C or SIGTERM it gives a partial report."""
        with self.interruption.caught():
            # A model or a chain has a result for each piece that fails.
            of_tasks = itertools.groupby(self.results(self.tasks), lambda result: result.task_id)
            for _ in track((next(results) for _, results in of_tasks), len(self.tasks)):
                pass
        return self.report(self.tasks)

    def results(self, tasks: Sequence[Task]) -> Iterator[Result]:
        """Run the tasks, and give each result as it comes."""
        runnable = []
        for task in tasks:
            if task.id in self._standing:
                self._results[task.id] = [self._standing[task.id]]
                yield from self._results[task.id]
            elif task.skipped_because:
                skipped = Result.of(
                    task, "skipped", task.skipped_because, unsupported=task.unsupported
                )
                yield from self._all_kept(Evidence(skipped))
            else:
                runnable.append(Assignment(task))
        for evidence in self._pool.run(runnable):
            yield from self._all_kept(evidence)

    def report(self, asked: Sequence[Task]) -> Report:
        """The verdict on the results so far. It makes the update, if any."""
        return merging.concluded(self.part(asked))

    def part(self, asked: Sequence[Task]) -> Report:
        """As `report`, without the conclusions, so that it can be joined with other parts."""
        found = dict(self._results)
        is_partial = len(found) < len(asked)
        problems = self.problems()
        if self.options.update_expected:
            own = [result for task in asked for result in found.get(task.id, ())]
            updated = {result.id: result for result in self._updated(own, problems, is_partial)}
            found = {key: [updated.get(r.id, r) for r in each] for key, each in found.items()}
        problems += self.regressions([r for task in self.tasks for r in found.get(task.id, ())])
        if self._resumed:  # What an interruption kept from running again keeps its old result.
            old = grouped(self._resumed.results, lambda result: result.task_id)
            for task in asked:
                if task.id in self._standing:
                    found.setdefault(task.id, old[task.id])
                else:
                    found.setdefault(task.id, list(map(resuming.not_run_again, old[task.id])))
        placed = [(at, r) for at, t in enumerate(self.plan.tasks) for r in found.get(t.id, ())]
        index, count = self.options.shard or (1, 1)
        shard = Shard(
            index=index,
            count=count,
            plan=shards.digest(self.plan, self._setup),
            checks=len(asked),
            done=len(self._results),
            places=[at for at, _ in placed],
            problems=problems,
        )
        results = [result for _, result in placed]
        notes = list(self.plan.notes)
        if self._resumed:
            notes.append(f"Results kept from {self.options.resume}: {len(self._standing)}")
        return self._head.changed(results=results, shard=shard, notes=notes, **self._coverage())

    @property
    def finished(self) -> list[Task]:
        return [task for task in self.tasks if task.id in self._results]

    def write(self, report: Report) -> list[str]:
        """Write the report's files, and give a message for each that could not be written."""
        return [*self.files.write(report), *self._scripts.unwritten]

    def problems(self) -> list[str]:
        """What fails the run and is known from the plan alone."""
        missing = self._baseline.missing_from(self.plan) if self._baseline else []
        return [*self.plan.problems, *self.plan.stale, *missing]

    def regressions(self, results: Sequence[Result]) -> list[str]:
        return self._baseline.regressions(results) if self._baseline else []

    def will_expect(self, result: Result) -> bool:
        """Whether the update will add an entry for this failure."""
        return result.id in self._new_entries and not self.plan.problems

    def _all_kept(self, evidence: Evidence) -> list[Result]:
        task_id = evidence.result.id
        parts = [self._kept(part).changed(part_of=task_id) for part in evidence.parts]
        self._results[task_id] = parts or [self._kept(evidence)]
        return self._results[task_id]

    def _kept(self, evidence: Evidence) -> Result:
        if evidence.result.status in BAD and not evidence.script:
            earlier = self.plan.before(evidence.result)
            others = tuple(replace(other, earlier=earlier) for other in evidence.others)
            evidence = replace(evidence, earlier=earlier, others=others)
        result = with_detail(evidence, self._setup, self._scripts.has_own_plugins)
        has_a_case = result.detail or evidence.others
        for each in (evidence, *evidence.others):
            if not has_a_case or each.result.status not in BAD:
                continue
            path = self._scripts.write(each, self._setup)
            if path and each.script:
                result = result.changed(message=f"{result.message}\nScript: {path}")
        if evidence.exercised:
            self._exercised[result.op, result.kernel] |= evidence.exercised
        if evidence.new_entry:
            self._new_entries[result.id] = evidence.new_entry
        return result

    def _updated(
        self, results: list[Result], problems: list[str], is_partial: bool
    ) -> list[Result]:
        """The results under the updated file. If it stays as it was, `problems` says why."""
        assert self._file is not None
        new = {r.id: self._new_entries[r.id] for r in results if r.id in self._new_entries}
        try:
            if is_partial or self.plan.problems:
                raise OpdockError("the run did not test all that it was asked to")
            self._file.update(self.plan, results, list(new.values()))
        except (OSError, OpdockError) as error:
            problems.append(f"{self._file.path} was not updated: {error}")
            return results
        return [r.as_expected(new[r.id]) if r.id in new else r for r in results]

    def _without_results(self, date: str) -> Report:
        options, others = self.options, {"native", *self.plan.runtimes}
        running = (task for task in self.plan.tasks if not task.skipped_because)
        claims = {f"{t.op}/{t.kernel}/{t.backend}" for t in running if t.kernel not in others}
        selection = Selection(
            **options.model_dump(include={"plugin", "op", "kernel", "check", "dtype", "device"}),
            ops_of_plugins=sorted(self.plan.ops_of_plugins),
            claims=sorted(claims),
        )
        return Report(
            environment=self.plan.environment,
            model=str(options.model.absolute()) if options.model else None,
            profile=options.profile,
            seed=options.seed,
            settings=self._settings,
            date=date,
            selection=selection,
            results=[],
            tolerances=list(self._setup.tolerances),
        )

    def _coverage(self) -> dict[str, Any]:
        """The report's fields on attribute values, with what a resumed report has exercised."""
        found = []
        for (op, kernel), seen in self._exercised.items():
            for name, values in self.plan.attr_values.get(op, {}).items():
                if missed := [value for value in values if (name, value) not in seen]:
                    found.append(Unexercised(op=op, kernel=kernel, attribute=name, values=missed))
        kernels = {f"{op}/{kernel}" for op, kernel in self._exercised}
        reports = [self._head.changed(unexercised=found, exercised=list(kernels))]
        if self._resumed:
            reports.append(self._resumed)
            kept = {f"{result.op}/{result.kernel}" for result in self._standing.values()}
            kernels |= kept.intersection(self._resumed.exercised)
        missed_by_all = merging.unexercised_in_all(reports)
        return {
            "exercised": sorted(kernels),
            "unexercised": [u for u in missed_by_all if f"{u.op}/{u.kernel}" in kernels],
        }
