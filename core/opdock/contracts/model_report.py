"""What `inspect` and `port` have to say about a model, and how they fail."""

from dataclasses import KW_ONLY, asdict, dataclass, field
from pathlib import Path
from typing import Any

from opdock.errors import OpdockError

FORMAT = 1


@dataclass(frozen=True)
class Finding:
    """One fact about a model. `kind` is for programs, and `message` for people."""

    kind: str
    message: str
    _: KW_ONLY
    node: str = ""
    op: str = ""
    function: str = ""
    """The library function that holds the node; empty for the main graph."""
    graph: str = ""
    """The MetaGraph's tags, in a SavedModel that has several."""

    def __str__(self) -> str:
        place = [
            self.node,
            self.op and f"({self.op})",
            self.function and f"in function {self.function}",
            self.graph and f"in the graph tagged {self.graph}",
        ]
        text = ": ".join(filter(None, [" ".join(filter(None, place)), self.message]))
        # Names come from the file, and must not steer a terminal.
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@dataclass
class ModelReport:
    """From `inspect`, the model as it is. From `port`, the changes and what is left to know."""

    model: Path
    kind: str
    nodes: list[Finding] = field(default_factory=list)
    """The nodes of registered ops, each of the kind `runs`, `blocked` or `uncalled`."""
    blockers: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    changes: list[Finding] = field(default_factory=list)

    @property
    def blocked(self) -> bool:
        return bool(self.blockers)

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self), "model": str(self.model), "blocked": self.blocked}


class ModelError(OpdockError):
    """A path holds no model that can be read, or is no place to write one."""


class UnportableError(OpdockError):
    """The model would still be blocked, so nothing was written. `report.blockers` says why."""

    def __init__(self, report: ModelReport) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        advice = [warning for warning in self.report.warnings if warning.kind == "can_be_cut"]
        lines = map(str, [*self.report.blockers, *advice])
        return "\n  ".join([f"{self.report.model} cannot be ported:", *lines])
