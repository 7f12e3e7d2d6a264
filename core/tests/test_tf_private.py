"""If one of these fails, TensorFlow has moved something that `opdock.runtime._tf_private` uses."""

import pytest
import tensorflow as tf

from opdock.runtime import _tf_private


def test_the_fast_accessors_read_eager_tensors_only():
    tensor = tf.zeros([2, 3], tf.int64)
    assert _tf_private.eager_shape(tensor) == (2, 3)
    assert _tf_private.eager_dtype(tensor) == tf.int64.as_datatype_enum
    with pytest.raises(TypeError):
        _tf_private.eager_shape([1.0])


def test_op_and_kernel_definitions_can_be_read():
    assert _tf_private.op_def("Neg") in _tf_private.all_op_defs()
    assert _tf_private.get_registered_kernels_for_op("Neg").kernel
    assert "Neg" in {kernel.op for kernel in _tf_private.get_all_registered_kernels().kernel}


def test_a_generated_wrapper_runs_its_op():
    assert _tf_private.generate_wrapper(_tf_private.op_def("Neg"))(x=2).numpy() == -2


def test_a_handle_tells_of_its_variable():
    variable = tf.Variable(tf.zeros([4], tf.float16))
    assert _tf_private.handle_spec(variable.handle) == tf.TensorSpec([4], tf.float16)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_scopes_around_a_trace_can_be_read(jit_compile):
    seen = []

    @tf.function(jit_compile=jit_compile)
    def trace():
        with tf.device("/job:localhost"), tf.device("/CPU:1"):
            seen.extend([_tf_private.inside_xla(), _tf_private.enclosing_device()])

    trace.get_concrete_function()
    assert seen == [jit_compile, "/job:localhost/device:CPU:1"]


def test_a_call_node_can_be_named():
    with tf.Graph().as_default(), _tf_private.capturing_call_node("mine", {}) as created:
        tf.function(lambda: tf.constant(1))()
    assert [op.name for op in created] == ["mine"]
