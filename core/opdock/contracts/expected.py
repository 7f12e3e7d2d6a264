"""Checks that are known to fail. They change a report, and never how a call runs."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ExpectedFailure:
    """A check that must fail: if it passes, the run fails. Names may hold `*` and `?`."""

    op: str
    kernel: str
    check: str
    reason: str
    _: KW_ONLY
    backend: str = "*"
    dtype: str = "*"
    tensorflow: str = ""
    """The versions that have the defect, such as `<2.22`. Empty is all."""
    message: str = ""
    """A regular expression that the failure's message must contain."""
    attrs: Mapping[str, Any] | None = None
    """Attribute values, type attributes included, that the failing case must have."""
    when: Callable[[Mapping[str, Any], Mapping[str, Any]], bool] | None = None
    """Whether it covers a failing case, given all its attributes and its numpy inputs."""
    environment: Mapping[str, str] | None = None
    """Patterns for the report's `environment`, such as `{"onednn": "on"}`. All must match."""
    strict: bool = True
    """False if the failure depends on the instruction set or on luck, so that it may pass."""
    checks_version: int = 1
    """The version of the checks that it was written for. It is strict only on those."""
    evidence: Literal["seen", "read"] = "seen"
    """Whether the failure was seen in a run, or only read in the kernel's source."""

    @property
    def is_narrow(self) -> bool:
        """Whether it covers only some cases, so that the check's other cases must still pass."""
        return bool(self.message or self.attrs or self.when)
