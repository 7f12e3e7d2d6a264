"""The report: what a run found, in the form that is saved as JSON."""

import collections
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, FailFast, Field, ValidationError

from opdock import ExpectedFailure
from opdock.extend.testing import FailureKind
from opdock_conformance.errors import UsageError

FAMILIES = ("shapes", "values", "gradients", "placement", "state", "inputs", "modes")
Status = Literal["passed", "failed", "crashed", "xfailed", "xpassed", "skipped"]
BAD: tuple[Status, ...] = ("failed", "crashed", "xpassed")
PASSING: tuple[Status, ...] = ("passed", "xpassed")
MAX_REPORT_BYTES = 2**30
MAX_SHARDS = 10_000
MODEL_CHECK = "values.model"
WHOLE_MODEL = "model"
"""What a whole model has in the place of an op."""
CHAIN_CHECK = "values.chain"
WHOLE_CHAIN = "chain"
OF_VALIDATION = ("inputs.shapes", "inputs.dtypes", "inputs.values")
"""The checks of opdock's own validation, which say nothing of the kernel behind it."""
Severity = Literal["crash", "wrong", "error", "inexact"]
SEVERITIES: dict[Severity, str] = {
    "crash": "the process died or hung",
    "wrong": "a wrong shape, dtype or number, with no error",
    "error": "it raised on valid input",
    "inexact": "only its last digits are wrong",
}
"""Worst first."""
Needs = Literal["ordinary", "extreme", "special", "empty", "mistaken"]
NEEDS: dict[Needs, str] = {
    "ordinary": "numbers of order 1, zeros and ties",
    "extreme": "very large or very small numbers",
    "special": "NaN, infinity or a signed zero",
    "empty": "a tensor with no elements",
    "mistaken": "a call that should be refused",
}
"""The kinds of inputs that a fault may need, plainest first."""


def _encodable(text: str) -> str:
    """Escape the surrogates that stand for a file name's non-UTF-8 bytes: JSON cannot hold them."""
    return text.encode(errors="backslashreplace").decode()


_Text = Annotated[str, AfterValidator(_encodable)]
_T = TypeVar("_T")
_Key = TypeVar("_Key", bound=Hashable)
# Another tool's file would otherwise give an error for each field of each element.
_List = Annotated[list[_T], FailFast()]


@dataclass(frozen=True)
class DeclaredTolerance:
    """A tolerance in place of the kit's own. The names may hold `*` and `?`."""

    op: str
    dtype: str
    rtol: float
    atol: float
    reason: str = ""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def changed(self, **fields: Any) -> Self:
        """A copy with other values in these fields."""
        return type(self)(**{**dict(self), **fields})


class Identity(_Record):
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
    op_family: str = ""
    """The group of ops, such as `reductions`, under which a long report counts it."""
    nodes: _List[_Text] = []
    """With `--model`, the nodes of the smallest piece that fails, or those that `--op` selects."""

    @property
    def family(self) -> str:
        return self.check.partition(".")[0]

    @property
    def implementation(self) -> str:
        """As a fault's name has it: the kernel, and its backend unless that is the CPU."""
        return self.kernel if self.backend == "cpu" else f"{self.kernel}/{self.backend}"


class Task(Identity):
    """A check that a run plans."""

    skipped_because: str = ""
    """Why it cannot run here."""
    unsupported: bool = False
    stands_for_all_checks: bool = False
    """It is the one task for a dtype that the device lacks, so no filter of checks drops it."""
    runs_alone: bool = False
    """It looks for a race, which hardly shows while other workers keep the cores busy."""
    fault: str = ""
    """The name of its failure's fault, in place of one that is derived from the failure."""


class Worst(_Record):
    """The element that is furthest outside its tolerance. Numbers are text, as NaN is no JSON."""

    tensor: str
    index: _List[int]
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


class Quality(_Record):
    """How close a tensor of a converted file is. Ratios of signal to noise are in dB."""

    name: _Text
    snr: float
    median_channel: float
    worst_channel: float
    top1: float | None = None
    """The share of rows whose largest element is in the same place."""
    clipped: float | None = None
    """The share of a layer's true values that lie outside its range."""
    own_loss: float | None = None
    """The median channel's ratio if the layer's true values are merely rounded to its steps."""


class Result(Identity):
    """The outcome of one check, for one kernel, backend and dtype."""

    status: Status
    message: _Text = ""
    cases: int = 0
    failure: FailureKind | None = None
    """How it failed, whether or not that was expected."""
    severity: Severity | None = None
    """For a failure, expected or not."""
    fault: _Text | None = None
    """For a failure: a short name, which the results that show the same fault share."""
    names_its_fault: bool = False
    """The task gave that name."""
    needs: Needs | None = None
    """The kind of inputs on which it failed."""
    relative_error: float | None = None
    absolute_error: float | None = None
    """Both are of the wrong element, if they are finite."""
    elements: int | None = None
    """How many the inputs of the failing case have in all."""
    raised: _Text = ""
    """The class of the error, if it failed by raising one."""
    other_faults: "_List[Result]" = []
    """What else this check found, each as a failure of its own. The unexpected come first."""
    ops: _List[str] = []
    """For a model or a chain, the op types of the smallest piece that fails."""
    part_of: str = ""
    """For a model's failing piece, the id of the check in whose place it stands."""
    known_defect: _Text = ""
    """The reason of the expected failure that covers it."""
    detail: Detail | None = None
    refused: dict[_Text, int] = {}
    """By their reason, how many cases the kernel may refuse and did."""
    caveat: Literal["less_accurate", "compared_with_cpu"] | None = None
    """Only a model's report of release 0.2 has one."""
    declared_tolerance: tuple[float, float] | None = None
    """The (rtol, atol) that the kernel or a vendor's file declares, if the check used it."""
    ulps: float | None = None
    """The worst error seen, in units in the last place. None where that has no meaning."""
    outputs: _List[Quality] = []
    """For a quantized file, how close each output is."""
    layers: _List[Quality] = []
    """For a TFLite file that fails, how close each layer is."""
    slack_elements: int = 0
    """How many elements passed only through the extra tolerance for rounded inputs."""
    unsupported: bool = False
    """It was skipped because the device or runtime lacks this op, dtype or attribute."""
    seconds: float = 0.0
    kit_error: bool = False
    """It failed because the reference or the sampler raised, so it says nothing of the kernel."""
    checks_version: int = 2
    """Format 1 has this field. Nothing depends on it."""

    @classmethod
    def of(cls, task: Identity, status: Status, message: str = "", **fields: Any) -> Self:
        named = {name: getattr(task, name) for name in Identity.model_fields}
        return cls(**named, status=status, message=message, **fields)

    def as_expected(self, entry: ExpectedFailure) -> Self:
        """This failure as one that the entry covers."""
        reason = entry.reason
        if entry.evidence == "read":
            reason += " (Read in the kernel's source, and not seen in a run before.)"
        message = f"{reason}\nFound: {self.message}"
        others = [o if o.known_defect else o.as_expected(entry) for o in self.other_faults]
        return self.changed(
            status="xfailed", message=message, known_defect=reason, other_faults=others
        )

    @property
    def task_id(self) -> str:
        return self.part_of or self.id

    @property
    def findings(self) -> "list[Result]":
        """A result for each fault that the check found, expected or not."""
        is_failure = self.status in ("failed", "crashed", "xfailed")
        return [self, *self.other_faults] if is_failure else []

    @property
    def is_on_absent_backend(self) -> bool:
        return self.status == "skipped" and self.device is None and not self.unsupported

    @property
    def tested_the_kernel(self) -> bool:
        return self.status != "skipped" and self.check not in OF_VALIDATION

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
    values: _List[str]


class Selection(_Record):
    """What a run was asked to test. An empty filter selects all."""

    plugin: _List[_Text] = []
    op: _List[_Text] = []
    kernel: _List[_Text] = []
    check: _List[_Text] = []
    dtype: _List[_Text] = []
    device: _Text | None = None
    ops_of_plugins: _List[str] = []
    """The ops that `plugin` selects on the runtimes among `kernel`."""
    claims: _List[str] = []
    """As op/kernel/backend, the plugins' kernels that are registered for a device of the run."""


class Shard(_Record):
    """Where a report stands in a run that was split."""

    index: int = Field(ge=1)
    count: int = Field(ge=1, le=MAX_SHARDS)
    plan: str
    """A digest of the whole run's checks."""
    checks: int
    done: int
    """How many checks it has, and how many of them it got through."""
    places: _List[int]
    """Of each result, in the whole run."""
    problems: _List[_Text]
    """Those that are problems of the whole run too."""


class Report(_Record):
    """Every result of a run, with its settings and environment. `--json` saves it."""

    format: Literal[1] = 1
    checks_version: int = 2
    """Format 1 has this field. Nothing depends on it."""
    environment: dict[str, _Text]
    model: _Text | None = None
    """The model that was judged, if one was."""
    profile: str = "quick"
    seed: int = 0
    settings: dict[str, _Text] = {}
    """The other options that chose the cases. A file is there as a digest of its content."""
    date: _Text = ""
    """When the run started, in ISO 8601."""
    selection: Selection | None = None
    shard: Shard | None = None
    partial: bool = False
    """The run was interrupted, and these are the results that it had."""
    untested: bool = False
    """Something that the run was asked to test got no test. `problems` says what."""
    results: _List[Result]
    problems: _List[_Text] = []
    """Broken plugins, stale expected failures and the like. Each fails the run."""
    unexercised: _List[Unexercised] = []
    exercised: _List[str] = []
    """As op/kernel, those of which `unexercised` speaks."""
    notes: _List[_Text] = []
    """What a reader should know of the run, such as which ops were left out."""
    tolerances: _List[DeclaredTolerance] = []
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
            first = error.errors(include_input=False)[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        raise UsageError(f"{path} is no conformance report of format 1: {cause}")

    @classmethod
    def load_whole(cls, path: Path) -> Self:
        """As `load`, where missing results would be taken for a verdict."""
        report = cls.load(path)
        if report.partial:
            raise UsageError(f"{path} is the partial report of an interrupted run")
        if shard := report.shard:
            part = f"shard {shard.index}/{shard.count}"
            raise UsageError(f"{path} is only {part}: merge the shards with `opdock report`")
        return report

    @property
    def failures(self) -> list[Result]:
        """The results that failed, crashed, or passed although they were expected to fail."""
        return [result for result in self.results if result.status in BAD]

    @property
    def ok(self) -> bool:
        """Whether the run passed: it ran to its end, tested a kernel, and found nothing wrong."""
        return not (self.failures or self.problems or self.partial or self.judged_nothing)

    @property
    def judged_nothing(self) -> bool:
        """Whether no check reached a kernel, so that the run proves nothing."""
        return not any(result.tested_the_kernel for result in self.results)

    @property
    def exit_code(self) -> int:
        if self.failures or (self.problems and not (self.untested or self.partial)):
            return 1
        return 0 if self.ok else 2

    def summary(self) -> str:
        counts = collections.Counter(result.status for result in self.results)
        order = ("passed", *BAD, "xfailed", "skipped")
        return ", ".join(f"{counts[s]} {s}" for s in order if counts[s] or s in order[:2])


def grouped(results: Iterable[Result], key: Callable[[Result], _Key]) -> dict[_Key, list[Result]]:
    groups = collections.defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups
