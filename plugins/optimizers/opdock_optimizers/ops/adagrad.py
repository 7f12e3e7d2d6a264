"""The optimizers that sum squared gradients: Adagrad and FTRL."""

from opdock import Build, Call, Edges, Op, Tensors
from opdock_optimizers.ops.fields import (
    Epsilon,
    GlobalStep,
    Gradient,
    Indices,
    NoOutputs,
    Penalty,
    Rate,
    RatePower,
    RowGradients,
    Slot,
    SlotTable,
    Squares,
    SquaresTable,
    Table,
    Variable,
    WithComplex,
    WithIndices,
    WithLocking,
    WithScaledLinear,
    WithUpdateSlots,
    by_rows,
)
from opdock_optimizers.ops.limits import (
    penalties_are_not_negative,
    rate_does_not_grow,
    rate_is_positive,
    rows_are_not_empty,
)

_IN_RANGE = (rate_is_positive, penalties_are_not_negative)
_SPARSE_FTRL = (rows_are_not_empty, *_IN_RANGE, rate_does_not_grow)


class ResourceApplyAdagrad(WithComplex, WithUpdateSlots, WithLocking, Op):
    """Adagrad with no epsilon, so accum should start above 0.

    accum = accum + grad^2 if update_slots else accum
    var = var - lr * grad / sqrt(accum)
    """

    class Inputs(Tensors):
        var: Variable
        accum: Squares
        lr: Rate
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyAdagrad(
    WithComplex, WithUpdateSlots, WithIndices, Op, rules=[rows_are_not_empty]
):
    __doc__ = by_rows(ResourceApplyAdagrad)

    class Inputs(Tensors):
        var: Table
        accum: SquaresTable
        lr: Rate
        grad: RowGradients
        indices: Indices

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceApplyAdagradV2(WithComplex, WithUpdateSlots, WithLocking, Op):
    """Adagrad with an epsilon outside the root.

    accum = accum + grad^2 if update_slots else accum
    var = var - lr * grad / (sqrt(accum) + epsilon)
    """

    class Inputs(Tensors):
        var: Variable
        accum: Squares
        lr: Rate
        epsilon: Epsilon
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyAdagradV2(
    WithComplex, WithUpdateSlots, WithIndices, Op, rules=[rows_are_not_empty]
):
    __doc__ = by_rows(ResourceApplyAdagradV2)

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


class ResourceApplyProximalAdagrad(WithLocking, Op, rules=_IN_RANGE):
    """Adagrad with L1 and L2 regularization, both at each element's own rate.

    accum = accum + grad^2
    rate = lr / sqrt(accum)
    var = shrink(var - rate * grad, rate * l1) / (1 + rate * l2)
    shrink(z, t) = sign(z) * max(abs(z) - t, 0)
    """

    class Inputs(Tensors):
        var: Variable
        accum: Squares
        lr: Rate
        l1: Penalty
        l2: Penalty
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyProximalAdagrad(WithIndices, Op, rules=[rows_are_not_empty, *_IN_RANGE]):
    __doc__ = by_rows(ResourceApplyProximalAdagrad)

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


class ResourceApplyAdagradDA(WithLocking, Op):
    """Adagrad with dual averaging. The old var is not used, and a negative l1 counts as 0.

    gradient_accumulator = gradient_accumulator + grad
    gradient_squared_accumulator = gradient_squared_accumulator + grad^2
    divisor = l2 * global_step * lr + sqrt(gradient_squared_accumulator)
    var = -lr * shrink(gradient_accumulator, global_step * l1) / divisor
    shrink(z, t) = sign(z) * max(abs(z) - t, 0)
    """

    class Inputs(Tensors):
        var: Variable
        gradient_accumulator: Slot
        gradient_squared_accumulator: Squares
        grad: Gradient
        lr: Rate
        l1: Penalty
        l2: Penalty
        global_step: GlobalStep

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyAdagradDA(WithIndices, Op, rules=[rows_are_not_empty]):
    __doc__ = by_rows(ResourceApplyAdagradDA)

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


class ResourceApplyFtrl(WithScaledLinear, WithLocking, Op):
    """Follow the regularized leader (FTRL-Proximal). Where shrink gives 0, var is 0.

    sigma = ((accum + grad^2)^-lr_power - accum^-lr_power) / lr
    accum = accum + grad^2
    k = lr if multiply_linear_by_lr else 1
    linear = linear + k * (grad - sigma * var)
    var = -shrink(linear, k * l1) / (k * (accum^-lr_power / lr + 2 * l2))
    shrink(z, t) = sign(z) * max(abs(z) - t, 0)
    """

    class Inputs(Tensors):
        var: Variable
        accum: Squares
        linear: Slot
        grad: Gradient
        lr: Rate
        l1: Penalty
        l2: Penalty
        lr_power: RatePower

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyFtrl(WithScaledLinear, WithIndices, Op, rules=_SPARSE_FTRL):
    __doc__ = by_rows(ResourceApplyFtrl)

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


class ResourceApplyFtrlV2(WithScaledLinear, WithLocking, Op):
    """FTRL-Proximal with L2 shrinkage, which reaches linear and not accum.

    sigma = ((accum + grad^2)^-lr_power - accum^-lr_power) / lr
    accum = accum + grad^2
    k = lr if multiply_linear_by_lr else 1
    linear = linear + k * (grad + 2 * l2_shrinkage * var - sigma * var)
    var = -shrink(linear, k * l1) / (k * (accum^-lr_power / lr + 2 * l2))
    shrink(z, t) = sign(z) * max(abs(z) - t, 0)
    """

    class Inputs(Tensors):
        var: Variable
        accum: Squares
        linear: Slot
        grad: Gradient
        lr: Rate
        l1: Penalty
        l2: Penalty
        l2_shrinkage: Penalty
        lr_power: RatePower

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyFtrlV2(WithScaledLinear, WithIndices, Op, rules=_SPARSE_FTRL):
    __doc__ = by_rows(ResourceApplyFtrlV2)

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
