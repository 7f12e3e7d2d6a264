"""The optimizers that a table can have, and the slots that each keeps.

The 13 models are both the inputs of a Load op and the outputs of its Retrieve op. In their
formulas w is a row of `parameters`, g its gradient and lr the learning rate.
"""

from typing import Annotated, NamedTuple

from opdock import DType, Edges, Shape, TensorLike

ALL_SLOTS = ("parameters", *(f"auxiliary{k}" for k in range(1, 8)))
"""The tensor lists of LoadAll and RetrieveAll."""

Slot = Annotated[TensorLike, DType("float32"), Shape("shard_rows, dimension")]


class Slots(Edges):
    parameters: Slot


class StochasticGradientDescent(Slots):
    """w -= lr * g"""


class Adagrad(Slots):
    """accumulators += g^2
    w -= lr * g / sqrt(accumulators)"""

    accumulators: Slot


class AdagradMomentum(Slots):
    """accumulators += g^2 if beta2 == 1 else (1 - beta2) * (g^2 - accumulators)
    u = g * (accumulators + epsilon)^(-1 / exponent)
    momenta = momentum * momenta + u
    w -= lr * (momentum * momenta + u if use_nesterov else momenta)"""

    accumulators: Slot
    momenta: Slot


class ADAM(Slots):
    """momenta += (1 - beta1) * (g - momenta)
    velocities += (1 - beta2) * (g^2 - velocities)
    d = sqrt(velocities + epsilon^2) if use_sum_inside_sqrt else sqrt(velocities) + epsilon
    w -= lr * momenta / d"""

    momenta: Slot
    velocities: Slot


class FTRL(Slots):
    """a = accumulators + g^2
    linears += g - (a^-lr_power - accumulators^-lr_power) * w / lr
    w = (clip(linears, -l1, l1) - linears) / ((a^-lr_power + beta) / lr + 2 * l2)
    accumulators = a
    # With multiply_linear_by_lr, linears is kept multiplied by lr."""

    accumulators: Slot
    linears: Slot


class Momentum(Slots):
    """momenta = momentum * momenta + g
    w -= lr * (momentum * momenta + g if use_nesterov else momenta)"""

    momenta: Slot


class RMSProp(Slots):
    """ms += (1 - rho) * (g^2 - ms)
    mom = momentum * mom + lr * g / sqrt(ms + epsilon)
    w -= mom"""

    ms: Slot
    mom: Slot


class CenteredRMSProp(RMSProp):
    """ms += (1 - rho) * (g^2 - ms)
    mg += (1 - rho) * (g - mg)
    mom = momentum * mom + lr * g / sqrt(ms - mg^2 + epsilon)
    w -= mom"""

    mg: Slot


class Adadelta(Slots):
    """accumulators += (1 - rho) * (g^2 - accumulators)
    d = g * sqrt(updates + epsilon) / sqrt(accumulators + epsilon)
    w -= lr * d
    updates += (1 - rho) * (d^2 - updates)"""

    accumulators: Slot
    updates: Slot


class ProximalAdagrad(Adagrad):
    """accumulators += g^2
    s = lr / sqrt(accumulators)
    w = sign(w - s * g) * max(|w - s * g| - s * l1, 0) / (1 + s * l2)"""


class ProximalYogi(Slots):
    """m += (1 - beta1) * (g - m)
    v += (1 - beta2) * sign(g^2 - v) * g^2
    s = lr / (sqrt(v) + epsilon)
    w = sign(w - s * m) * max(|w - s * m| - s * l1, 0) / (1 + s * l2)"""

    v: Slot
    m: Slot


class MDLAdagradLight(Slots):
    """# No update rule is published, so the emulator refuses to train this table."""

    accumulators: Slot
    weights: Slot
    benefits: Slot


class FrequencyEstimator(Slots):
    """d = lr - last_hit_step  # The dynamic learning rate carries the global step.
    w = min(d, max_delta) if d >= outlier_threshold * w else w + tau * (min(d, max_delta) - w)
    last_hit_step = lr"""

    last_hit_step: Slot


class Algorithm(NamedTuple):
    field: str
    """Its field in OptimizationParameters."""
    slots: tuple[str, ...]
    """In TensorFlow's order, from `parameters` on, without the accumulation buffer."""
    title: str | None = None
    """Its name in LoadTPUEmbedding<title>Parameters, if it has such an op."""


_MODELS: dict[str, type[Slots]] = {
    "stochastic_gradient_descent": StochasticGradientDescent,
    "adagrad": Adagrad,
    "adagrad_momentum": AdagradMomentum,
    "adam": ADAM,
    "ftrl": FTRL,
    "momentum": Momentum,
    "rms_prop": RMSProp,
    "centered_rms_prop": CenteredRMSProp,
    "adadelta": Adadelta,
    "proximal_adagrad": ProximalAdagrad,
    "proximal_yogi": ProximalYogi,
    "mdl_adagrad_light": MDLAdagradLight,
    "frequency_estimator": FrequencyEstimator,
}

WITH_OWN_OPS = {
    model: Algorithm(field, tuple(model.model_fields), model.__name__)
    for field, model in _MODELS.items()
}

_AUXILIARIES_OF_THE_REST = {
    "assign": 0,
    "bounded_adagrad": 1,
    "lion": 1,
    "online_yogi": 2,
    "frequency_aware_adagrad": 2,
}

ALGORITHMS = {
    **{algorithm.field: algorithm for algorithm in WITH_OWN_OPS.values()},
    **{f: Algorithm(f, ALL_SLOTS[: 1 + count]) for f, count in _AUXILIARIES_OF_THE_REST.items()},
}
