"""The optimizers that keep moving averages of squared gradients: Adam and RMSProp."""

from opdock import Build, Call, Edges, Op, Tensors
from opdock_optimizers.ops.fields import (
    Decay,
    Epsilon,
    Gradient,
    Indices,
    NoOutputs,
    Power,
    Rate,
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
    WithNesterov,
    by_rows,
)


class ResourceApplyAdamWithAmsgrad(WithLocking, Op):
    """Adam that divides by the largest second moment so far (AMSGrad).

    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad^2
    vhat = max(vhat, v)
    alpha = lr * sqrt(1 - beta2_power) / (1 - beta1_power)
    var = var - alpha * m / (sqrt(vhat) + epsilon)
    """

    class Inputs(Tensors):
        var: Variable
        m: Slot
        v: Squares
        vhat: Squares
        beta1_power: Power
        beta2_power: Power
        lr: Rate
        beta1: Decay
        beta2: Decay
        epsilon: Epsilon
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceApplyAdam(WithComplex, WithNesterov, WithLocking, Op):
    """Adam, with epsilon added before the second moment's bias is corrected.

    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad^2
    alpha = lr * sqrt(1 - beta2_power) / (1 - beta1_power)
    step = beta1 * m + (1 - beta1) * grad if use_nesterov else m
    var = var - alpha * step / (sqrt(v) + epsilon)
    """

    class Inputs(Tensors):
        var: Variable
        m: Slot
        v: Squares
        beta1_power: Power
        beta2_power: Power
        lr: Rate
        beta1: Decay
        beta2: Decay
        epsilon: Epsilon
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceApplyAdaMax(WithLocking, Op):
    """Adam with the infinity norm.

    m = beta1 * m + (1 - beta1) * grad
    v = max(beta2 * v, abs(grad))
    var = var - lr / (1 - beta1_power) * m / (v + epsilon)
    """

    class Inputs(Tensors):
        var: Variable
        m: Slot
        v: Squares
        beta1_power: Power
        lr: Rate
        beta1: Decay
        beta2: Decay
        epsilon: Epsilon
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceApplyRMSProp(WithComplex, WithLocking, Op):
    """RMSProp with momentum, and with epsilon inside the root.

    ms = rho * ms + (1 - rho) * grad^2
    mom = momentum * mom + lr * grad / sqrt(ms + epsilon)
    var = var - mom
    """

    class Inputs(Tensors):
        var: Variable
        ms: Squares
        mom: Slot
        lr: Rate
        rho: Decay
        momentum: Decay
        epsilon: Epsilon
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyRMSProp(WithComplex, WithIndices, Op):
    __doc__ = by_rows(ResourceApplyRMSProp)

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


class ResourceApplyCenteredRMSProp(WithComplex, WithLocking, Op):
    """RMSProp that divides by the gradient's standard deviation.

    mg = rho * mg + (1 - rho) * grad
    ms = rho * ms + (1 - rho) * grad^2
    mom = momentum * mom + lr * grad / sqrt(ms - mg^2 + epsilon)
    var = var - mom
    """

    class Inputs(Tensors):
        var: Variable
        mg: Slot
        ms: Squares
        mom: Slot
        lr: Rate
        rho: Decay
        momentum: Decay
        epsilon: Epsilon
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyCenteredRMSProp(WithComplex, WithIndices, Op):
    __doc__ = by_rows(ResourceApplyCenteredRMSProp)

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


class ResourceApplyAdadelta(WithComplex, WithLocking, Op):
    """Adadelta, with its step scaled by lr.

    accum = rho * accum + (1 - rho) * grad^2
    update = grad * sqrt(accum_update + epsilon) / sqrt(accum + epsilon)
    accum_update = rho * accum_update + (1 - rho) * update^2
    var = var - lr * update
    """

    class Inputs(Tensors):
        var: Variable
        accum: Squares
        accum_update: Squares
        lr: Rate
        rho: Decay
        epsilon: Epsilon
        grad: Gradient

    class Inst(Inputs, Edges): ...

    call = Call(Inputs, NoOutputs)
    build = Build(Inputs, Inst)


class ResourceSparseApplyAdadelta(WithComplex, WithIndices, Op):
    __doc__ = by_rows(ResourceApplyAdadelta)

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
