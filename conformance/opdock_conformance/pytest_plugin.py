"""`pytest --opdock-plugin acme` collects each check as a test.

pytest imports this for every project, so nothing runs until an option asks for it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from opdock import OpdockError
from opdock_conformance.expected_file import ExpectedFile
from opdock_conformance.options import Options
from opdock_conformance.results import BAD, Task
from opdock_conformance.runner import Run

_FILTERS = ("plugin", "op", "kernel", "check")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opdock", "opdock conformance, with options as for `opdock conform`")
    for name in _FILTERS:
        help_text = f"collect the conformance checks of this {name}"
        group.addoption(f"--opdock-{name}", action="append", default=[], help=help_text)
    group.addoption("--opdock-device", help="run them on this device only")
    group.addoption("--opdock-profile", choices=("quick", "full"), default="quick")
    group.addoption("--opdock-seed", type=int, default=0)
    group.addoption("--opdock-timeout", type=float, default=Options.timeout)
    group.addoption("--opdock-expected-failures", type=Path, metavar="FILE")


# First, so that -k and --deselect see these items too.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    if any(session.config.getoption(f"opdock_{name}") for name in _FILTERS):
        items.extend(session.genitems(Checks.from_parent(session, name="opdock", nodeid="opdock")))


class Checks(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        def option(name: str) -> Any:
            return self.config.getoption(f"opdock_{name}")

        path = option("expected_failures")
        try:
            options = Options(
                plugins=tuple(option("plugin")),
                ops=tuple(option("op")),
                kernels=tuple(option("kernel")),
                checks=tuple(option("check")),
                **{name: option(name) for name in ("device", "profile", "seed", "timeout")},
            )
            run = Run(options, jobs=1, expected=ExpectedFile(path) if path else None)
        except (OpdockError, OSError) as error:
            raise self.CollectError(str(error)) from None
        self.config.add_cleanup(run.close)
        for number, problem in enumerate(run.problems(), start=1):
            yield Problem.from_parent(self, name=f"problem-{number}", text=problem)
        for task in run.plan.tasks:
            yield Check.from_parent(self, name=task.id, run=run, task=task)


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
    def __init__(self, *, run: Run, task: Task, **node: Any) -> None:
        super().__init__(**node)
        self._run, self._task = run, task

    def runtest(self) -> None:
        (result,) = map(self._run.expectations.apply, self._run.findings([self._task]))
        if result.status == "skipped":
            pytest.skip(result.message)
        if result.status == "xfailed":
            pytest.xfail(result.message.partition("\n")[0])
        if result.status in BAD:
            script = f"\n\nTo run it again:\n\n{result.detail.script}" if result.detail else ""
            pytest.fail(f"{result.status}: {result.describe()}{script}", pytrace=False)
