"""A family of ops: their specs, and what TensorFlow's CPU kernels are known to get wrong."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from opdock import ExpectedFailure, OpSpec
from opdock.testing import Samples

Reference = TypeVar("Reference", bound=Callable[..., Any])

_BELOW_ANY_OTHER_SPEC = -100
_CHECKS_VERSION = 2


class Family:
    def __init__(self, name: str) -> None:
        self.name = name
        self.specs: list[OpSpec] = []
        self.expected_failures: list[ExpectedFailure] = []

    def add(
        self, op: str, reference: Callable[..., Any], samples: Samples, compare: Any, **options: Any
    ) -> None:
        """Add an op's spec. `options` are those of `OpSpec`."""
        self.specs.append(
            OpSpec(
                op,
                reference=reference,
                samples=samples,
                compare=compare,
                family=self.name,
                priority=_BELOW_ANY_OTHER_SPEC,
                **options,
            )
        )

    def spec(
        self, *ops: str, samples: Samples, compare: Any, **options: Any
    ) -> Callable[[Reference], Reference]:
        """A decorator that makes a function the reference of these ops."""

        def add(reference: Reference) -> Reference:
            for op in ops:
                self.add(op, reference, samples, compare, **options)
            return reference

        return add

    def defect(
        self,
        op: str,
        reason: str,
        *,
        checks: Sequence[str],
        dtypes: Sequence[str] = ("*",),
        environment: Mapping[str, str] | None = None,
        **conditions: Any,
    ) -> None:
        """Record a defect of TensorFlow's CPU kernel. `conditions` are `ExpectedFailure`'s."""
        self.expected_failures += [
            ExpectedFailure(
                op,
                "native",
                check,
                reason,
                backend="cpu",
                dtype=dtype,
                environment=environment,
                checks_version=_CHECKS_VERSION,
                **conditions,
            )
            for check in checks
            for dtype in dtypes
        ]
