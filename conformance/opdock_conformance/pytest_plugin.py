"""`pytest --opdock-plugin acme` collects each check as a test.

pytest imports this for every project, so nothing runs until an option or a check's id asks for it.
"""

import argparse
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import pytest

from opdock import OpdockError
from opdock_conformance import commands
from opdock_conformance.expectations import Finding
from opdock_conformance.results import BAD, Task
from opdock_conformance.runner import Run
from opdock_conformance.settings import Settings

_FILTERS = ("plugin", "op", "kernel", "check", "dtype", "device", "model")
# pytest runs one check at a time, and xdist's -n takes the place of -j.
_OPTIONS = [
    option
    for option in commands.conform.params
    if isinstance(option, click.Option) and option.name != "jobs"
]
# pytest prints an id relative to the current folder.
_ID = re.compile(r"(?:[^:]*/)?opdock::(.+)")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opdock", "opdock conformance, with options as for `opdock conform`")
    for option in _OPTIONS:
        flag = f"--opdock{option.opts[0][1:]}"
        if option.is_flag:
            group.addoption(flag, action="store_true", default=None, help=option.help)
        else:
            group.addoption(
                flag,
                dest=f"opdock_{option.name}",
                action="append" if option.multiple else "store",
                type=functools.partial(_convert, option),
                metavar=option.metavar or "VALUE",
                help=option.help,
            )


def _convert(option: click.Option, text: str) -> Any:
    try:
        value = option.type.convert(text, option, None)
    except click.BadParameter as error:
        raise argparse.ArgumentTypeError(error.message) from None
    return str(value) if isinstance(value, Path) else value  # xdist cannot send a Path.


def pytest_configure(config: pytest.Config) -> None:
    given = {str(option.name): config.getoption(f"opdock_{option.name}") for option in _OPTIONS}
    given = {name: value for name, value in given.items() if value is not None}
    ids = [match[1] for argument in config.args if (match := _ID.fullmatch(str(argument)))]
    if not ids and not given.keys() & _FILTERS:
        return
    settings = _narrowed_to(ids, Settings(**given, jobs=1))
    if settings.writes_files and config.getoption("numprocesses", None):
        raise pytest.UsageError(
            "with -n no process has all the results to write opdock's files: "
            "leave out -n, or use `opdock conform -j`"
        )
    config.pluginmanager.register(_Conformance(settings, ids))


def _narrowed_to(ids: list[str], settings: Settings) -> Settings:
    """Settings that select these ids, which start with op/kernel/backend/, and little else."""
    parts = [check_id.split("/") for check_id in ids]
    if not parts or any(len(names) < 3 for names in parts):
        return settings
    ops, kernels, backends = (sorted({names[i] for names in parts}) for i in range(3))
    device = settings.device
    if device is None and len(backends) == 1 and backends[0] not in ("cpu", "gpu", "tpu"):
        device = backends[0]  # A vendor's device is judged only when it is named.
    return dataclasses.replace(settings, op=ops, kernel=kernels, device=device)


class _Conformance:
    """The hooks of a pytest run that asked for checks."""

    def __init__(self, settings: Settings, ids: list[str]) -> None:
        self.settings, self.ids = settings, ids
        self.run: Run | None = None
        self.findings: dict[str, Finding] = {}
        self._unwritten: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        # pytest would look for a file called opdock.
        session.config.args = [a for a in session.config.args if not _ID.fullmatch(str(a))]

    # First, so that -k and --deselect see these items too.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        checks = Checks.from_parent(session, name="opdock", nodeid="opdock", conformance=self)
        items.extend(session.genitems(checks))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.run and self.findings:
            report = self.run.report(list(self.findings.values()), self.settings.update_expected)
            self._unwritten = [*self.run.unwritten, *self.settings.report_files.write(report)]
            if self._unwritten and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for message in [*(self.run.plan.notes if self.run else []), *self._unwritten]:
            terminalreporter.write_line(f"opdock: {message}")


class Checks(pytest.Collector):
    def __init__(self, *, conformance: _Conformance, **node: Any) -> None:
        super().__init__(**node)
        self._conformance = conformance

    def collect(self) -> Iterator[pytest.Item]:
        conformance = self._conformance
        try:
            run = conformance.run = conformance.settings.start()
        except (OpdockError, OSError) as error:
            raise self.CollectError(str(error)) from None
        self.config.add_cleanup(run.close)

        problems = run.problems(will_update_file=conformance.settings.update_expected)
        if conformance.settings.device and not run.has_work:
            problems.append(f"nothing can be judged on {conformance.settings.device}")
        items: dict[str, pytest.Item] = {}
        for number, problem in enumerate(problems, start=1):
            name = f"problem-{number}"
            items[name] = Problem.from_parent(self, name=name, text=problem)
        for task in run.plan.tasks:
            items[task.id] = Check.from_parent(
                self, name=task.id, task=task, run=run, conformance=conformance
            )
        for name in conformance.ids or items:
            if name not in items:
                raise self.CollectError(
                    f"there is no check {name}; give the --opdock options of the run that had it"
                )
            yield items[name]


class _Item(pytest.Item):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class Problem(_Item):
    def __init__(self, *, text: str, **node: Any) -> None:
        super().__init__(**node)
        self._text = text

    def runtest(self) -> None:
        pytest.fail(self._text, pytrace=False)


class Check(_Item):
    def __init__(self, *, task: Task, run: Run, conformance: _Conformance, **node: Any) -> None:
        super().__init__(**node)
        self._task, self._run, self._conformance = task, run, conformance

    def runtest(self) -> None:
        (finding,) = self._run.findings([self._task])
        self._conformance.findings[self._task.id] = finding
        result = self._run.expectations.apply(finding)
        if self._conformance.settings.update_expected and not result.kit_error:
            if finding.can_be_expected:
                pytest.xfail(result.message.partition("\n")[0])
            result = finding.result
        if result.status in BAD:
            script = f"\n\nTo run it again:\n\n{result.detail.script}" if result.detail else ""
            pytest.fail(f"{result.status}: {result.describe()}{script}", pytrace=False)
        for regression in self._run.regressions([result]):
            pytest.fail(f"{regression}\n{result.message}", pytrace=False)
        if result.status == "skipped":
            pytest.skip(result.message)
        if result.status == "xfailed":
            pytest.xfail(result.message.partition("\n")[0])
