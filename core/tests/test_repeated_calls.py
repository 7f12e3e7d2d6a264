"""A call like an earlier one skips validation, and must behave as if it had not."""

import numpy as np
import pytest
import tensorflow as tf

from opdock import SchemaError, ops
from opdock.runtime import dispatch


def momentum_step(var, accum, lr=1.0):
    grad = tf.ones(var.shape, var.dtype)
    ops.ResourceApplyMomentum().call(var=var, accum=accum, lr=lr, grad=grad, momentum=0.0)


def zeros(sizes=(2,), dtype="float32", **options):
    return tf.Variable(tf.zeros(sizes, dtype), **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_takes_its_own_floats_and_variables_without_a_conversion(dtype, monkeypatch):
    first, second = zeros(dtype=dtype), zeros(dtype=dtype)
    momentum_step(first, zeros(dtype=dtype), lr=0.5)
    monkeypatch.delattr(dispatch, "convert")
    momentum_step(second, zeros(dtype=dtype), lr=0.1)
    assert first.numpy().tolist() == [-0.5] * 2
    assert second.numpy().tolist() == np.full(2, -0.1, dtype).tolist()


def test_a_float_keeps_its_digits_beside_variables_of_16_bits():
    results = []
    for _ in range(2):
        var, accum = tf.Variable([1.0], dtype=tf.float16), zeros([1], "float16")
        ops.ResourceApplyMomentum().using("portable").call(
            var=var, accum=accum, lr=0.9999, grad=tf.ones([1], tf.float16), momentum=0.0
        )
        results.append(float(var[0]))
    assert results == pytest.approx([1e-4] * 2, rel=0.01)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda var: (var, var), "var and accum are the same variable"),
        (lambda var: (var, zeros([3])), r"accum has shape \(3\)"),
        (lambda var: (var, zeros([3]).handle), r"accum has shape \(3\)"),
        (lambda var: (var, zeros([3], shape=[None])), r"accum has shape \(3\)"),
        (lambda var: (var, zeros(dtype="float64")), "accum has dtype float64"),
        (lambda var: (var, zeros(), 1e39), "out of that range"),
    ],
)
def test_valid_calls_before_it_hide_no_mistake(mistake, message):
    kept = zeros()
    for accum in (kept, kept.handle, zeros(shape=[None])):
        momentum_step(zeros(), accum)
    var = zeros()
    with pytest.raises(SchemaError, match=message):
        momentum_step(*mistake(var))
    assert not var.numpy().any()


def test_a_tape_watches_its_variables():
    for value in (2.0, 3.0):
        variable = tf.Variable(value)
        with tf.GradientTape() as tape:
            read = ops.ReadVariableOp(dtype="float32").call(resource=variable).value
            square = ops.Mul().call(x=read, y=read).z
        with tf.GradientTape() as other:
            triple = ops.Mul().call(x=variable, y=3.0).z
        assert float(tape.gradient(square, variable)) == 2 * value
        assert (float(triple), float(other.gradient(triple, variable))) == (3 * value, 3)


@pytest.mark.parametrize(("enclosing", "conversions"), [("/CPU:0", 1), ("/CPU:9", 2)])
def test_a_target_overrules_an_enclosing_device_each_time(enclosing, conversions, monkeypatch):
    def counted(*arguments):
        calls.append(arguments)
        return convert(*arguments)

    calls, convert = [], dispatch._convert_eagerly
    monkeypatch.setattr(dispatch, "_convert_eagerly", counted)
    op, variable = ops.Mul().target_device_name("/CPU:0"), tf.Variable(2.0)
    with tf.device(enclosing):
        products = [op.call(x=variable, y=y).z for y in (3.0, 4.0)]
    assert ([float(product) for product in products], len(calls)) == ([6, 8], conversions)
