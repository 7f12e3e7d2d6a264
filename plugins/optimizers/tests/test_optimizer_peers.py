"""Many steps of each rule against torch and Keras, which share no code with opdock."""

import math

import numpy as np
import pytest
import tensorflow as tf

from opdock import ops

START = np.random.default_rng(0).normal(size=(5, 3))
# Bursts make the second moment fall again, which is where AMSGrad differs from Adam.
BURSTS = np.where(np.arange(200) % 50 < 3, 5.0, 0.2)[:, None, None]
GRADS = np.random.default_rng(1).normal(size=(200, 5, 3)) * BURSTS
# Exact in float32, in which Keras keeps its settings.
LR, B1, B2, EPS, L1, L2, SHRINK = 1 / 32, 7 / 8, 31 / 32, 1 / 64, 1 / 4, 1 / 16, 1 / 8
ACCUM = 1 / 2


def adam(t, epsilon=EPS):
    powers = {"beta1_power": B1**t, "beta2_power": B2**t}
    return {**powers, "lr": LR, "beta1": B1, "beta2": B2, "epsilon": epsilon}


def torch_adam(t):
    """torch adds epsilon after correcting the second moment, TensorFlow before."""
    return adam(t, EPS * math.sqrt(1 - B2**t))


def ada_max(t, epsilon=EPS):
    return {name: value for name, value in adam(t, epsilon).items() if name != "beta2_power"}


def fixed(**scalars):
    return lambda t: scalars


MOMENTUM = fixed(lr=LR, momentum=B1)
RMS = {"lr": LR, "rho": B2, "momentum": B1}
FTRL = {"lr": LR, "l1": L1, "l2": L2, "lr_power": -0.25}
TORCH_ADAM = {"betas": (B1, B2), "eps": EPS}
TORCH_RMS = {"alpha": B2, "momentum": B1, "eps": 0.0}
KERAS_ADAM = {"beta_1": B1, "beta_2": B2, "epsilon": EPS}
KERAS_RMS = {"rho": B2, "momentum": B1, "epsilon": EPS}
KERAS_FTRL = {
    "learning_rate_power": -0.25,
    "l1_regularization_strength": L1,
    "l2_regularization_strength": L2,
}
ACCUMULATOR = {"initial_accumulator_value": ACCUM}
NESTEROV = {"use_nesterov": True}

# The rule, its attributes and its scalars at step t; then the peer's class and its settings.
TORCH = [
    ("AdamWithAmsgrad", {}, torch_adam, "Adam", {**TORCH_ADAM, "amsgrad": True}),
    ("Adam", {}, torch_adam, "Adam", TORCH_ADAM),
    # These two have their epsilon where TensorFlow's cannot stand in for it.
    ("AdaMax", {}, lambda t: ada_max(t, 0.0), "Adamax", {**TORCH_ADAM, "eps": 0.0}),
    ("RMSProp", {}, fixed(**RMS, epsilon=0.0), "RMSprop", TORCH_RMS),
    ("CenteredRMSProp", {}, fixed(**RMS, epsilon=0.0), "RMSprop", {**TORCH_RMS, "centered": True}),
    ("GradientDescent", {}, fixed(alpha=LR), "SGD", {}),
    ("Momentum", {}, MOMENTUM, "SGD", {"momentum": B1}),
    ("Momentum", NESTEROV, MOMENTUM, "SGD", {"momentum": B1, "nesterov": True}),
    ("Adagrad", {}, fixed(lr=LR), "Adagrad", {**ACCUMULATOR, "eps": 0.0}),
    ("AdagradV2", {}, fixed(lr=LR, epsilon=EPS), "Adagrad", {**ACCUMULATOR, "eps": EPS}),
    ("Adadelta", {}, fixed(lr=LR, rho=B2, epsilon=EPS), "Adadelta", {"rho": B2, "eps": EPS}),
]
KERAS = [
    ("AdamWithAmsgrad", {}, adam, "Adam", {**KERAS_ADAM, "amsgrad": True}),
    ("Adam", {}, adam, "Adam", KERAS_ADAM),
    ("AdaMax", {}, ada_max, "Adamax", KERAS_ADAM),
    ("KerasMomentum", {}, MOMENTUM, "SGD", {"momentum": B1}),
    ("KerasMomentum", NESTEROV, MOMENTUM, "SGD", {"momentum": B1, "nesterov": True}),
    ("RMSProp", {}, fixed(**RMS, epsilon=EPS), "RMSprop", KERAS_RMS),
    ("CenteredRMSProp", {}, fixed(**RMS, epsilon=EPS), "RMSprop", {**KERAS_RMS, "centered": True}),
    ("Ftrl", {}, fixed(**FTRL), "Ftrl", {**KERAS_FTRL, **ACCUMULATOR}),
    (
        "FtrlV2",
        {},
        fixed(**FTRL, l2_shrinkage=SHRINK),
        "Ftrl",
        {**KERAS_FTRL, **ACCUMULATOR, "l2_shrinkage_regularization_strength": SHRINK},
    ),
]


def case_id(case):
    return "-".join([case[0], *case[1]])


def grads_for(rule):
    return GRADS if rule == "AdamWithAmsgrad" else GRADS[:30]


def trained(op, scalars, grads, accum):
    """var after all the steps. A sparse op gets every row, in reverse."""
    args = op.schema.input_args
    starts = {name: np.full_like(START, accum if name == "accum" else 0) for name in args}
    variables = {name: tf.Variable(starts[name]) for name in op.schema.changed_inputs}
    variables["var"].assign(START)
    for t, grad in enumerate(grads, 1):
        if "indices" in args:
            inputs = {"grad": grad[::-1], "indices": np.arange(len(grad))[::-1]}
        else:
            inputs = {"delta" if "delta" in args else "grad": grad}
        op.call(**variables, **scalars(t), **inputs)
    return variables["var"].numpy()


def assert_every_kernel_reaches(expected, case):
    rule, attrs, scalars, _, settings = case
    accum = settings.get("initial_accumulator_value", 0)
    for name in (f"ResourceApply{rule}", f"ResourceSparseApply{rule}"):
        for kernel in ("native", "portable") if hasattr(tf.raw_ops, name) else ():
            op = getattr(ops, name)(**attrs).using(kernel)
            got = trained(op, scalars, grads_for(rule), accum)
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-12, err_msg=repr(op))


@pytest.mark.parametrize("case", TORCH, ids=case_id)
def test_rule_equals_torch(case):
    torch = pytest.importorskip("torch")
    rule, _, _, peer, settings = case
    parameter = torch.tensor(START, requires_grad=True)
    optimizer = getattr(torch.optim, peer)([parameter], lr=LR, **settings)
    for grad in grads_for(rule):
        parameter.grad = torch.tensor(grad)
        optimizer.step()
    assert_every_kernel_reaches(parameter.detach().numpy(), case)


@pytest.mark.parametrize("case", KERAS, ids=case_id)
def test_rule_equals_keras(case):
    import keras

    rule, _, _, peer, settings = case
    variable = keras.Variable(START, dtype="float64")
    optimizer = getattr(keras.optimizers, peer)(learning_rate=LR, **settings)
    for grad in grads_for(rule):
        optimizer.apply([tf.constant(grad)], [variable])
    assert_every_kernel_reaches(variable.numpy(), case)


def test_these_gradients_tell_amsgrad_from_adam():
    plain = trained(ops.ResourceApplyAdam(), adam, GRADS, 0)
    amsgrad = trained(ops.ResourceApplyAdamWithAmsgrad(), adam, GRADS, 0)
    assert np.abs(plain - amsgrad).max() > 1e-2
