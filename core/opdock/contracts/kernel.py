"""Kernels, and the backends that they run on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from opdock.contracts.converters import Converter
from opdock.contracts.custom_gradient import callable_by_keyword
from opdock.contracts.defects import Defect
from opdock.declaration.autograph import unconverted
from opdock.declaration.invocation import Invocation
from opdock.declaration.op import Op
from opdock.errors import PluginError

NATIVE_PRIORITY = 100
"""The default priority of `Kernel.native`."""
PORTABLE_PRIORITY = 200
"""The priority of most built-in portable kernels."""


class Tolerance(NamedTuple):
    """An allowed error: `atol`, plus `rtol` times the element's or the tensor's typical size."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class Backend:
    """A kind of device. With no device named, the present backend of highest priority runs."""

    name: str
    device_types: Sequence[str]
    priority: int = 0


BUILT_IN_BACKENDS = (
    Backend("cpu", ("CPU",), 10),
    Backend("gpu", ("GPU",), 20),
    Backend("tpu", ("TPU", "TPU_SYSTEM", "TPU_REPLICATED_CORE"), 30),
)


@dataclass(frozen=True, eq=False)
class Kernel:
    """An implementation of an op. `fn` is called as `tf.raw_ops.<Op>` is."""

    op: str | type[Op]
    fn: Callable[..., Any] = field(repr=False)
    _: KW_ONLY
    name: str
    backends: Sequence[str] = ("cpu",)
    dtypes: Sequence[str] | None = None
    """The values of T that it serves. None is all that the op allows."""
    priority: int = 0
    xla: bool = False
    """It compiles under a caller's `jit_compile=True`."""
    defects: Sequence[Defect] = field(default=(), repr=False)
    """What it gets wrong."""
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict, repr=False)
    """Tolerances by dtype, in place of the kit's own. Reports show that they were used."""
    stock_ops: bool = True
    """It traces to ops that stock TensorFlow has, so a saved graph needs no plugin."""
    calls_python: bool = False
    """Its graph calls back into Python, so no other process can run that graph."""
    eager_only: bool = False
    """It cannot be traced."""
    has_gradient: bool = True
    """If False, a kernel that has a gradient is preferred for an op that is differentiable."""
    only_when_named: bool = False
    """It is never a default, bridged or ported, and the kit leaves it out unless it is named."""
    is_wrapper: bool = False
    """It only hands its arguments to the code of another op's kernel, so it gets fewer cases."""
    unavailable: Callable[[], str | None] | None = field(default=None, repr=False)
    """Says why it cannot run on this machine, such as a missing library, or None if it can."""
    unsupported: Callable[[Invocation], str | None] | None = field(default=None, repr=False)
    """Says which of a call's attributes it cannot serve, or None if it serves them all."""
    accelerates: Callable[[Invocation], bool] | None = field(default=None, repr=False)
    """Makes it an accelerator, and says whether a call is large enough to gain from it.

    An accelerator's priority does not count. It becomes the default for such a call only in place
    of a winner from its own plugin.
    """
    for_op: Callable[[str], "Kernel"] | None = field(default=None, repr=False)
    """Makes a kernel like this one for any other op, which `opdock conform --model` may meet."""
    converter: Converter | None = field(default=None, repr=False)
    """How its runtime takes a whole model."""

    def __post_init__(self) -> None:
        if not isinstance(self.defects, Sequence) or not all(
            isinstance(defect, Defect) for defect in self.defects
        ):
            raise PluginError(
                f"kernel {self.name!r}: defects is {self.defects!r:.100}, expected a list of Defect"
            )
        object.__setattr__(self, "fn", callable_by_keyword(self.fn))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A kernel in a stored script may have None or a function here. Its case runs without.
        defects = state["defects"] if isinstance(state["defects"], Sequence) else ()
        vars(self).update(state, defects=defects)

    @classmethod
    def native(cls, op: str, **options: Any) -> "Kernel":
        """TensorFlow's own kernel. `build` makes it the real op, not a call node."""
        return cls(op, RawOp(op), **{"name": "native", "priority": NATIVE_PRIORITY, **options})

    @property
    def op_name(self) -> str:
        return self.op if isinstance(self.op, str) else self.op.schema.name

    @property
    def is_native(self) -> bool:
        return isinstance(self.fn, RawOp) and self.fn.name == self.op_name

    @property
    def is_runtime(self) -> bool:
        """Whether it converts or compiles each new call, and can do so for any op."""
        return self.for_op is not None

    def defects_in(self, call: Invocation, backend: str) -> list[Defect]:
        """The known defects that this call would meet on that backend."""
        return [defect for defect in self.defects if defect.covers(call, backend)]


@dataclass(frozen=True)
class RawOp:
    """`tf.raw_ops.<name>`, also for an op that has no Python wrapper. It loads on first use."""

    name: str

    @unconverted
    def __call__(self, /, **arguments: Any) -> Any:
        return raw_function(self.name)(**arguments)


@functools.cache
def raw_function(op: str) -> Callable[..., Any]:
    from opdock.runtime import native

    return native.wrapper(op)
