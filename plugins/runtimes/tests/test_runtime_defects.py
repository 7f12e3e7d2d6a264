"""The defects that the manual's scoreboard page names, each shown without opdock.

They use each converter's usual entry point. If one fails, the runtime has changed: update the page.
"""

import numpy as np
import pytest
import tensorflow as tf
from numpy._core._multiarray_umath import __cpu_features__

raw = tf.raw_ops


def traced(op, *arrays):
    signature = [tf.TensorSpec(a.shape, a.dtype, f"x{i}") for i, a in enumerate(arrays)]
    return tf.function(op, input_signature=signature, autograph=False)


def on_onnx_runtime(op, *arrays):
    tf2onnx, onnxruntime = pytest.importorskip("tf2onnx"), pytest.importorskip("onnxruntime")
    function = traced(op, *arrays)
    model, _ = tf2onnx.convert.from_function(function, function.input_signature)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {f"x{i}": array for i, array in enumerate(arrays)})[0]


def on_tflite(op, array):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    function = traced(op, array)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [function.get_concrete_function()], function
    )
    interpreter = litert.Interpreter(model_content=converter.convert())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], array)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def on_xla(op, *arrays):
    return tf.function(op, jit_compile=True, autograph=False)(*arrays)


def ints(*values):
    return [np.int32([value]) for value in values]


def floats(*values):
    return [np.float32([value]) for value in values]


@pytest.mark.parametrize(
    ("op", "arrays", "gives", "right"),
    [
        (lambda x, y: x // y, ints(-7, 2), -3, -4),
        (lambda x, y: x % y, ints(1, -3), 1, -2),
        (lambda x, y: raw.Mod(x=x, y=y), ints(10, -7), -4, 3),
        (lambda x, y: raw.TruncateDiv(x=x, y=y), floats(3, 2), 1.5, 1),
        (lambda x, y: x > y, ints(2**31 - 1, 2**31 - 2), False, True),
        (lambda x, y: tf.bitwise.right_shift(x, y), [np.int8([-8]), np.int8([1])], 124, -4),
        (lambda i, x: tf.scatter_nd(i, x, [1]), [np.int32([[0], [0]]), np.float32([1, 2])], 2, 3),
        (lambda x, ids: tf.math.segment_mean(x, ids), [*floats(5), *ints(1)], [np.nan, 5], [0, 5]),
    ],
    ids=[
        "FloorDiv",
        "FloorMod",
        "Mod",
        "TruncateDiv",
        "Greater",
        "RightShift",
        "ScatterNd",
        "SegmentMean",
    ],
)
def test_onnx_runtime(op, arrays, gives, right):
    np.testing.assert_array_equal(op(*map(tf.constant, arrays)), right)
    np.testing.assert_array_equal(on_onnx_runtime(op, *arrays), gives)


def test_tflite_takes_the_largest_float_for_infinite():
    assert on_tflite(lambda x: tf.math.is_inf(x), *floats(-np.finfo("float32").max))


def test_tflite_loses_digits_of_a_small_expm1():
    (x,) = floats(1.5e-4)
    error = abs(on_tflite(lambda x: tf.math.expm1(x), x) / np.expm1(x.astype("float64")) - 1)
    assert error > 1e-4


@pytest.mark.skipif(__cpu_features__.get("AVX512F"), reason="with AVX-512, TFLite is right")
def test_tflite_has_a_finite_logarithm_of_nan():
    assert on_tflite(lambda x: tf.math.log(x), *floats(np.nan)) == pytest.approx(88.8, abs=0.1)


def test_tflite_has_no_reciprocal_root_of_zero():
    assert np.isnan(on_tflite(lambda x: tf.math.rsqrt(x), *floats(0)))


def test_xla_loses_a_nan_in_a_maximum():
    assert on_xla(lambda x, y: tf.maximum(x, y), *floats(0, np.nan)) == 0


def test_xla_takes_an_integer_exponent_of_64_for_0():
    assert on_xla(lambda x, y: tf.pow(x, y), *ints(0, 64)) == 1
