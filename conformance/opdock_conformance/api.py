"""The kit as Python functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import opdock
from opdock import Kernel, OpdockError, OpSpec
from opdock_conformance.expected_file import ExpectedFile
from opdock_conformance.options import Options, Profile
from opdock_conformance.results import Report
from opdock_conformance.runner import Run

MAX_SHOWN = 5


class ConformanceError(OpdockError, AssertionError):
    """A kernel failed. `report` has every result."""

    def __init__(self, report: Report) -> None:
        shown = [f"{result.id}: {result.describe()}" for result in report.failures[:MAX_SHOWN]]
        super().__init__("\n\n".join([report.summary(), *report.problems, *shown]))
        self.report = report


def conform(
    *,
    plugin: str | Sequence[str] = (),
    op: str | Sequence[str] = (),
    kernel: str | Sequence[str] = (),
    check: str | Sequence[str] = (),
    device: str | None = None,
    profile: Profile = "quick",
    seed: int = 0,
    jobs: int | None = None,
    timeout: float = Options.timeout,
    memory: float = Options.memory,
    expected_failures: str | Path | None = None,
    extra_plugins: Sequence[object] = (),
) -> Report:
    """What `opdock conform` does. `extra_plugins` are objects with hooks that are not installed."""
    options = Options(
        _names(plugin),
        _names(op),
        _names(kernel),
        _names(check),
        device,
        profile,
        seed,
        timeout,
        memory,
    )
    file = ExpectedFile(Path(expected_failures)) if expected_failures else None
    plugins = [*opdock.installed_plugins(), *extra_plugins] if extra_plugins else None
    with Run(options, plugins, jobs, file) as run:
        return run.report(list(run.findings(run.plan.tasks)))


def check_kernel(kernel: Kernel, spec: OpSpec | None = None, **options: Any) -> Report:
    """Judge one kernel, and raise `ConformanceError` if it fails. A new op needs its `spec`.

    `options` are those of `conform`.
    """
    report = conform(plugin="local", extra_plugins=[_Local(kernel, spec)], **options)
    if not report.ok:
        raise ConformanceError(report)
    return report


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


@dataclass(eq=False)
class _Local:
    kernel: Kernel
    spec: OpSpec | None

    def __post_init__(self) -> None:
        self.__name__ = "local"

    @opdock.hookimpl
    def opdock_ops(self) -> list[OpSpec]:
        return [self.spec] if self.spec else []

    @opdock.hookimpl
    def opdock_kernels(self) -> list[Kernel]:
        return [self.kernel]
