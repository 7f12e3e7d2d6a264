"""The portable kernels: a rule from `rules`, applied by `dense` or `sparse`."""

from collections.abc import Callable
from functools import partial

from opdock_optimizers.kernels import dense, rules, sparse

_RULES: dict[str, rules.Rule] = {
    "GradientDescent": rules.gradient_descent,
    "ProximalGradientDescent": rules.proximal_gradient_descent,
    "Momentum": rules.momentum,
    "KerasMomentum": rules.keras_momentum,
    "Adagrad": rules.adagrad,
    "AdagradV2": rules.adagrad,
    "ProximalAdagrad": rules.proximal_adagrad,
    "AdagradDA": rules.adagrad_da,
    "Adadelta": rules.adadelta,
    "RMSProp": rules.rms_prop,
    "CenteredRMSProp": rules.rms_prop,
    "Adam": rules.adam,
    "AdamWithAmsgrad": rules.adam,
    "AdaMax": rules.ada_max,
    "AddSign": rules.add_sign,
    "PowerSign": rules.power_sign,
    "Ftrl": rules.ftrl,
    "FtrlV2": rules.ftrl,
}


def portable(op: str) -> Callable[..., object]:
    """The portable kernel of the op with this name."""
    rule = _RULES[op.partition("Apply")[2]]
    return partial(sparse.update if "Sparse" in op else dense.update, rule)
