"""Gradient descent, plain and with momentum."""

from opdock import Build, Call, Edges, Op, Tensors
from opdock_optimizers.ops.fields import (
    Decay,
    Gain,
    Gradient,
    Indices,
    NoOutputs,
    Penalty,
    Rate,
    RowGradients,
    Slot,
    SlotTable,
    Table,
    Variable,
    WithComplex,
    WithIndices,
    WithLocking,
    WithNesterov,
    by_rows,
)
from opdock_optimizers.ops.limits import rows_are_not_empty


class ResourceApplyGradientDescent(WithComplex, WithLocking, Op):
    """Plain gradient descent.

    var = var - alpha * delta
    """

    class Inputs(Tensors):
        var: Variable
        alpha: Rate
        delta: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceApplyProximalGradientDescent(WithLocking, Op):
    """Gradient descent with L1 and L2 regularization. A negative l1 counts as 0.

    var = shrink(var - alpha * delta, alpha * l1) / (1 + alpha * l2)
    shrink(z, t) = sign(z) * max(abs(z) - t, 0)
    """

    class Inputs(Tensors):
        var: Variable
        alpha: Rate
        l1: Penalty
        l2: Penalty
        delta: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyProximalGradientDescent(WithIndices, Op, rules=[rows_are_not_empty]):
    __doc__ = by_rows(ResourceApplyProximalGradientDescent)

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


class ResourceApplyMomentum(WithComplex, WithNesterov, WithLocking, Op):
    """Momentum that accumulates gradients.

    accum = momentum * accum + grad
    var = var - lr * (grad + momentum * accum if use_nesterov else accum)
    """

    class Inputs(Tensors):
        var: Variable
        accum: Slot
        lr: Rate
        grad: Gradient
        momentum: Decay

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyMomentum(WithComplex, WithNesterov, WithIndices, Op):
    __doc__ = by_rows(ResourceApplyMomentum)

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


class ResourceApplyKerasMomentum(WithComplex, WithNesterov, WithLocking, Op):
    """Momentum that accumulates steps, so a new lr does not rescale the old ones.

    accum = momentum * accum - lr * grad
    var = var + (momentum * accum - lr * grad if use_nesterov else accum)
    """

    class Inputs(Tensors):
        var: Variable
        accum: Slot
        lr: Rate
        grad: Gradient
        momentum: Decay

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyKerasMomentum(WithComplex, WithNesterov, WithIndices, Op):
    __doc__ = by_rows(ResourceApplyKerasMomentum)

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


class ResourceApplyAddSign(WithLocking, Op):
    """Longer steps where the gradient agrees with its mean, by a sum.

    m = beta * m + (1 - beta) * grad
    var = var - lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad
    """

    class Inputs(Tensors):
        var: Variable
        m: Slot
        lr: Rate
        alpha: Gain
        sign_decay: Gain
        beta: Decay
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceApplyPowerSign(WithLocking, Op):
    """Longer steps where the gradient agrees with its mean, by a power.

    m = beta * m + (1 - beta) * grad
    var = var - lr * exp(logbase * sign_decay * sign(grad) * sign(m)) * grad
    """

    class Inputs(Tensors):
        var: Variable
        m: Slot
        lr: Rate
        logbase: Gain
        sign_decay: Gain
        beta: Decay
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)
