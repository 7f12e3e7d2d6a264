"""Expected failures: those that plugins declare, and those in a user's TOML file."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit
from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, ValidationError
from tomlkit.exceptions import TOMLKitError

from opdock import ExpectedFailure
from opdock.extend import write_whole
from opdock_conformance.results import Plan, Result, Task, UsageError

MAX_FILE_BYTES = 2**20

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    op: _Text
    kernel: _Text
    check: _Text
    reason: _Text
    backend: _Text = "*"
    dtype: _Text = "*"
    tensorflow: Annotated[str, AfterValidator(lambda text: str(SpecifierSet(text)))] = ""


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    format: Literal[1] = 1
    expected: list[_Entry] = []


class ExpectedFile:
    """A TOML file of `[[expected]]` entries. Updating it keeps its comments."""

    def __init__(self, path: Path, may_be_new: bool = False) -> None:
        self.path = path
        try:
            self._document = tomlkit.parse(_read(path, may_be_new))
            entries = _File.model_validate(self._document.unwrap()).expected
        except ValidationError as error:
            first = error.errors()[0]
            where = " ".join(f"entry {p + 1}" if isinstance(p, int) else p for p in first["loc"])
            raise UsageError(
                f"{path}: {where}: {first['msg']}, got {first['input']!r:.100}"
            ) from None
        except (TOMLKitError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None
        self.entries = [ExpectedFailure(**dict(entry)) for entry in entries]

    def update(self, results: Sequence[Result], plan: Plan) -> None:
        """Drop what no longer fails, and add what newly does. Entries that did not run stay."""
        version = plan.environment["tensorflow"]
        ran = [result for result in results if result.status != "skipped"]
        reasons: dict[str, str] = {}
        for index, entry in reversed(list(enumerate(self.entries))):
            own = [result for result in ran if _holds(entry, version) and _matches(entry, result)]
            if _is_stale(entry, plan) or any(not _fails(result) for result in own):
                reasons |= {result.id: entry.reason for result in own}
                del self.entries[index], self._document["expected"][index]
        if not self.entries:  # `expected = []` would clash with a later `[[expected]]`.
            self._document.pop("expected", None)
        covered = Expectations(plan, self)
        self._document.setdefault("format", 1)
        for result in ran:
            if _fails(result) and not covered.reason(result):
                reason = reasons.get(result.id) or result.message.strip().partition("\n")[0]
                names = ("op", "kernel", "check", "backend", "dtype")
                fields = {
                    **{name: escape(getattr(result, name)) for name in names},
                    "reason": reason,
                }
                self._document.setdefault("expected", tomlkit.aot()).append(fields)
                self.entries.append(ExpectedFailure(**fields))
        write_whole(self.path, tomlkit.dumps(self._document))


class Expectations:
    """All are strict: a result that one matches must fail or crash."""

    def __init__(self, plan: Plan, file: ExpectedFile | None) -> None:
        self._plan, self._file = plan, file
        owned: list[tuple[Any, ExpectedFailure]] = [
            (None, e) for e in (file.entries if file else ())
        ]
        version = plan.environment["tensorflow"]
        self._entries = [(o, entry) for o, entry in owned + plan.expected if _holds(entry, version)]

    def reason(self, task: Task) -> str | None:
        for owner, entry in self._entries:
            if owner in (None, task.plugin) and _matches(entry, task):
                return entry.reason
        return None

    def apply(self, result: Result) -> Result:
        reason = self.reason(result)
        if reason is None or result.status == "skipped":
            return result
        if _fails(result):
            return result.changed(status="xfailed", message=f"{reason}\nFound: {result.message}")
        return result.changed(status="xpassed", message=f"it passed, but must fail: {reason}")

    def stale(self) -> Iterable[str]:
        for owner, entry in self._entries:
            if _is_stale(entry, self._plan):
                source = f"plugin {owner}" if owner or not self._file else self._file.path
                names = "/".join([entry.op, entry.kernel, entry.backend, entry.dtype, entry.check])
                yield f"{source}: the expected failure {names} is stale: it matches no check"


def _read(path: Path, may_be_new: bool) -> str:
    if may_be_new and not path.exists():
        return ""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(
            f"{path} has {path.stat().st_size} bytes, expected at most {MAX_FILE_BYTES}"
        )
    return path.read_text(encoding="utf-8-sig")


def _fails(result: Result) -> bool:
    return result.status in ("failed", "crashed")


def _holds(entry: ExpectedFailure, version: str) -> bool:
    return SpecifierSet(entry.tensorflow).contains(version, prereleases=True)


def _matches(entry: ExpectedFailure, task: Task, any_backend: bool = False) -> bool:
    return (
        fnmatchcase(task.op, entry.op)
        and fnmatchcase(task.kernel, entry.kernel)
        and (any_backend or fnmatchcase(task.backend, entry.backend))
        and fnmatchcase(task.dtype, entry.dtype)
        and fnmatchcase(task.check, entry.check)
    )


def _is_stale(entry: ExpectedFailure, plan: Plan) -> bool:
    # A vendor's backend is unknown on a machine without its device.
    return not any(_matches(entry, task, any_backend=True) for task in plan.possible)
