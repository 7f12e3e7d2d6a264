"""The `ResourceSparseApply*` ops, which update listed rows."""

import math

from opdock import Build, Call, Edges, Invocation, Op, Tensors, TypeAttr
from opdock_optimizers.ops import dense
from opdock_optimizers.ops.fields import (
    Decay,
    Epsilon,
    GlobalStep,
    Indices,
    NoOutputs,
    Penalty,
    Rate,
    RatePower,
    RowGradients,
    SlotTable,
    SquaresTable,
    Table,
    WithComplex,
    WithLocking,
    WithNesterov,
    WithScaledLinear,
    WithUpdateSlots,
    penalties_are_not_negative,
    rate_is_positive,
)


def _by_rows(op: type[Op]) -> str:
    """The dense op's docstring, for its sparse twin."""
    summary, formula = op.schema.doc.replace("* delta", "* grad").split("\n\n")
    return f"{summary} It is applied to each listed row in turn.\n\n{formula}"


# These rules are those of TensorFlow's kernels, each of which has only some of them.


def _rows_are_not_empty(call: Invocation) -> None:
    """A row has at least one element."""
    width = math.prod((call.shape("var") or ())[1:])
    call.require(width >= 1, "var has rows of {} elements, expected at least 1", width)


def _rate_does_not_grow(call: Invocation) -> None:
    """lr_power is at most 0."""
    lr_power = call.value("lr_power")
    call.require(lr_power <= 0, "lr_power is {}, expected at most 0", lr_power)


_WIDE = (_rows_are_not_empty,)
_PROXIMAL = (*_WIDE, rate_is_positive, penalties_are_not_negative)
_FTRL = (*_PROXIMAL, _rate_does_not_grow)


class _Sparse(WithLocking, Op):
    Tindices = TypeAttr("int32", "int64")


class ResourceSparseApplyProximalGradientDescent(_Sparse, rules=_WIDE):
    __doc__ = _by_rows(dense.ResourceApplyProximalGradientDescent)

    class Inputs(Tensors):
        var: Table
        alpha: Rate
        l1: Penalty
        l2: Penalty
        grad: RowGradients
        indices: Indices

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyMomentum(WithComplex, WithNesterov, _Sparse):
    __doc__ = _by_rows(dense.ResourceApplyMomentum)

    class Inputs(Tensors):
        var: Table
        accum: SlotTable
        lr: Rate
        grad: RowGradients
        indices: Indices
        momentum: Decay

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyKerasMomentum(WithComplex, WithNesterov, _Sparse):
    __doc__ = _by_rows(dense.ResourceApplyKerasMomentum)

    class Inputs(Tensors):
        var: Table
        accum: SlotTable
        lr: Rate
        grad: RowGradients
        indices: Indices
        momentum: Decay

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyAdagrad(WithComplex, WithUpdateSlots, _Sparse, rules=_WIDE):
    __doc__ = _by_rows(dense.ResourceApplyAdagrad)

    class Inputs(Tensors):
        var: Table
        accum: SquaresTable
        lr: Rate
        grad: RowGradients
        indices: Indices

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyAdagradV2(WithComplex, WithUpdateSlots, _Sparse, rules=_WIDE):
    __doc__ = _by_rows(dense.ResourceApplyAdagradV2)

    class Inputs(Tensors):
        var: Table
        accum: SquaresTable
        lr: Rate
        epsilon: Epsilon
        grad: RowGradients
        indices: Indices

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyProximalAdagrad(_Sparse, rules=_PROXIMAL):
    __doc__ = _by_rows(dense.ResourceApplyProximalAdagrad)

    class Inputs(Tensors):
        var: Table
        accum: SquaresTable
        lr: Rate
        l1: Penalty
        l2: Penalty
        grad: RowGradients
        indices: Indices

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyAdagradDA(_Sparse, rules=_WIDE):
    __doc__ = _by_rows(dense.ResourceApplyAdagradDA)

    class Inputs(Tensors):
        var: Table
        gradient_accumulator: SlotTable
        gradient_squared_accumulator: SquaresTable
        grad: RowGradients
        indices: Indices
        lr: Rate
        l1: Penalty
        l2: Penalty
        global_step: GlobalStep

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyAdadelta(WithComplex, _Sparse):
    __doc__ = _by_rows(dense.ResourceApplyAdadelta)

    class Inputs(Tensors):
        var: Table
        accum: SquaresTable
        accum_update: SquaresTable
        lr: Rate
        rho: Decay
        epsilon: Epsilon
        grad: RowGradients
        indices: Indices

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyRMSProp(WithComplex, _Sparse):
    __doc__ = _by_rows(dense.ResourceApplyRMSProp)

    class Inputs(Tensors):
        var: Table
        ms: SquaresTable
        mom: SlotTable
        lr: Rate
        rho: Decay
        momentum: Decay
        epsilon: Epsilon
        grad: RowGradients
        indices: Indices

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyCenteredRMSProp(WithComplex, _Sparse):
    __doc__ = _by_rows(dense.ResourceApplyCenteredRMSProp)

    class Inputs(Tensors):
        var: Table
        mg: SlotTable
        ms: SquaresTable
        mom: SlotTable
        lr: Rate
        rho: Decay
        momentum: Decay
        epsilon: Epsilon
        grad: RowGradients
        indices: Indices

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyFtrl(WithScaledLinear, _Sparse, rules=_FTRL):
    __doc__ = _by_rows(dense.ResourceApplyFtrl)

    class Inputs(Tensors):
        var: Table
        accum: SquaresTable
        linear: SlotTable
        grad: RowGradients
        indices: Indices
        lr: Rate
        l1: Penalty
        l2: Penalty
        lr_power: RatePower

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyFtrlV2(WithScaledLinear, _Sparse, rules=_FTRL):
    __doc__ = _by_rows(dense.ResourceApplyFtrlV2)

    class Inputs(Tensors):
        var: Table
        accum: SquaresTable
        linear: SlotTable
        grad: RowGradients
        indices: Indices
        lr: Rate
        l1: Penalty
        l2: Penalty
        l2_shrinkage: Penalty
        lr_power: RatePower

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)
