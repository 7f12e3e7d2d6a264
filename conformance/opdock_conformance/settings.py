"""Everything that the command, pytest and `conform()` can ask for, under the same names."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from opdock.extend import check_writable
from opdock_conformance.baseline import Baseline
from opdock_conformance.errors import UsageError
from opdock_conformance.expected_file import ExpectedFile
from opdock_conformance.options import CHECKS_VERSION, ModelOptions, Options, Profile, StartMethod
from opdock_conformance.reports.files import ReportFiles, check_folder
from opdock_conformance.runner import Run

MAX_JOBS = 256


@dataclass(frozen=True, kw_only=True)
class Settings:
    plugin: str | Sequence[str] = ()
    op: str | Sequence[str] = ()
    kernel: str | Sequence[str] = ()
    check: str | Sequence[str] = ()
    dtype: str | Sequence[str] = ()
    device: str | None = None
    model: str | Path | None = None
    inputs: Mapping[str, Sequence[int | None]] | Sequence[str] = ()
    profile: Profile = "quick"
    seed: int = 0
    checks_version: int = CHECKS_VERSION
    jobs: int | None = None
    timeout: float = Options.timeout
    memory: float = Options.memory
    start_method: StartMethod = "auto"
    expected_failures: str | Path | None = None
    update_expected: bool = False
    baseline: str | Path | None = None
    json: str | Path | None = None
    junit: str | Path | None = None
    html: str | Path | None = None
    scripts: str | Path | None = None

    @property
    def writes_files(self) -> bool:
        return any((self.update_expected, self.json, self.junit, self.html, self.scripts))

    @functools.cached_property
    def report_files(self) -> ReportFiles:
        """Raises if one of them cannot be written."""
        json, junit, html = (
            check_writable(Path(path)) if path else None
            for path in (self.json, self.junit, self.html)
        )
        scripts = check_folder(Path(self.scripts)) if self.scripts else None
        return ReportFiles(json, junit, html, scripts)

    def start(self, plugins: Sequence[object] | None = None) -> Run:
        """Plan the run. Mistakes in the settings and their files are raised before any work."""
        options = self._options()
        if self.jobs and not 1 <= self.jobs <= MAX_JOBS:
            raise UsageError(f"jobs is {self.jobs}, expected 1 to {MAX_JOBS}")
        if self.start_method not in get_args(StartMethod):
            raise UsageError(
                f"the start method is {self.start_method!r}, expected 'auto', 'fork' or 'spawn'"
            )
        expected = self._expected_file()
        self._refuse_shared_paths(expected)
        baseline = Baseline(Path(self.baseline), options) if self.baseline else None
        return Run(options, plugins, self.jobs, expected, self.start_method, baseline)

    def _options(self) -> Options:
        return Options(
            plugins=_names(self.plugin),
            ops=_names(self.op),
            kernels=_names(self.kernel),
            checks=_names(self.check),
            dtypes=_names(self.dtype),
            device=self.device,
            profile=self.profile,
            seed=self.seed,
            checks_version=self.checks_version,
            timeout=self.timeout,
            memory=self.memory,
            model=self._model(),
        )

    def _model(self) -> ModelOptions | None:
        if self.model is None:
            if self.inputs:
                raise UsageError("--input needs --model MODEL")
            return None
        path = Path(self.model).absolute()
        if not path.exists():
            raise UsageError(f"there is no model at {self.model}")
        inputs = self.inputs if isinstance(self.inputs, Mapping) else _names(self.inputs)
        return ModelOptions(str(path), inputs)

    def _refuse_shared_paths(self, expected: ExpectedFile | None) -> None:
        files = self.report_files
        taken = [expected.path.resolve()] if expected else []
        if self.model:
            taken.append(Path(self.model).resolve())
        for path in (files.json, files.junit, files.html):
            if path is None:
                continue
            is_stream = path.is_symlink() or (path.exists() and not path.is_file())
            if path in taken and not is_stream:
                raise UsageError(f"{path} is given for two different files")
            taken.append(path)

    def _expected_file(self) -> ExpectedFile | None:
        if not self.expected_failures:
            if self.update_expected:
                raise UsageError("--update-expected needs --expected-failures FILE")
            return None
        path = Path(self.expected_failures)
        if self.update_expected:
            path = check_writable(path)
        return ExpectedFile(path, may_be_new=self.update_expected)


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
