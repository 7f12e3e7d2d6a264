"""Activation functions, and the ops that compute the gradients of elementwise functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from opdock import Array
from opdock.testing import (
    EXACT,
    WIDE,
    Draw,
    Sample,
    Ulps,
    epsilon,
    same_shape,
    unary,
    with_arguments,
)
from opdock_standard.arithmetic import (
    AWAY_FROM_ZERO,
    COMPLEX_INFINITIES,
    PARTIAL_PRODUCTS,
    divide,
    masked,
    masking_complex_infinities,
    may_leave_range,
)
from opdock_standard.family import Family

family = Family("Activations")

SELU_SCALE = 1.0507009873554804934193349852946
SELU_ALPHA = 1.6732632423543772848170429916717
LEAKS = [0.2, 0.01, 0.0, 1.0, 2.5, -0.5]
AROUND_SIX = WIDE.mostly(-2, 8)

AT_NAN = "Results where the activation's own argument is NaN."
GATED = f"{AT_NAN} NaN and infinite gradients where the slope is zero."
CHAINED = f"{PARTIAL_PRODUCTS} A zero gradient times a slope that is NaN or infinite."


def elu(features: Array, alpha: float = 1.0) -> Array:
    return np.where(features < 0, alpha * np.expm1(features), features)


def softsign(features: Array) -> Array:
    return masked(features / (1 + np.abs(features)), np.isinf(features))


def features_to_rectify(draw: Draw) -> Sample:
    """One tensor of rank 0 to 6. Values: the dtype's whole range, with NaN and infinities."""
    sample = unary()(draw)
    if draw.dtype == "qint8" and sample["features"].size % 4:  # As TensorFlow's GPU kernel does.
        draw.optional("the kernel takes qint8 only in multiples of 4 elements")
    return sample


family.add("Relu", lambda features: np.maximum(features, 0), features_to_rectify, EXACT)
family.add("Relu6", lambda features: np.clip(features, 0, 6), unary(AROUND_SIX), EXACT)
family.add("Elu", elu, unary(), Ulps(4, within=(-1.0, math.inf)))
family.add("Selu", lambda features: SELU_SCALE * elu(features, SELU_ALPHA), unary(), Ulps(4))
family.add(
    "Softplus", lambda features: np.logaddexp(features, 0), unary(), Ulps(4, within=(0.0, math.inf))
)
family.add(
    "Softsign",
    softsign,
    unary(),
    Ulps(4, within=(-1.0, 1.0)),
    unspecified="Results for infinities.",
)


@family.spec("LeakyRelu", samples=with_arguments(unary(), alpha=LEAKS), compare=Ulps(1))
def leaky_relu(features: Array, *, alpha: float) -> Array:
    return np.where(features > 0, features, alpha * features)


# Gradients of the activations.


def _same_shape(*inputs: Array) -> None:
    if len({array.shape for array in inputs}) > 1:
        raise ValueError("the inputs must have one shape")


def _gated(gradients: Array, features: Array, is_open: Array) -> Array:
    """A kernel may select or multiply, which differ for NaN and infinities."""
    _same_shape(gradients, features)
    is_unspecified = np.isnan(features) | (~is_open & ~np.isfinite(gradients))
    return masked(np.where(is_open, gradients, 0), is_unspecified)


def _product(dtype: str, gradients: Array, *factors: Array) -> Array:
    stacked = np.stack([gradients, *factors])
    is_unspecified = may_leave_range(stacked, dtype, lambda exponents: exponents.sum(axis=0))
    # Some kernels give zero for a zero gradient without looking at the other factors.
    is_unspecified |= (gradients == 0) & ~np.isfinite(stacked).all(axis=0)
    return masked(stacked.prod(axis=0), is_unspecified)


@family.spec("ReluGrad", samples=same_shape(), compare=EXACT, unspecified=GATED)
def relu_grad(gradients: Array, features: Array) -> Array:
    return _gated(gradients, features, features > 0)


@family.spec("Relu6Grad", samples=same_shape(features=AROUND_SIX), compare=EXACT, unspecified=GATED)
def relu6_grad(gradients: Array, features: Array) -> Array:
    return _gated(gradients, features, (features > 0) & (features < 6))


@family.spec(
    "LeakyReluGrad",
    samples=with_arguments(same_shape(), alpha=LEAKS),
    compare=Ulps(1),
    unspecified=AT_NAN,
)
def leaky_relu_grad(gradients: Array, features: Array, *, alpha: float) -> Array:
    _same_shape(gradients, features)
    return masked(np.where(features > 0, gradients, alpha * gradients), np.isnan(features))


@family.spec("EluGrad", samples=same_shape(), compare=Ulps(2), unspecified=AT_NAN)
def elu_grad(gradients: Array, outputs: Array) -> Array:
    _same_shape(gradients, outputs)
    return masked(gradients * np.where(outputs < 0, outputs + 1, 1), np.isnan(outputs))


@family.spec(
    "SeluGrad",
    samples=same_shape(),
    compare=Ulps(4, low_precision=3, scale=lambda gradients: gradients),
    unspecified=f"{AT_NAN} An infinite gradient times a slope that may round to zero.",
)
def selu_grad(gradients: Array, outputs: Array, *, T: str) -> Array:
    _same_shape(gradients, outputs)
    slope = np.where(outputs < 0, outputs + SELU_SCALE * SELU_ALPHA, SELU_SCALE)
    may_be_zero = np.abs(slope) < epsilon(T) * SELU_SCALE * SELU_ALPHA
    return masked(gradients * slope, np.isnan(outputs) | (may_be_zero & np.isinf(gradients)))


@family.spec("SoftplusGrad", samples=same_shape(), compare=Ulps(6), unspecified=CHAINED)
def softplus_grad(gradients: Array, features: Array, *, T: str) -> Array:
    return _product(T, gradients, scipy.special.expit(features))


@family.spec("SoftsignGrad", samples=same_shape(), compare=Ulps(4), unspecified=CHAINED)
def softsign_grad(gradients: Array, features: Array, *, T: str) -> Array:
    root = 1 / (1 + np.abs(features))
    return _product(T, gradients, root, root)


# Gradients in terms of a function's result y. TensorFlow's registered gradients conjugate a
# complex y before they call SigmoidGrad and TanhGrad, and leave that to the other ops.


def from_result(*ops: str, compare: Ulps, samples: Any = None) -> Callable[..., Any]:
    def add(reference: Callable[..., Any]) -> Any:
        return family.spec(
            *ops,
            samples=samples or same_shape(),
            compare=compare,
            unspecified=f"{CHAINED} {COMPLEX_INFINITIES}",
        )(masking_complex_infinities(reference))

    return add


@from_result("InvGrad", "ReciprocalGrad", compare=Ulps(4))
def reciprocal_grad(y: Array, dy: Array, *, T: str) -> Array:
    return _product(T, -dy, y.conj(), y.conj())


@from_result("RsqrtGrad", compare=Ulps(4))
def rsqrt_grad(y: Array, dy: Array, *, T: str) -> Array:
    return _product(T, dy, np.full(y.shape, -0.5), y.conj(), y.conj(), y.conj())


@from_result("SqrtGrad", compare=Ulps(4), samples=same_shape(y=AWAY_FROM_ZERO))
def sqrt_grad(y: Array, dy: Array, *, T: str) -> Array:
    return _product(T, dy, np.full(y.shape, 0.5), divide(1, y.conj()))


@from_result("SigmoidGrad", compare=Ulps(4))
def sigmoid_grad(y: Array, dy: Array, *, T: str) -> Array:
    return _product(T, dy, y, 1 - y)


@from_result("TanhGrad", compare=Ulps(4, scale=lambda y, dy: dy * y * y))
def tanh_grad(y: Array, dy: Array, *, T: str) -> Array:
    return _product(T, dy, 1 - y, 1 + y)
