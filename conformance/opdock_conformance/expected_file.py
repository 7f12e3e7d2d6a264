"""A user's TOML file of expected failures and tolerances."""

import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import escape
from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit
from packaging.specifiers import SpecifierSet
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
)
from tomlkit.exceptions import TOMLKitError

from opdock import ExpectedFailure
from opdock.extend import write_whole
from opdock_conformance.assignment import Plan
from opdock_conformance.errors import UsageError
from opdock_conformance.expectations import Expectations, Finding
from opdock_conformance.options import CHECKS_VERSION, DeclaredTolerance
from opdock_conformance.results import Result

MAX_FILE_BYTES = 2**22


def _regular_expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"expected a regular expression ({error})") from None
    return text


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Entry(_Table):
    op: _Text
    kernel: _Text
    check: _Text
    reason: _Text
    backend: _Text = "*"
    dtype: _Text = "*"
    tensorflow: Annotated[str, AfterValidator(lambda text: str(SpecifierSet(text)))] = ""
    message: Annotated[str, AfterValidator(_regular_expression)] = ""
    attrs: dict[str, Any] | None = None
    environment: dict[str, str] | None = None
    strict: bool = True
    checks_version: Annotated[int, Field(ge=1, le=CHECKS_VERSION)] = 1
    evidence: Literal["seen", "read"] = "seen"


class _Tolerance(_Table):
    op: _Text
    dtype: _Text
    rtol: _Bound
    atol: _Bound
    reason: str = ""


class _File(_Table):
    format: Literal[1] = 1
    expected: list[_Entry] = []
    tolerance: list[_Tolerance] = []


class ExpectedFile:
    """A TOML file of `[[expected]]` and `[[tolerance]]` tables. Updating it keeps its comments."""

    def __init__(self, path: Path, may_be_new: bool = False) -> None:
        self.path, self._may_be_new = path, may_be_new
        self._load()

    def update(
        self, findings: Sequence[Finding], plan: Plan, checks_version: int = CHECKS_VERSION
    ) -> None:
        """Drop what no longer fails, and add what newly does. Entries that did not run stay."""
        with _locked(self.path):
            self._load()  # Another run may have updated it while this one ran.
            before = Expectations(plan, self.entries, checks_version)
            outdated = [entry for _, entry in before.stale()]
            for finding in findings:
                outdated += before.contradicted_by(finding.result)
            self._remove(outdated)

            after = Expectations(plan, self.entries, checks_version)
            self._document.setdefault("format", 1)
            for finding in findings:
                if finding.can_be_expected and not after.excuse(finding):
                    self._add(finding.result, before.excuse(finding), checks_version)
            write_whole(self.path, tomlkit.dumps(self._document))

    def _load(self) -> None:
        try:
            self._document = tomlkit.parse(self._read())
            file = _File.model_validate(self._document.unwrap())
        except ValidationError as error:
            first = error.errors()[0]
            where = " ".join(f"entry {p + 1}" if isinstance(p, int) else p for p in first["loc"])
            raise UsageError(
                f"{self.path}: {where}: {first['msg']}, got {first['input']!r:.100}"
            ) from None
        except (TOMLKitError, UnicodeDecodeError) as error:
            raise UsageError(f"{self.path} is not TOML in UTF-8: {error}") from None
        except RecursionError:
            raise UsageError(f"{self.path} nests its values too deeply") from None
        self.entries = [ExpectedFailure(**dict(entry)) for entry in file.expected]
        self.tolerances = tuple(DeclaredTolerance(**dict(table)) for table in file.tolerance)

    def _read(self) -> str:
        if self._may_be_new and not self.path.exists():
            return ""
        size = self.path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise UsageError(f"{self.path} has {size} bytes, expected at most {MAX_FILE_BYTES}")
        return self.path.read_text(encoding="utf-8-sig")

    def _remove(self, outdated: Sequence[ExpectedFailure]) -> None:
        for index in reversed(range(len(self.entries))):
            if self.entries[index] in outdated:
                del self.entries[index], self._document["expected"][index]
        if not self.entries:  # `expected = []` would clash with a later `[[expected]]`.
            self._document.pop("expected", None)

    def _add(self, result: Result, replaced: ExpectedFailure | None, checks_version: int) -> None:
        """Add an entry for this result alone. It keeps what the entry that it replaces said."""
        names = ("op", "kernel", "check", "backend", "dtype")
        fields: dict[str, Any] = {name: escape(getattr(result, name)) for name in names}
        attrs: dict[str, Any] = dict(result.types)
        reason = result.message.strip().partition("\n")[0] or result.status
        if replaced:
            reason = replaced.reason
            attrs |= replaced.attrs or {}
            conditions = ("tensorflow", "message", "environment")
            fields |= {key: getattr(replaced, key) for key in conditions if getattr(replaced, key)}
        if attrs:
            fields["attrs"] = attrs
        fields |= {"checks_version": checks_version, "reason": reason}
        self.entries.append(ExpectedFailure(**fields))
        table = {key: _inline(value) for key, value in fields.items()}
        self._document.setdefault("expected", tomlkit.aot()).append(table)


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other updates out. The lock is on the folder, since writing replaces the file."""
    folder = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
