"""The portable sparse kernels at sizes and in modes that the conformance kit does not reach."""

import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock import ops

MODES = {
    "eager": lambda fn: fn,
    "function": tf.function,
    "xla": tf.function(jit_compile=True),
}
INDICES = {
    "repeated": lambda rng: rng.integers(0, 4, 20_000),
    "unique": lambda rng: rng.permutation(20_000),
    "skewed": lambda rng: rng.zipf(1.3, 20_000) % 20_000,
}


def momentum(kernel="portable"):
    """Its result depends on the order of a row's gradients, and its native kernel is serial."""
    return ops.ResourceSparseApplyMomentum().using(kernel)


def after_native(inputs, values_of):
    copy = inputs | {name: tf.Variable(value) for name, value in values_of(inputs).items()}
    momentum("native").call(**copy)
    return values_of(copy)


def assert_close(got, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, rtol=1e-10, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("mode", MODES)
def test_many_indices_are_applied_in_turn(mode, rng, valid_inputs, values_of):
    inputs = valid_inputs(momentum(), (20_000, 3), range(20_000), "float64")
    step = MODES[mode](lambda indices: momentum().call(**inputs | {"indices": indices}))
    for draw in INDICES.values():
        indices = tf.constant(draw(rng))
        expected = after_native(inputs | {"indices": indices}, values_of)
        step(indices)
        assert_close(values_of(inputs), expected)


def test_any_list_of_indices_is_applied_in_turn(rng, valid_inputs, values_of):
    # Rows this wide make blocks of two, so a short list has several and a partial last one.
    inputs = valid_inputs(momentum(), (7, 2000), dtype="float64")

    @tf.function(input_signature=[tf.TensorSpec(None, tf.float64), tf.TensorSpec(None, tf.int32)])
    def step(grad, indices):
        momentum().call(**inputs | {"grad": grad, "indices": indices})

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.integers(0, 6), max_size=20))
    def check(indices):
        rows = {"grad": rng.normal(size=(len(indices), 2000)), "indices": np.int32(indices)}
        expected = after_native(inputs | rows, values_of)
        step(**rows)
        assert_close(values_of(inputs), expected)

    check()


def test_the_default_adagrad_does_not_race(rng):
    indices = INDICES["repeated"](rng)
    var, accum = (tf.Variable(np.ones((4, 64), np.float32)) for _ in range(2))
    grad = np.ones((len(indices), 64), np.float32)
    ops.ResourceSparseApplyAdagrad().call(var=var, accum=accum, lr=1, grad=grad, indices=indices)
    counts = np.bincount(indices)
    np.testing.assert_array_equal(accum.numpy().T, [1 + counts] * 64)
    expected = [1 - np.sum(np.arange(2, count + 2) ** -0.5) for count in counts]
    np.testing.assert_allclose(var.numpy().T, [expected] * 64, rtol=1e-4)


def test_a_long_eager_call_does_not_keep_the_last_tables_shape(rng, valid_inputs, values_of):
    for shape in [(3,), (50,), (50, 2)]:
        inputs = valid_inputs(momentum(), shape, rng.integers(0, shape[0], 64), "float64")
        expected = after_native(inputs, values_of)
        momentum().call(**inputs)
        assert_close(values_of(inputs), expected)


def test_under_xla_a_bad_index_changes_nothing(valid_inputs, values_of):
    inputs = valid_inputs(momentum(), indices=(0, 0, 1, 3))
    op = ops.ResourceSparseApplyMomentum()
    step = MODES["xla"](lambda indices: op.call(**inputs | {"indices": indices}))
    before = values_of(inputs)
    for bad in (-1, 4, 2**32 + 1, -(2**63)):
        for indices in ([0, 0, 1, bad], [bad, bad, 2, 3]):
            step(tf.constant(indices, tf.int64))
            np.testing.assert_equal(values_of(inputs), before)
    step(tf.constant(inputs["indices"]))
    assert (inputs["var"].numpy() != before["var"]).any(1).tolist() == [True, True, False, True]


@pytest.mark.parametrize(("shape", "indices"), [((4, 3), ()), ((0, 3), ()), ((4, 0), (1, 1))])
def test_under_xla_there_may_be_nothing_to_update(shape, indices, valid_inputs, values_of):
    inputs = valid_inputs(momentum(), shape, indices)
    before = values_of(inputs)
    MODES["xla"](lambda: momentum().call(**inputs))()
    np.testing.assert_equal(values_of(inputs), before)


def test_a_traced_step_copies_no_table(valid_inputs):
    inputs = valid_inputs(momentum(), (1009, 2))
    indices = tf.constant(inputs.pop("indices"))
    step = MODES["xla"](lambda indices: momentum().call(**inputs, indices=indices))

    # After a sparse access, every dense read of a variable is a copy.
    graph = tf.function(step.python_function).get_concrete_function(indices).graph.as_graph_def()
    nested = [node for function in graph.library.function for node in function.node_def]
    used = {node.op for node in [*graph.node, *nested]}
    assert "ResourceScatterUpdate" in used
    assert not used & {"ReadVariableOp", "AssignVariableOp"}

    hlo = step.experimental_get_compiler_ir(indices)("optimized_hlo")
    on_tables = set(re.findall(r"= f32\[1009,2\]\S* ([\w-]+)\(", hlo))
    assert "parameter" in on_tables
    assert not on_tables & {"copy", "select"}


def test_a_half_precision_row_is_rounded_once():
    var, accum = (tf.Variable([2048.0], dtype=tf.float16) for _ in range(2))
    ops.ResourceSparseApplyAdagrad().call(
        var=var, accum=accum, lr=1.0, grad=[1.0] * 8, indices=[0] * 8
    )
    assert accum.numpy() == [2056]  # In float16, 2048 + 1 is 2048.
