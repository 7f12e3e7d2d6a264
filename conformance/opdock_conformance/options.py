"""What to judge, and how hard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from opdock_conformance.errors import UsageError

Profile = Literal["quick", "full"]
StartMethod = Literal["auto", "fork", "spawn"]

CHECKS_VERSION = 2


@dataclass(frozen=True)
class DeclaredTolerance:
    """A tolerance in place of the kit's own. The names may hold `*` and `?`."""

    op: str
    dtype: str
    rtol: float
    atol: float
    reason: str = ""


@dataclass(frozen=True)
class ModelOptions:
    """The model whose nodes are the cases."""

    path: str
    inputs: Mapping[str, Sequence[int | None]] | Sequence[str] = ()
    """Shapes by name, or texts such as "x:1,20,3"."""
    scratch: str = ""
    """The run's folder for the nodes' inputs."""


@dataclass(frozen=True)
class Options:
    """A run's options. An empty filter selects all, and `modes` selects `modes.xla` too."""

    plugins: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    device: str | None = None
    profile: Profile = "quick"
    seed: int = 0
    timeout: float = 60.0
    """Seconds for one case, after which the worker counts as hung."""
    memory: float = 4.0
    """GiB that one worker may hold."""
    dtypes: tuple[str, ...] = ()
    checks_version: int = CHECKS_VERSION
    tolerances: tuple[DeclaredTolerance, ...] = ()
    """From a vendor's file. The first that matches counts."""
    model: ModelOptions | None = None

    def __post_init__(self) -> None:
        if self.profile not in ("quick", "full"):
            raise UsageError(f"the profile is {self.profile!r}, expected 'quick' or 'full'")
        if self.seed < 0:
            raise UsageError(f"the seed is {self.seed}, expected 0 or more")
        if self.checks_version not in range(1, CHECKS_VERSION + 1):
            raise UsageError(
                f"the checks' version is {self.checks_version!r}, expected 1 to {CHECKS_VERSION}"
            )
        if self.model and (self.plugins or self.checks):
            raise UsageError("--model judges its nodes' values, so it takes no --plugin or --check")
        for name, limit in (("timeout", self.timeout), ("memory", self.memory)):
            if not limit > 0:
                raise UsageError(f"the {name} is {limit}, expected a number above 0")


def selects_check(pattern: str, check: str) -> bool:
    return fnmatchcase(check, pattern) or check.startswith(f"{pattern}.")
