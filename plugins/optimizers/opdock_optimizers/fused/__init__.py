"""The fused kernels of the dense ops, which read and write each variable once."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from opdock import Invocation, Kernel, Op
from opdock.fused import Function
from opdock_optimizers.fused import compiled

FUSE_FROM = 1 << 21
"""Elements from which one pass gains on TensorFlow's several, as variables outgrow the cache."""

_FASTER_THAN_NATIVE = ("Adadelta", "AdamWithAmsgrad", "CenteredRMSProp", "RMSProp")
"""Only these are defaults. The others have the lowest priority, and so must be named."""

# Each rule's function, with those of its inputs that the op lacks.
_FUNCTIONS: dict[str, tuple[Function, dict[str, Any]]] = {
    "Adadelta": (compiled.apply_adadelta, {}),
    "Adagrad": (compiled.apply_adagrad, {"epsilon": 0.0}),
    "AdagradV2": (compiled.apply_adagrad, {}),
    "Adam": (compiled.apply_adam, {"is_amsgrad": False}),
    "AdamWithAmsgrad": (compiled.apply_adam, {"is_amsgrad": True, "use_nesterov": False}),
    "CenteredRMSProp": (compiled.apply_rms_prop, {"is_centered": True}),
    "KerasMomentum": (compiled.apply_momentum, {"is_keras": True}),
    "Momentum": (compiled.apply_momentum, {"is_keras": False}),
    "RMSProp": (compiled.apply_rms_prop, {"is_centered": False}),
}


def kernels(ops: Iterable[type[Op]]) -> list[Kernel]:
    by_name = {op.schema.name: op for op in ops}
    return [
        Kernel(
            f"ResourceApply{rule}",
            function.for_op(by_name[f"ResourceApply{rule}"], partial(_arguments, **constants)),
            name="fused",
            dtypes=("float32",),
            stock_ops=False,
            unavailable=function.unavailable,
            accelerates=_is_large if rule in _FASTER_THAN_NATIVE else None,
        )
        for rule, (function, constants) in _FUNCTIONS.items()
    ]


def _is_large(call: Invocation) -> bool:
    count = call.element_count("grad")
    return isinstance(count, int) and count >= FUSE_FROM


def _arguments(*, use_locking: bool = False, **call: Any) -> dict[str, Any]:
    """The variables are always locked. A slot that the op lacks is not read, so any will do."""
    for flag, slot in (("is_amsgrad", "vhat"), ("is_centered", "mg")):
        if flag in call:
            call.setdefault(slot, call["var"])
    return call
