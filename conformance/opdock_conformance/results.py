"""The report: what a run found, in the form that is saved as JSON."""

import collections
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from opdock_conformance.errors import UsageError
from opdock_conformance.options import DeclaredTolerance

FAMILIES = ("shapes", "values", "gradients", "placement", "state", "inputs", "modes")
Status = Literal["passed", "failed", "crashed", "xfailed", "xpassed", "skipped"]
BAD: tuple[Status, ...] = ("failed", "crashed", "xpassed")
PASSING: tuple[Status, ...] = ("passed", "xpassed")
MAX_REPORT_BYTES = 2**30
LESS_ACCURATE = "right for the tensor's scale, but less accurate than the op should be"
COMPARED_WITH_CPU = "compared with TensorFlow's CPU kernel, since no reference covers the node"


def _encodable(text: str) -> str:
    """Escape the surrogates that stand for a file name's non-UTF-8 bytes: JSON cannot hold them."""
    return text.encode(errors="backslashreplace").decode()


_Text = Annotated[str, AfterValidator(_encodable)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def changed(self, **fields: Any) -> Self:
        """A copy with other values in these fields."""
        return type(self)(**{**dict(self), **fields})


class Task(_Record):
    """One check of one kernel, on one backend, with one dtype."""

    id: str
    plugin: str
    op: str
    kernel: str
    backend: str
    dtype: str
    check: str
    device: str | None = None
    types: dict[str, str] = {}
    """The type attributes besides the one that `dtype` gives."""
    checks_version: int = 1
    """The first version of the checks that has this id."""
    op_family: str = ""
    """The group of ops, such as `reductions`, under which a long report counts it."""
    nodes: list[_Text] = []
    """With `--model`, the names of the nodes that this check stands for."""

    @property
    def family(self) -> str:
        return self.check.partition(".")[0]


class Worst(_Record):
    """The element that is furthest outside its tolerance. Numbers are text, as NaN is no JSON."""

    tensor: str
    index: list[int]
    got: _Text
    expected: _Text
    error: str
    tolerance: str


class Detail(_Record):
    """The case that failed, after shrinking."""

    attrs: dict[str, _Text]
    shapes: dict[str, str]
    worst: Worst | None = None
    script: _Text


class Result(Task):
    """The outcome of one check, for one kernel, backend and dtype."""

    status: Status
    message: _Text = ""
    cases: int = 0
    detail: Detail | None = None
    declared_tolerance: tuple[float, float] | None = None
    """The (rtol, atol) that the kernel or a vendor's file declares in place of the kit's."""
    slack_elements: int = 0
    """How many elements passed only through the extra tolerance for rounded inputs."""
    unsupported: bool = False
    """It was skipped because the device or runtime lacks this op, dtype or attribute."""
    seconds: float = 0.0
    kit_error: bool = False
    """It failed because the reference or the sampler raised, so it says nothing of the kernel."""

    @classmethod
    def of(cls, task: Task, status: Status, message: str = "", **fields: Any) -> Self:
        named = {name: getattr(task, name) for name in Task.model_fields}
        return cls(**named, status=status, message=message, **fields)

    def describe(self) -> str:
        """The message, with the case's attributes and shapes."""
        lines = [self.message]
        if self.detail and self.detail.shapes:
            attrs = ", ".join(f"{name}={value}" for name, value in self.detail.attrs.items())
            shapes = ", ".join(f"{name} {shape}" for name, shape in self.detail.shapes.items())
            lines += [f"attributes: {attrs or 'the defaults'}", f"inputs: {shapes}"]
        return "\n".join(lines)


class Unexercised(_Record):
    """Values that an attribute declares, and that no case gave this kernel."""

    op: str
    kernel: str
    attribute: str
    values: list[str]


class Report(_Record):
    """Every result of a run, with its settings and environment. `--json` saves it."""

    format: Literal[1] = 1
    checks_version: int = 1
    """The version of the checks that ran. It rises when checks are added or made harder."""
    environment: dict[str, _Text]
    model: _Text | None = None
    """The model whose nodes were judged, if one was."""
    profile: str = "quick"
    seed: int = 0
    results: list[Result]
    problems: list[_Text] = []
    """Broken plugins, stale expected failures and the like. Each fails the run."""
    unexercised: list[Unexercised] = []
    notes: list[_Text] = []
    """What a reader should know of the run, such as which ops were left out."""
    tolerances: list[DeclaredTolerance] = []
    """Those that the user's file sets in place of the kit's."""

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a report that `--json` wrote."""
        size = Path(path).stat().st_size
        if size > MAX_REPORT_BYTES:
            raise UsageError(f"{path} has {size} bytes, expected at most {MAX_REPORT_BYTES}")
        try:
            return cls.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            cause = f"it is not UTF-8 ({error})"
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        raise UsageError(f"{path} is no conformance report of format 1: {cause}")

    @property
    def failures(self) -> list[Result]:
        """The results that failed, crashed, or passed although they were expected to fail."""
        return [result for result in self.results if result.status in BAD]

    @property
    def ok(self) -> bool:
        """Whether the run passed: it has no failures and no problems."""
        return not self.failures and not self.problems

    @property
    def judged_nothing(self) -> bool:
        """Whether every check was skipped, so that the run proves nothing."""
        return all(result.status == "skipped" for result in self.results)

    def summary(self) -> str:
        counts = collections.Counter(result.status for result in self.results)
        order = ("passed", *BAD, "xfailed", "skipped")
        return ", ".join(f"{counts[s]} {s}" for s in order if counts[s] or s in order[:2])
