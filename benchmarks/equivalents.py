"""Which mutants compute the same as their kernel. Each reason follows from the op's definition."""

from mutants import Mutant

from opdock import OpSpec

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


def why_equivalent(spec: OpSpec, mutant: Mutant) -> str | None:
    op, kind = spec.op.schema.name, mutant.kind
    if kind == "ignore attribute" and mutant.detail in _HINTS:
        return "the attribute changes no result of a valid call"
    if kind == "swap inputs" and op in _COMMUTATIVE:
        return "the op is commutative"
    if kind in ("spoil a tail", "flip an axis") and op in _CONSTANT | _SCALAR:
        return "the result is one number"
    if kind == "lose precision" and op in {"OnesLike", "ZerosLike", "Sign"}:
        return "the result needs no more bits"
    if kind == "scale gradient" and op in _PIECEWISE_CONSTANT:
        return "the gradient is zero"
    return None
