"""A sum in another order is no fault of a model, also where its terms cancel."""

import numpy as np
import tensorflow as tf

from opdock.extend.models import frozen_function
from opdock_conformance.model.truth import Truth


def wrong_outputs(function, x, got):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(x.shape))
    truth = Truth(frozen_function(traced))
    truth.add([x])
    return [index for index, _ in truth.failures(0, [np.float32(got)])]


def test_terms_that_cancel_exactly_may_leave_a_rounding_error():
    x = np.float32([0.7312, 2.9311, -0.7312, -2.9311])
    assert wrong_outputs(tf.reduce_sum, x, 2.4e-7) == []
    assert wrong_outputs(tf.reduce_sum, x, 1e-3) == [0]


def test_a_quantized_value_may_be_rounded_to_either_side_of_a_jump():
    def model(x):
        return tf.math.ceil(tf.quantization.fake_quant_with_min_max_args(x, num_bits=4))

    x = np.float32([4.1, 1.6])  # The step is 0.8.
    assert wrong_outputs(model, x, np.float32([5, 2])) == []
    assert wrong_outputs(model, x, np.float32([4, 3])) == [0]


def test_round_terms_must_cancel_exactly():
    assert wrong_outputs(tf.reduce_sum, np.float32([0.5, 3, -0.5, -3]), 2.4e-7) == [0]


def test_a_small_bias_may_be_the_first_term_of_its_product():
    def model(x):
        return 1 / tf.nn.bias_add(x @ tf.ones([2, 1]), [1.7e-5])

    x, bias = np.float32([[4, -4], [4, 4]]), np.float32(1.7e-5)
    fused = 1 / (bias + x[:, :1] + x[:, 1:])
    assert abs(fused[0, 0] * bias - 1) > 1e-3
    assert wrong_outputs(model, x, fused) == []
    assert wrong_outputs(model, x, fused * np.float32([[1], [1.001]])) == [0]
