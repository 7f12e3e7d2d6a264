"""Fixtures of the optimizer plugin's tests."""

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture(params=["native", "portable"])
def kernel(request):
    return request.param


@pytest.fixture
def valid_inputs(rng):
    """Makes inputs for any of the ops: new variables of this shape, and Python scalars."""
    import tensorflow as tf

    def make(op, shape=(4, 3), indices=(2, 0), dtype="float32"):
        args = op.schema.input_args
        grad_shape = (len(indices), *shape[1:]) if "indices" in args else shape
        given = {"indices": np.array(indices, np.int64), "global_step": 3, "lr_power": -0.5}
        for name, arg in args.items():
            if arg.resource:
                low, high = (arg.sampled.low, arg.sampled.high) if arg.sampled else (-1, 1)
                given[name] = tf.Variable(tf.cast(rng.uniform(low, high, shape), dtype))
            elif name in ("grad", "delta"):
                given[name] = tf.cast(rng.uniform(-1, 1, grad_shape), dtype)
        return {name: given.get(name, 0.3) for name in args}

    return make


@pytest.fixture
def values_of():
    """Copies the variables among some inputs."""
    import tensorflow as tf

    return lambda inputs: {k: v.numpy() for k, v in inputs.items() if isinstance(v, tf.Variable)}
