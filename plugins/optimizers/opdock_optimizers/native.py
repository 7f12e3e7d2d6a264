"""TensorFlow's own kernels: where they exist, and which calls they get wrong."""

from opdock import Invocation, Kernel, Op

_HALVES = ("float16", "bfloat16")
_COMPLEX = ("complex64", "complex128")

_FULL_PRECISION_ONLY = ("AdagradDA", "ProximalAdagrad", "ProximalGradientDescent")
_NO_BFLOAT16 = ("AdaMax", "SparseApplyRMSProp", "SparseApplyCenteredRMSProp")
_NO_GPU = (
    "AdagradDA",
    "ProximalGradientDescent",
    "SparseApplyMomentum",
    "SparseApplyRMSProp",
    "SparseApplyCenteredRMSProp",
)

ZERO_OVER_ZERO = "a weight whose accum and linear are 0 becomes NaN when l2 is 0"
STEP_ZERO = "rows become NaN when global_step is 0"
NO_COMPLEX_XLA = "XLA cannot compile it for complex numbers"
_RACE = "threads race on repeated indices"
_DEFECTS = {
    "ResourceApplyFtrl": f"under XLA {ZERO_OVER_ZERO}",
    "ResourceApplyFtrlV2": f"under XLA {ZERO_OVER_ZERO}",
    "ResourceSparseApplyAdagrad": _RACE,
    "ResourceSparseApplyAdagradV2": _RACE,
    "ResourceSparseApplyAdagradDA": STEP_ZERO,
    "ResourceSparseApplyFtrl": ZERO_OVER_ZERO,
    "ResourceSparseApplyFtrlV2": ZERO_OVER_ZERO,
}


def kernel(op: type[Op]) -> Kernel:
    name = op.schema.name
    return Kernel.native(
        name,
        backends=("cpu",) if name.endswith(_NO_GPU) else ("cpu", "gpu"),
        dtypes=tuple(dtype for dtype in op.schema.dtypes if dtype not in _missing_dtypes(name)),
        xla="Sparse" not in name and name != "ResourceApplyAdamWithAmsgrad",
        defects=_defect,
    )


def _missing_dtypes(op: str) -> tuple[str, ...]:
    if op.endswith(_FULL_PRECISION_ONLY):
        return _HALVES
    return ("bfloat16",) if op.endswith(_NO_BFLOAT16) else ()


def _defect(call: Invocation) -> str | None:
    if call.dtype in _HALVES:
        return "it rounds every intermediate value to half precision, where small squares vanish"
    if call.schema.name == "ResourceApplyMomentum" and call.dtype in _COMPLEX:
        return NO_COMPLEX_XLA
    return _DEFECTS.get(call.schema.name)
