"""Compares what expected failures name with every check that could run here."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from opdock import ExpectedFailure, Kernel, Registry, UnknownOpError
from opdock_conformance.expected.known import Known
from opdock_conformance.expected.matching import matches, names
from opdock_conformance.messages import Setup
from opdock_conformance.options import Options
from opdock_conformance.planning.tasks import Site, TaskLister
from opdock_conformance.results import CHAIN_CHECK, MODEL_CHECK, Task
from opdock_conformance.subject.subjects import Subjects


class PossibleTasks:
    """Those of the full profile with no filter. An op's are listed only when they are needed."""

    def __init__(
        self, registry: Registry, known: Known, asked: Site | None, ops_of_run: Collection[str]
    ) -> None:
        self._registry, self._sites = registry, [asked, None] if asked else [None]
        self._lister = TaskLister(Subjects(registry, Setup(Options(profile="full"))), known)
        registered = (kernel.op_name for kernel in registry.kernels())
        self.ops = list(dict.fromkeys([*ops_of_run, *registered, *registry.named_specs()]))
        self._of_kernel = functools.cache(self._list)

    def is_stale(self, entry: ExpectedFailure) -> bool:
        """Whether it names no check. That cannot be told of an entry for a model or a chain."""
        if entry.check in (MODEL_CHECK, CHAIN_CHECK):
            return False
        has_its_check = has_its_backend = False
        for task in self._near(entry):
            is_there = task.device is not None and matches(task.backend, entry.backend)
            if matches(task.check, entry.check) and is_there and matches(task.dtype, entry.dtype):
                return False
            has_its_backend |= is_there
            has_its_check |= matches(task.check, entry.check)
        # A vendor's backend and its dtypes are unknown on a machine without its device.
        return has_its_backend or not has_its_check

    def names_only(self, entry: ExpectedFailure, ids: Collection[str]) -> bool:
        return all(task.id in ids for task in self._near(entry) if names(entry, task))

    def _near(self, entry: ExpectedFailure) -> Iterator[Task]:
        """The tasks of the ops and kernels that it names."""
        for op in self.ops:
            if not matches(op, entry.op):
                continue
            with contextlib.suppress(UnknownOpError):
                for kernel in self._registry.kernels(op):
                    if fnmatchcase(kernel.name, entry.kernel):
                        yield from self._of_kernel(kernel)

    def _list(self, kernel: Kernel) -> list[Task]:
        return [task for site in self._sites for task in self._lister.tasks_of(kernel, site)]
