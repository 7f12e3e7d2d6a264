"""Finds the expected failures that name no check."""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from opdock import ExpectedFailure, Registry, UnknownOpError
from opdock_conformance.expectations import find_stale, pattern
from opdock_conformance.options import Options
from opdock_conformance.planning.tasks import tasks_of
from opdock_conformance.results import Task
from opdock_conformance.subjects import Subjects


def stale_entries(
    registry: Registry,
    file_entries: Sequence[ExpectedFailure],
    plugin_entries: Sequence[ExpectedFailure],
    tasks: list[Task],
) -> list[str]:
    """A plugin's entries are looked at only for the ops of this run, which keeps planning quick."""
    planned = collections.defaultdict(list)
    for task in tasks:
        planned[task.op].append(task)
    every_check = Subjects(registry, replace(Options(), profile="full"))

    def possible_tasks(op: str) -> list[Task]:
        with contextlib.suppress(UnknownOpError):
            kernels = registry.kernels(op)
            return [task for k in kernels for task in tasks_of(every_check, k, None)] + planned[op]
        return []

    ops = {*(k.op_name for k in registry.kernels()), *registry.named_specs(), *planned}
    # An entry that need not fail may well name a dtype that only other devices have.
    of_this_run = [e for e in plugin_entries if e.strict and (e.op in planned or e.op not in ops)]
    unplanned = set(find_stale([*file_entries, *of_this_run], list(planned), planned.__getitem__))
    doubtful = [entry for entry in (*file_entries, *of_this_run) if pattern(entry) in unplanned]
    return find_stale(doubtful, ops, possible_tasks)
