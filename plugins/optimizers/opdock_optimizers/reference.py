"""The updates in numpy, in place. They share no arithmetic with the kernels.

Each function takes its op's arguments by keyword and ignores `use_locking`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import Array

Reference = Callable[..., None]


def of(op: str) -> Reference:
    """The reference of the op with this name."""
    form, _, rule = op.partition("Apply")
    return _row_by_row(_DENSE[rule]) if form == "ResourceSparse" else _DENSE[rule]


def _row_by_row(dense: Reference) -> Reference:
    """The sparse form: the dense update of one row after another, in the order listed."""

    def sparse(*, grad: Array, indices: Array, **arguments: Any) -> None:
        # Only the variables have rows; all else is a scalar or a flag.
        tables = {name: value for name, value in arguments.items() if np.ndim(value)}
        for row, row_grad in zip(indices, grad, strict=True):
            views = {name: table[row : row + 1] for name, table in tables.items()}
            dense(**arguments | views, grad=row_grad)

    return sparse


def gradient_descent(*, var: Array, alpha: Array, delta: Array, **_: bool) -> None:
    var -= alpha * delta


def proximal_gradient_descent(**arguments: Any) -> None:
    """The dense op calls its gradient delta, and the sparse one grad."""
    if "delta" in arguments:
        arguments["grad"] = arguments.pop("delta")
    _proximal_step(**arguments)


def momentum(
    *,
    var: Array,
    accum: Array,
    lr: Array,
    grad: Array,
    momentum: Array,
    use_nesterov: bool,
    **_: bool,
) -> None:
    accum *= momentum
    accum += grad
    var -= lr * grad + lr * momentum * accum if use_nesterov else lr * accum


def keras_momentum(*, lr: Array, grad: Array, **arguments: Any) -> None:
    """Momentum whose accumulator holds steps, not gradients."""
    momentum(lr=np.array(-1.0), grad=-lr * grad, **arguments)


def adagrad(**arguments: Any) -> None:
    adagrad_v2(epsilon=np.array(0.0), **arguments)


def adagrad_v2(
    *,
    var: Array,
    accum: Array,
    lr: Array,
    epsilon: Array,
    grad: Array,
    update_slots: bool,
    **_: bool,
) -> None:
    if update_slots:
        accum += grad**2
    var -= grad * (lr / (epsilon + np.sqrt(accum)))


def proximal_adagrad(*, accum: Array, lr: Array, grad: Array, **arguments: Any) -> None:
    accum += grad**2
    _proximal_step(alpha=lr * accum**-0.5, grad=grad, **arguments)


def adagrad_da(
    *,
    var: Array,
    gradient_accumulator: Array,
    gradient_squared_accumulator: Array,
    grad: Array,
    lr: Array,
    l1: Array,
    l2: Array,
    global_step: Array,
    **_: bool,
) -> None:
    gradient_accumulator += grad
    gradient_squared_accumulator += grad**2
    pull = _soft_threshold(gradient_accumulator, global_step * l1 if l1 > 0 else np.array(0.0))
    var[...] = -lr * pull / (np.sqrt(gradient_squared_accumulator) + lr * l2 * global_step)


def adadelta(
    *,
    var: Array,
    accum: Array,
    accum_update: Array,
    lr: Array,
    rho: Array,
    epsilon: Array,
    grad: Array,
    **_: bool,
) -> None:
    _decay(accum, rho, grad**2)
    update = np.sqrt(accum_update + epsilon) / np.sqrt(accum + epsilon) * grad
    var -= lr * update
    _decay(accum_update, rho, update**2)


def rms_prop(*, ms: Array, rho: Array, grad: Array, **arguments: Any) -> None:
    _decay(ms, rho, grad**2)
    _normalized_momentum(variance=ms, grad=grad, **arguments)


def centered_rms_prop(*, mg: Array, ms: Array, rho: Array, grad: Array, **arguments: Any) -> None:
    _decay(mg, rho, grad)
    _decay(ms, rho, grad**2)
    _normalized_momentum(variance=ms - mg**2, grad=grad, **arguments)


def adam(
    *,
    m: Array,
    v: Array,
    beta1: Array,
    beta2: Array,
    grad: Array,
    use_nesterov: bool,
    **arguments: Any,
) -> None:
    _decay(m, beta1, grad)
    _decay(v, beta2, grad**2)
    _corrected_step(
        first=beta1 * m + (1 - beta1) * grad if use_nesterov else m, second=v, **arguments
    )


def adam_with_amsgrad(
    *, m: Array, v: Array, vhat: Array, beta1: Array, beta2: Array, grad: Array, **arguments: Any
) -> None:
    _decay(m, beta1, grad)
    _decay(v, beta2, grad**2)
    np.maximum(vhat, v, out=vhat)
    _corrected_step(first=m, second=vhat, **arguments)


def ada_max(
    *,
    var: Array,
    m: Array,
    v: Array,
    beta1_power: Array,
    lr: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    grad: Array,
    **_: bool,
) -> None:
    _decay(m, beta1, grad)
    v[...] = np.maximum(np.abs(grad), v * beta2)
    var -= lr * (m / (1 - beta1_power)) / (v + epsilon)


def add_sign(*, alpha: Array, **arguments: Any) -> None:
    _sign_step(lambda agreement: alpha + agreement, **arguments)


def power_sign(*, logbase: Array, **arguments: Any) -> None:
    _sign_step(lambda agreement: np.exp(logbase) ** agreement, **arguments)


def ftrl(**arguments: Any) -> None:
    ftrl_v2(l2_shrinkage=np.array(0.0), **arguments)


def ftrl_v2(
    *,
    var: Array,
    accum: Array,
    linear: Array,
    grad: Array,
    lr: Array,
    l1: Array,
    l2: Array,
    l2_shrinkage: Array,
    lr_power: Array,
    multiply_linear_by_lr: bool,
    **_: bool,
) -> None:
    scale, scale_per_lr = (lr, 1.0) if multiply_linear_by_lr else (1.0, 1 / lr)
    sigma = np.power(accum + grad**2, -lr_power) - np.power(accum, -lr_power)
    linear += scale * (grad + 2 * l2_shrinkage * var) - scale_per_lr * sigma * var
    accum += grad**2
    pull = _soft_threshold(linear, scale * l1)
    quadratic = scale_per_lr * np.power(accum, -lr_power) + 2 * scale * l2
    var[...] = np.divide(-pull, quadratic, out=np.zeros_like(var), where=pull != 0)


def _decay(average: Array, rate: Array, sample: Array) -> None:
    average *= rate
    average += (1 - rate) * sample


def _soft_threshold(value: Array, threshold: Array) -> Array:
    return np.where(np.abs(value) <= threshold, 0, value - np.sign(value) * threshold)


def _proximal_step(
    *, var: Array, alpha: Array, l1: Array, l2: Array, grad: Array, **_: bool
) -> None:
    moved = var - alpha * grad
    var[...] = (_soft_threshold(moved, alpha * l1) if l1 > 0 else moved) / (1 + alpha * l2)


def _normalized_momentum(
    *,
    var: Array,
    mom: Array,
    variance: Array,
    lr: Array,
    momentum: Array,
    epsilon: Array,
    grad: Array,
    **_: bool,
) -> None:
    mom *= momentum
    mom += grad * (lr / np.sqrt(epsilon + variance))
    var -= mom


def _corrected_step(
    *,
    var: Array,
    first: Array,
    second: Array,
    beta1_power: Array,
    beta2_power: Array,
    lr: Array,
    epsilon: Array,
    **_: bool,
) -> None:
    """Epsilon is added before the second moment's correction: the paper's "epsilon hat"."""
    root = (np.sqrt(second) + epsilon) / np.sqrt(1 - beta2_power)
    var -= lr * (first / (1 - beta1_power)) / root


def _sign_step(
    gain: Callable[[Array], Array],
    *,
    var: Array,
    m: Array,
    lr: Array,
    sign_decay: Array,
    beta: Array,
    grad: Array,
    **_: bool,
) -> None:
    _decay(m, beta, grad)
    var -= lr * grad * gain(sign_decay * np.sign(grad * m))


_DENSE: dict[str, Reference] = {
    "GradientDescent": gradient_descent,
    "ProximalGradientDescent": proximal_gradient_descent,
    "Momentum": momentum,
    "KerasMomentum": keras_momentum,
    "Adagrad": adagrad,
    "AdagradV2": adagrad_v2,
    "ProximalAdagrad": proximal_adagrad,
    "AdagradDA": adagrad_da,
    "Adadelta": adadelta,
    "RMSProp": rms_prop,
    "CenteredRMSProp": centered_rms_prop,
    "Adam": adam,
    "AdamWithAmsgrad": adam_with_amsgrad,
    "AdaMax": ada_max,
    "AddSign": add_sign,
    "PowerSign": power_sign,
    "Ftrl": ftrl,
    "FtrlV2": ftrl_v2,
}
