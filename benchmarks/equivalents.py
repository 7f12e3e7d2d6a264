"""Which mutants compute the same as their kernel. Each reason follows from the op's definition."""

from mutants import Mutant, Swap

from opdock import OpSpec
from opdock.testing import Random

_HINTS = {
    *("use_locking", "use_cudnn_on_gpu", "grad_a", "grad_b", "grad_x", "grad_y"),
    *("validate_indices", "validate_shape", "incompatible_shape_error", "sparse_gradient"),
}
_COMMUTATIVE = {
    *("Add", "AddV2", "Mul", "Maximum", "Minimum", "SquaredDifference", "ApproximateEqual"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LogicalAnd", "LogicalOr", "Equal", "NotEqual"),
}
_CONSTANT = {"OnesLike", "ZerosLike", "Fill"}
_SCALAR = {"L2Loss", "Rank", "Size", "CudnnRNNParamsSize"}
_PIECEWISE_CONSTANT = {"Ceil", "Floor", "Rint", "Round", "Sign", "FloorDiv", "TruncateDiv"}
_ONLY_SELECTS = {"ReluGrad": "features", "Relu6Grad": "features", "LeakyReluGrad": "features"}


def why_equivalent(spec: OpSpec, mutant: Mutant) -> str | None:
    """For a mutant that was not caught."""
    op, kind = spec.op.schema.name, mutant.kind
    if kind == "ignore attribute" and mutant.detail in _HINTS:
        return "the attribute changes no result of a valid call"
    if kind == "swap inputs" and op in _COMMUTATIVE:
        return "the op is commutative"
    if kind in ("spoil a tail", "flip an axis") and op in _CONSTANT | _SCALAR:
        return "the result is one number"
    if kind == "lose precision" and op in {"OnesLike", "ZerosLike", "Sign"}:
        return "the result needs no more bits"
    is_constant = op in _PIECEWISE_CONSTANT or _ONLY_SELECTS.get(op) == mutant.detail
    if kind == "scale gradient" and is_constant:
        return "the gradient is zero"
    if kind == "flip an axis" and isinstance(spec.compare, Random):
        return "independent draws are as right in another order"
    if kind == "ignore attribute" and mutant.detail == "data_format":
        return "the CPU's kernel has only one data format"
    if isinstance(mutant.change_call, Swap) and not mutant.change_call.has_swapped:
        return "the two inputs never had the same shape"
    return None
