"""Decides which failures are expected, from the entries of plugins and of a user's file."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet

from opdock import ExpectedFailure
from opdock_conformance.assignment import Assignment, Plan
from opdock_conformance.options import CHECKS_VERSION
from opdock_conformance.results import Result, Task

_SHARED_BACKENDS = ("cpu", "gpu", "*")
"""Those on which both TensorFlow and device plugins have kernels."""


@dataclass(frozen=True)
class Finding:
    """A result before expected failures are applied, with the entry that covers its failure."""

    result: Result
    covered_by: ExpectedFailure | None = None

    @property
    def can_be_expected(self) -> bool:
        return self.result.status in ("failed", "crashed") and not self.result.kit_error


class Expectations:
    """The entries that hold in this run's environment. A plugin's apply to its own kernels."""

    def __init__(
        self,
        plan: Plan,
        file_entries: Sequence[ExpectedFailure] = (),
        checks_version: int = CHECKS_VERSION,
    ) -> None:
        self._stale, self._checks_version = set(plan.stale), checks_version
        self._has_device_plugin = bool(plan.environment.get("device_plugins"))
        self._file_entries = file_entries
        owned = [*((None, entry) for entry in file_entries), *plan.expected]
        self._entries = [
            (owner, entry) for owner, entry in owned if holds_in(entry, plan.environment)
        ]
        self._entries_by_op: dict[str, list[tuple[str | None, ExpectedFailure]]] = {}

    def entries_for(self, task: Task) -> list[ExpectedFailure]:
        if task.op not in self._entries_by_op:
            self._entries_by_op[task.op] = [
                (owner, entry) for owner, entry in self._entries if fnmatchcase(task.op, entry.op)
            ]
        return [
            entry
            for owner, entry in self._entries_by_op[task.op]
            if owner in (None, task.plugin) and _names(entry, task)
        ]

    def assignment(self, task: Task) -> Assignment:
        return Assignment(task, tuple(_within(entry, task) for entry in self.entries_for(task)))

    def excuse(self, finding: Finding) -> ExpectedFailure | None:
        """The entry that makes this failure an expected one."""
        if not finding.can_be_expected:
            return None
        entries = self.entries_for(finding.result)
        if finding.covered_by in entries:
            return finding.covered_by
        # After an update, another entry may stand for the one that the worker named.
        covered = _conditions(finding.covered_by, finding.result) if finding.covered_by else None
        for entry in entries:
            is_narrow = _within(entry, finding.result).is_narrow
            if not is_narrow or _conditions(entry, finding.result) == covered:
                return entry
        return None

    def contradicted_by(self, result: Result) -> list[ExpectedFailure]:
        """The entries that demand a failure where this result passed."""
        if result.status != "passed":
            return []
        return [entry for entry in self.entries_for(result) if self._is_strict(entry, result)]

    def apply(self, finding: Finding) -> Result:
        """The result, as `xfailed` or `xpassed` where an entry makes it so."""
        result = finding.result
        if entry := self.excuse(finding):
            message = f"{_reason(entry)}\nFound: {result.message}"
            return result.changed(status="xfailed", message=message)
        if entries := self.contradicted_by(result):
            message = f"it passed, but must fail: {entries[0].reason}"
            return result.changed(status="xpassed", message=message)
        return result

    def stale(self) -> list[tuple[str | None, ExpectedFailure]]:
        """The entries that name no check, each with its plugin, or None for the user's file."""
        return [(owner, entry) for owner, entry in self._entries if pattern(entry) in self._stale]

    def _is_strict(self, entry: ExpectedFailure, task: Task) -> bool:
        # An entry's author saw neither the ids that came later nor a run of an earlier version.
        was_seen = task.checks_version <= entry.checks_version <= self._checks_version
        if not (entry.strict and entry.evidence == "seen" and was_seen):
            return False
        return not self._may_be_about_another_kernel(entry, task)

    def _may_be_about_another_kernel(self, entry: ExpectedFailure, task: Task) -> bool:
        """Whether a device plugin may have replaced the kernel in which a plugin saw its defect.

        Device plugins also replace CPU kernels, by rewriting graphs, which no kernel table shows.
        """
        names_device_plugin = "device_plugins" in (entry.environment or {})
        if not self._has_device_plugin or task.kernel != "native" or names_device_plugin:
            return False
        return entry not in self._file_entries and entry.backend in _SHARED_BACKENDS


def covering(
    entries: Sequence[ExpectedFailure],
    message: str,
    attrs: Mapping[str, Any],
    inputs: Mapping[str, Any],
) -> ExpectedFailure | None:
    """The entry that covers a failing case, of those that name its task. A broad one comes first.

    `attrs` are all of the case's attributes, with defaults and type attributes.
    """
    for entry in sorted(entries, key=lambda entry: entry.is_narrow):
        if (
            re.search(entry.message, message, re.DOTALL)
            and _has_attrs(attrs, entry.attrs or {})
            and _condition_holds(entry, attrs, inputs)
        ):
            return entry
    return None


def find_stale(
    entries: Iterable[ExpectedFailure],
    ops: Iterable[str],
    possible_tasks: Callable[[str], Sequence[Task]],
) -> list[str]:
    """The patterns of the entries that name no check.

    `possible_tasks(op)` gives every task that any profile has for one of `ops`. It is called only
    for ops that an entry names, and only until that entry has found a task.
    """
    op_names, tasks_of = list(ops), functools.cache(possible_tasks)
    return [
        pattern(entry)
        for entry in entries
        if not any(_could_name(entry, tasks_of(op)) for op in op_names if fnmatchcase(op, entry.op))
    ]


def pattern(entry: ExpectedFailure) -> str:
    """The names of an entry, in the form of a result's id."""
    return "/".join([entry.op, entry.kernel, entry.backend, entry.dtype, entry.check])


def holds_in(entry: ExpectedFailure, environment: Mapping[str, str]) -> bool:
    if not SpecifierSet(entry.tensorflow).contains(environment["tensorflow"], prereleases=True):
        return False
    conditions = (entry.environment or {}).items()
    return all(fnmatchcase(environment.get(key, ""), wanted) for key, wanted in conditions)


def _names(entry: ExpectedFailure, task: Task) -> bool:
    wanted_types = {name: v for name, v in (entry.attrs or {}).items() if name in task.types}
    return (
        fnmatchcase(task.kernel, entry.kernel)
        and fnmatchcase(task.backend, entry.backend)
        and fnmatchcase(task.dtype, entry.dtype)
        and fnmatchcase(task.check, entry.check)
        and _has_attrs(task.types, wanted_types)
    )


def _within(entry: ExpectedFailure, task: Task) -> ExpectedFailure:
    """The entry without the type attributes that every case of this task has."""
    if not entry.attrs:
        return entry
    return replace(entry, attrs={k: v for k, v in entry.attrs.items() if k not in task.types})


def _conditions(entry: ExpectedFailure, task: Task) -> tuple[object, ...]:
    """What a failing case of this task must meet to be covered."""
    return entry.message, _within(entry, task).attrs or None, entry.when


def _could_name(entry: ExpectedFailure, tasks: Sequence[Task]) -> bool:
    # A vendor's backend and its dtypes are unknown on a machine without its device.
    knows_backend = any(fnmatchcase(task.backend, entry.backend) and task.device for task in tasks)
    return any(
        fnmatchcase(task.kernel, entry.kernel)
        and fnmatchcase(task.check, entry.check)
        and (fnmatchcase(task.dtype, entry.dtype) or not knows_backend)
        for task in tasks
    )


def _has_attrs(attrs: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(name in attrs and _plain(attrs[name]) == _plain(wanted[name]) for name in wanted)


def _plain(value: Any) -> Any:
    """An attribute's value in one form, whether it came from TOML, a plugin or the sampler."""
    if isinstance(value, list | tuple):
        return [_plain(element) for element in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating):
        return float(np.float32(value))  # TensorFlow's float attributes have this precision.
    return getattr(value, "name", value)  # A dtype, numpy's or TensorFlow's.


def _condition_holds(
    entry: ExpectedFailure, attrs: Mapping[str, Any], inputs: Mapping[str, Any]
) -> bool:
    if entry.when is None:
        return True
    try:
        with np.errstate(all="ignore"):
            return bool(entry.when(attrs, inputs))
    except Exception:  # Such as for a case with no inputs yet. The failure is then reported.
        return False


def _reason(entry: ExpectedFailure) -> str:
    if entry.evidence == "read":
        return f"{entry.reason} (Read in the kernel's source, and not seen in a run before.)"
    return entry.reason
