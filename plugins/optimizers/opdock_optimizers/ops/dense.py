"""The `ResourceApply*` ops, which update whole variables."""

from opdock import Build, Call, Edges, Op, Tensors
from opdock_optimizers.ops.fields import (
    Decay,
    Epsilon,
    Gain,
    GlobalStep,
    Gradient,
    NoOutputs,
    Penalty,
    Power,
    Rate,
    RatePower,
    Slot,
    Squares,
    Variable,
    WithComplex,
    WithLocking,
    WithNesterov,
    WithScaledLinear,
    WithUpdateSlots,
    penalties_are_not_negative,
    rate_is_positive,
)


class _Dense(WithLocking, Op):
    pass


class ResourceApplyAdamWithAmsgrad(_Dense):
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


class ResourceApplyAdam(WithComplex, WithNesterov, _Dense):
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


class ResourceApplyAdaMax(_Dense):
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


class ResourceApplyGradientDescent(WithComplex, _Dense):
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


class ResourceApplyProximalGradientDescent(_Dense):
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


class ResourceApplyMomentum(WithComplex, WithNesterov, _Dense):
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


class ResourceApplyKerasMomentum(WithComplex, WithNesterov, _Dense):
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


class ResourceApplyAdagrad(WithComplex, WithUpdateSlots, _Dense):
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


class ResourceApplyAdagradV2(WithComplex, WithUpdateSlots, _Dense):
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


class ResourceApplyProximalAdagrad(_Dense, rules=[rate_is_positive, penalties_are_not_negative]):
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


class ResourceApplyAdagradDA(_Dense):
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


class ResourceApplyAdadelta(WithComplex, _Dense):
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


class ResourceApplyRMSProp(WithComplex, _Dense):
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


class ResourceApplyCenteredRMSProp(WithComplex, _Dense):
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


class ResourceApplyAddSign(_Dense):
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


class ResourceApplyPowerSign(_Dense):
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


class ResourceApplyFtrl(WithScaledLinear, _Dense):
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


class ResourceApplyFtrlV2(WithScaledLinear, _Dense):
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
