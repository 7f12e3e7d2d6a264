"""What a kernel gets wrong. It is declared once, on the kernel, and the rest is derived."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

from packaging.specifiers import SpecifierSet

from opdock.contracts.expected import ExpectedFailure
from opdock.contracts.models import WrongGradient
from opdock.declaration.invocation import Invocation
from opdock.declaration.op import Op
from opdock.errors import PluginError, SchemaError

DefectKind: TypeAlias = Literal["values", "gradient", "error"]


@dataclass(frozen=True)
class Defect:
    """A known fault of a kernel.

    The kernel is not the default for a call that the defect covers, and the conformance kit
    expects `checks` to fail. Of TensorFlow's own kernels, `inspect` reports the defects and
    `install` replaces the wrong gradients.
    """

    reason: str
    """A clause about the kernel, such as "it refuses an empty batch"."""
    _: KW_ONLY
    kind: DefectKind = "values"
    """Whether the values are wrong, the gradient is wrong or missing, or a valid call raises."""

    # Which calls it covers. Each default is all of them.
    backends: Sequence[str] | None = None
    dtypes: Sequence[str] | None = None
    tensorflow: str = ""
    """The versions of TensorFlow that have it, such as `<2.22`."""
    attrs: Mapping[str, Any] | None = None
    """Attribute values that the call must have."""
    when: Callable[[Invocation], bool] | None = field(default=None, repr=False)
    """A further test of the call. Shapes and values are None where they are unknown."""

    backward: str | None = None
    """The op through which a saved training graph gets the wrong gradient, for `inspect`."""

    # What the kit sees of it. These are passed on to `ExpectedFailure`, and change no call.
    checks: Sequence[str] = ()
    """The ids of the checks that fail. They may hold `*` and `?`."""
    message: str = ""
    environment: Mapping[str, str] | None = None
    strict: bool = True
    checks_version: int = 1
    evidence: Literal["seen", "read"] = "seen"
    """A defect that was only read in the kernel's source is never strict."""

    def __post_init__(self) -> None:
        if self.kind not in ("values", "gradient", "error"):
            raise PluginError(
                f"Defect: kind is {self.kind!r}, expected 'values', 'gradient' or 'error'"
            )
        for name in ("backends", "dtypes", "checks"):
            if isinstance(value := getattr(self, name), str):
                raise PluginError(f"Defect: {name} is {value!r}, expected a list of names")
        SpecifierSet(self.tensorflow)  # Raises now, and not in some later call.

    def covers(self, call: Invocation, backend: str | None = None) -> bool:
        """Whether this call has the defect on that backend, or with None on any."""
        if backend and self.backends is not None and backend not in self.backends:
            return False
        if self.dtypes is not None and call.dtype not in self.dtypes:
            return False
        if self.tensorflow and not _is_installed(self.tensorflow):
            return False
        if any(call.attrs.get(name) != value for name, value in (self.attrs or {}).items()):
            return False
        return self.when is None or bool(self.when(call))

    def expected_failures(self, op: type[Op], kernel: str) -> Iterator[ExpectedFailure]:
        """One entry for each check, backend and dtype."""
        places = itertools.product(self.checks, self.backends or ["*"], self.dtypes or ["*"])
        for check, backend, dtype in places:
            yield ExpectedFailure(
                op.schema.name,
                kernel,
                check,
                f"A known defect: {self.reason}.",
                backend=backend,
                dtype=dtype,
                tensorflow=self.tensorflow,
                message=self.message,
                attrs=self.attrs,
                when=functools.partial(_holds_for_case, op, self.when) if self.when else None,
                environment=self.environment,
                strict=self.strict and self.evidence == "seen",
                checks_version=self.checks_version,
                evidence=self.evidence,
            )

    def wrong_gradient(self, op: type[Op]) -> WrongGradient:
        """What `inspect` looks for in a training graph. The defect must name its `backward`."""

        def holds(attrs: Mapping[str, Any]) -> bool:
            return self.covers(Invocation.hypothetical(op.schema, attrs, attrs.get("T")))

        return WrongGradient(op.schema.name, str(self.backward), self.reason, when=holds)


class Defects(tuple[Defect, ...]):
    """A kernel's defects. Called with an `Invocation`, it gives the reason of the first found."""

    def __call__(self, call: Invocation) -> str | None:
        return next((defect.reason for defect in self if defect.covers(call)), None)


def _holds_for_case(
    op: type[Op],
    when: Callable[[Invocation], bool],
    attrs: Mapping[str, Any],
    inputs: Mapping[str, Any],
) -> bool:
    """Apply a defect's `when` to a case of the kit. A mistaken call has no defect."""
    try:
        call = Invocation.of_arrays(op.schema, attrs, inputs)
    except SchemaError:
        return False
    return bool(when(call))


def _is_installed(versions: str) -> bool:
    import tensorflow as tf

    return SpecifierSet(versions).contains(tf.__version__, prereleases=True)
