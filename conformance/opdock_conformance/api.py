"""The kit as Python functions."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import opdock
from opdock import Kernel, OpdockError, OpSpec
from opdock_conformance.options import CHECKS_VERSION, Options, Profile, StartMethod
from opdock_conformance.reports.notes import why_nothing_was_judged
from opdock_conformance.results import Report
from opdock_conformance.settings import Settings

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
    dtype: str | Sequence[str] = (),
    checks_version: int = CHECKS_VERSION,
    start_method: StartMethod = "auto",
    update_expected: bool = False,
    baseline: str | Path | None = None,
    json: str | Path | None = None,
    junit: str | Path | None = None,
    html: str | Path | None = None,
    scripts: str | Path | None = None,
    model: str | Path | None = None,
    inputs: Mapping[str, Sequence[int | None]] | Sequence[str] = (),
) -> Report:
    """Run the kit as `opdock conform` does, and return the report, whether or not it is `ok`.

    The keywords are the command's options. `extra_plugins` are objects with hooks that are not
    installed. `inputs` is `--input`, and may be shapes by name. A file that cannot be written after
    the run is one of the report's `problems`.
    """
    keywords = dict(locals())
    del keywords["extra_plugins"]
    settings = Settings(**keywords)
    plugins = [*opdock.installed_plugins(), *extra_plugins] if extra_plugins else None
    with settings.start(plugins) as run:
        report = run.report(list(run.findings(run.plan.tasks)), update_expected)
    if report.judged_nothing:
        warnings.warn(why_nothing_was_judged(report), RuntimeWarning, stacklevel=2)
    unwritten = settings.report_files.write(report)
    return report.changed(problems=[*report.problems, *unwritten])


def check_kernel(kernel: Kernel, spec: OpSpec | None = None, **options: Any) -> Report:
    """Judge one kernel, and raise `ConformanceError` if it fails. A new op needs its `spec`.

    `options` are those of `conform`.
    """
    report = conform(plugin="local", extra_plugins=[_Local(kernel, spec)], **options)
    if not report.ok:
        raise ConformanceError(report)
    return report


# Stored failure scripts name this class by its path.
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
