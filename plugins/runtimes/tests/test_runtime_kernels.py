"""The kernels for XLA, TFLite and ONNX Runtime, called directly and through the kit."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import UnsupportedError, ops
from opdock_conformance import conform
from opdock_runtimes import Converted, Runtime
from opdock_runtimes.models import tflite_files, tflite_models

MODULES = {"xla": "tensorflow", "tflite": "ai_edge_litert", "onnxruntime": "tf2onnx"}
X = np.arange(6, dtype="float32").reshape(2, 3)
TEXTS = (b"text", b"", b"ends in\0")


@pytest.fixture(params=MODULES)
def runtime(request):
    pytest.importorskip(MODULES[request.param])
    return request.param


def test_a_named_runtime_computes_the_op(runtime):
    total = ops.Sum().keep_dims(True).using(runtime)
    for axis in (0, 1):  # An axis is converted with the op, so it must not be served from a cache.
        (got,) = total.call(input=X, reduction_indices=axis)
        np.testing.assert_array_equal(got, X.sum(axis, keepdims=True))
    largest = ops.TopKV2().using(runtime).call(input=X, k=2)
    np.testing.assert_array_equal(largest.values, [[2, 1], [5, 4]])
    np.testing.assert_array_equal(largest.indices, [[2, 1], [2, 1]])


def test_what_a_runtime_lacks_is_unsupported_and_not_run_by_tensorflow(runtime):
    with pytest.raises(UnsupportedError, match=f"AsString on {runtime}"):
        ops.AsString().using(runtime).call(input=np.ones(2, "complex64"))


@pytest.mark.parametrize("runtime", ["tflite"], indirect=True)
def test_an_op_that_is_folded_does_not_count_as_run(runtime):
    with pytest.raises(UnsupportedError, match="folds it to a constant"):
        ops.Shape().using(runtime).call(input=X)


@pytest.mark.parametrize("runtime", ["tflite"], indirect=True)
def test_a_scalar_string_reaches_tflite(runtime):
    for text in TEXTS:
        (filled,) = ops.Fill().using(runtime).call(dims=[2], value=tf.constant(text))
        assert filled.numpy().tolist() == [text, text]


@pytest.mark.parametrize("runtime", ["tflite"], indirect=True)
def test_a_scalar_string_reaches_a_tflite_model(runtime, tmp_path):
    fill = tf.function(lambda text: tf.fill([2], text), autograph=False)
    traced = fill.get_concrete_function(tf.TensorSpec([], tf.string))
    path = tmp_path / "fill.tflite"
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([traced], fill).convert())
    run = tflite_files.read(path, "serving_default").start()
    for text in TEXTS:
        assert run([np.array(text, object)])[0].tolist() == [text, text]


@pytest.mark.parametrize("runtime", ["tflite"], indirect=True)
def test_a_scalar_string_reaches_tflite_in_a_failure_script(runtime):
    script = {"np": np, "tf": tf}
    exec(tflite_models.CONVERTER.script, script)
    signature = [tf.TensorSpec([], tf.string, "input_0")]
    fill = tf.function(lambda text: [tf.fill([2], text)], signature, autograph=False)
    for text in TEXTS:
        assert script["run"](fill, [np.array(text, object)])[0].tolist() == [text, text]


def test_gradients_come_from_xla():
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        (y,) = ops.Square().using("xla").call(x=x)
    np.testing.assert_array_equal(tape.gradient(y, x), 2 * X)


def toy(run, is_constant=False):
    return Runtime("toy", lambda op: Converted(run, is_constant)).kernel("Neg").fn


def test_a_wrong_constant_is_returned_and_not_hidden_as_unsupported():
    np.testing.assert_array_equal(toy(lambda arrays: [X], is_constant=True)(x=tf.constant(X)), X)


def raising(error, stage):
    def fail(_):
        raise error

    return toy(fail) if stage == "run" else Runtime("toy", fail).kernel("Neg").fn


@pytest.mark.parametrize("stage", ["convert", "run"])
@pytest.mark.parametrize(
    "error",
    [
        UnsupportedError("no INT8"),
        NotImplementedError("no INT8"),
        RuntimeError("Type INT8 is not supported"),
        tf.errors.UnimplementedError(None, None, "no INT8"),
    ],
    ids=repr,
)
def test_a_refusal_is_unsupported_with_its_message(error, stage):
    with pytest.raises(UnsupportedError, match=r"Neg on toy: .*INT8"):
        raising(error, stage)(x=tf.constant(X))


@pytest.mark.parametrize("stage", ["convert", "run"])
@pytest.mark.parametrize(
    "error",
    [
        OSError(28, "No space left on device"),
        OSError(95, "Operation not supported"),
        MemoryError(),
        RuntimeError("index out of range"),
        RuntimeError("fallback for an unsupported op: std::bad_alloc"),
        ValueError("negative dimensions are not allowed"),
        TypeError("unsupported operand type(s) for +"),
        KeyError("unsupported"),
        tf.errors.ResourceExhaustedError(None, None, "this size is not supported"),
    ],
    ids=repr,
)
def test_any_other_error_is_raised_as_it_is(error, stage):
    with pytest.raises(type(error)) as caught:
        raising(error, stage)(x=tf.constant(X))
    assert caught.value is error


@pytest.mark.parametrize(
    ("runtime", "step"),
    [
        ("tflite", "tensorflow.compat.v1.lite.TFLiteConverter.convert"),
        ("onnxruntime", "tf2onnx.tfonnx.process_tf_graph"),
        ("onnxruntime", "onnxruntime.InferenceSession"),
    ],
    indirect=["runtime"],
)
def test_a_full_disk_fails_a_real_converter_and_is_not_remembered(runtime, step, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    x = np.ones(len(step), "float32")  # A shape that no earlier test has converted.
    negate = ops.Neg().using(runtime)
    with (
        mock.patch(step, side_effect=OSError(28, "No space left on device")),
        pytest.raises(OSError, match="No space left"),
    ):
        negate.call(x=x)
    np.testing.assert_array_equal(negate.call(x=x).y, -x)


def test_a_missing_package_is_named_with_its_command():
    runtime = Runtime("toy", print, modules=("no_such_module",), install="pip install toy")
    assert runtime.kernel("Neg").unavailable() == (
        "toy needs no_such_module. Install with: pip install toy"
    )


def test_runtimes_are_never_a_default():
    registry = opdock.default_registry()
    for op in ("Log", "BlockLSTM"):
        assert {kernel.name for kernel in registry.kernels(op)} >= set(MODULES)
        assert registry.resolve(op, eager=True).name not in MODULES


def test_a_kernel_of_an_undeclared_op_is_checked_when_the_op_is_looked_up():
    class Plugin:
        @opdock.hookimpl
        def opdock_kernels(self):
            return [opdock.Kernel("Neg", lambda y: y, name="odd", only_when_named=True)]

    registry = opdock.Registry([Plugin()])
    assert len(registry.kernels()) == 1 and not registry.plugins()[0].errors
    assert [kernel.name for kernel in registry.kernels("Neg")] == ["native"]
    assert "must take the keywords x" in registry.plugins()[0].errors[0]


def test_registering_imports_no_runtime():
    code = (
        "import sys, opdock; assert opdock.Registry(['runtimes']).plugin('runtimes')"
        ".collect('opdock_kernels', opdock.Kernel);"
        "print(*{'tensorflow', 'onnxruntime', 'tf2onnx', 'ai_edge_litert'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize(
    ("runtime", "op", "dtype", "check"),
    [
        ("xla", "Maximum", "float32", "values.special"),
        ("tflite", "Log", "float32", "values.special"),
        ("onnxruntime", "FloorDiv", "int32", "values"),
    ],
    indirect=["runtime"],
)
def test_sampling_finds_a_real_defect_and_passes_a_right_op(runtime, op, dtype, check):
    selected = {"op": [op, "Abs"], "dtype": dtype, "check": check, "device": "cpu"}
    report = conform(plugin="standard", kernel=runtime, **selected, jobs=1)
    assert (op, check) in {(result.op, result.check) for result in report.failures}
    assert {result.status for result in report.results if result.op == "Abs"} == {"passed"}


def test_a_batch_norm_needs_no_output_that_no_model_uses(runtime):
    ones = np.ones(3, "float32")
    builder = ops.FusedBatchNormV3().is_training(False).epsilon(1.0).using(runtime)
    got = builder.call(x=X[None, None], scale=ones, offset=ones, mean=ones, variance=3 * ones)
    np.testing.assert_allclose(got.y[0, 0], (X - 1) / 2 + 1, 1e-5)
    assert (got.reserve_space_1 is None) == (runtime != "xla")


def test_an_abort_of_tensorflows_shape_function_is_not_the_runtimes():
    report = conform(op="SplitV", kernel="xla", dtype="float32", check="values$", jobs=1)
    (narrow,) = (result for result in report.results if result.types.get("Tlen") == "int8")
    assert narrow.unsupported and "its shape function aborts" in narrow.message
