"""A run of the kit, from the plan to the report. This process never imports TensorFlow."""

import collections
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Self

import cloudpickle

from opdock_conformance.expectations import Expectations, ExpectedFile
from opdock_conformance.options import Options
from opdock_conformance.results import Report, Result, Task, Unexercised, UsageError
from opdock_conformance.scripts import with_detail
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
    ) -> None:
        self._options, self._file = options, expected
        self._pickled_plugins = None if plugins is None else _pickled(plugins)
        self._exercised: dict[tuple[str, str], set[tuple[str, str]]] = collections.defaultdict(set)
        self._pool = Pool(options, self._pickled_plugins, jobs or _default_jobs())
        try:
            self.plan = self._pool.plan()
        except BaseException:
            self.close()
            raise
        self.expectations = Expectations(self.plan, expected)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def results(self, tasks: Sequence[Task]) -> Iterator[Result]:
        """As they come, and before expected failures are applied."""
        yield from (task for task in tasks if isinstance(task, Result))
        runnable = [task for task in tasks if not isinstance(task, Result)]
        for evidence in self._pool.run(runnable, lambda task: not self.expectations.reason(task)):
            if evidence.exercised:
                self._exercised[evidence.result.op, evidence.result.kernel] |= evidence.exercised
            yield with_detail(evidence, self._options, self._pickled_plugins)

    def report(self, results: Sequence[Result], update_file: bool = False) -> Report:
        order = {task.id: index for index, task in enumerate(self.plan.tasks)}
        results = sorted(results, key=lambda result: order[result.id])
        if self._file and update_file:
            self._file.update(results, self.plan)
            self.expectations = Expectations(self.plan, self._file)
        return Report(
            environment=self.plan.environment,
            profile=self._options.profile,
            seed=self._options.seed,
            results=[self.expectations.apply(result) for result in results],
            problems=self.problems(),
            unexercised=[
                Unexercised(op=op, kernel=kernel, attribute=name, values=missed)
                for (op, kernel), seen in sorted(self._exercised.items())
                for name, values in self.plan.attr_values[op].items()
                if (missed := [value for value in values if (name, value) not in seen])
            ],
        )

    def problems(self) -> list[str]:
        return [*self.plan.problems, *self.expectations.stale()]


def _default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_DEFAULT_JOBS)


def _pickled(plugins: Sequence[object]) -> bytes:
    """Code that a new process could not import, such as a test's, travels by value."""
    tops = {name.partition(".")[0] for name in list(sys.modules)}
    lost = {top for top in tops - sys.stdlib_module_names if not PathFinder.find_spec(top)}
    modules: list[ModuleType] = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in lost
        and str(vars(module).get("__file__") if isinstance(module, ModuleType) else "").endswith(
            ".py"
        )
        and module.__name__ == name
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(list(plugins)))
    except Exception as error:
        raise UsageError(f"the kernel cannot be sent to a worker process: {error}") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
