"""Rows, wide integers, given sizes and accuracy, on small declared ops such as authors write."""

from typing import Annotated

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import Call, DType, Kernel, Op, OpSpec, Shape, Tensor, Tensors, TypeAttr
from opdock_conformance.errors import UsageError
from opdock_conformance.examiner import Examiner
from opdock_conformance.expected.baseline import Baseline
from opdock_conformance.messages import Setup
from opdock_conformance.options import Options
from opdock_conformance.results import Report


class Rows(Op):
    T = TypeAttr("float32", "float16", "bfloat16")

    class Inputs(Tensors):
        x: Annotated[Tensor, Shape("rows, n")]

    class Outputs(Tensors):
        y: Annotated[Tensor, Shape("rows, n")]

    call = Call(Inputs, Outputs)


class WithIntegers(Op):
    class Inputs(Tensors):
        x: Annotated[Tensor, Shape("n")]
        k: Annotated[Tensor, Shape("n"), DType("int32")]

    class Outputs(Tensors):
        y: Annotated[Tensor, Shape("n")]

    call = Call(Inputs, Outputs)


class WithBias(Op):
    class Inputs(Tensors):
        x: Annotated[Tensor, Shape("n")]
        bias: Annotated[Tensor | None, Shape("n")] = None

    class Outputs(Tensors):
        y: Annotated[Tensor, Shape("n")]

    call = Call(Inputs, Outputs)


@pytest.fixture
def results(plugin_of, examine):
    def run(op, reference, fn, check, dtype="float32", **options):
        kernel = Kernel(op, fn, name="mine", dtypes=(dtype,))
        registry = opdock.Registry([plugin_of([OpSpec(op, reference=reference)], [kernel])])
        return [evidence.result for evidence in examine(registry, check=check, **options)]

    return run


def in_float32(fn):
    return lambda x: tf.cast(fn(tf.cast(x, tf.float32)), x.dtype)


def normalised(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)


def two_passes(x, epsilon=1e-5):
    centred = x - tf.reduce_mean(x, 1, True)
    return centred * tf.math.rsqrt(tf.reduce_mean(centred**2, 1, True) + epsilon)


def one_pass(x):
    mean = tf.reduce_mean(x, 1, True)
    return (x - mean) * tf.math.rsqrt(tf.reduce_mean(x**2, 1, True) - mean**2 + 1e-5)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("fn", "dtype", "status"),
    [
        (two_passes, "float32", "passed"),
        (in_float32(two_passes), "float16", "passed"),
        (in_float32(two_passes), "bfloat16", "passed"),
        (one_pass, "float32", "failed"),
        (lambda x: two_passes(x, 1.1e-5), "float32", "failed"),
        (two_passes, "float16", "failed"),  # Its squares overflow.
    ],
)
def test_rows_tell_a_stable_normalisation_from_others(results, fn, dtype, status, seed):
    (result,) = results(Rows, normalised, fn, "values.rows", dtype, seed=seed)
    assert result.status == status, result.message


def rotated(x, k):
    return x * np.cos(0.37 * k)


def of_nibbles(x, k):
    return x * (k // 2**28 % 16)


@pytest.mark.parametrize(
    ("reference", "factor", "status"),
    [
        (rotated, lambda k: tf.cos(0.37 * tf.cast(k, tf.float32)), "passed"),
        (rotated, lambda k: tf.cos(0.37 * tf.cast(tf.cast(k, tf.float16), tf.float32)), "failed"),
        (of_nibbles, lambda k: k // 2**28 % 16, "passed"),
        (of_nibbles, lambda k: tf.cast(k, tf.float32) // 2**28 % 16, "failed"),
    ],
)
def test_integers_fill_their_range_and_only_numbers_may_be_rounded(
    results, reference, factor, status
):
    def kernel(x, k):
        return x * tf.cast(factor(k), x.dtype)

    (result,) = results(WithIntegers, reference, kernel, "values.edges")
    assert result.status == status, result.message


def test_a_declared_op_is_swept_only_if_it_is_elementwise(results):
    (swept,) = results(Rows, np.tanh, in_float32(tf.tanh), "values.sweep", "float16")
    assert (swept.status, swept.ulps) == ("passed", pytest.approx(0.5, abs=0.02))
    with pytest.raises(UsageError, match="sweep"):
        results(Rows, normalised, two_passes, "values.sweep", "float16")


def test_a_nan_is_reported_for_a_call_that_leaves_out_an_input(plugin_of, examine):
    def drops_nan(x, bias):
        return tf.where(tf.math.is_nan(x), 0.0, x)

    spec = OpSpec(
        WithBias, reference=lambda x, bias: x, prepare=lambda d: d.inputs.update(bias=None)
    )
    kernel = Kernel(WithBias, drops_nan, name="mine", dtypes=("float32",))
    (found,) = examine(opdock.Registry([plugin_of([spec], [kernel])]), check="values.special")
    result = found.result
    assert (result.status, result.failure, result.needs) == ("failed", "finite", "special")


@pytest.mark.parametrize(
    "obstacle", [{"backends": ("tpu",)}, {"unavailable": lambda: "there is no compiler"}]
)
@pytest.mark.parametrize("ops", [["Rows"], ["Rows", "WithBias"]])
def test_a_size_whose_kernel_cannot_run_is_an_error(plugin_of, examine, obstacle, ops):
    specs = [OpSpec(Rows, reference=lambda x: x), OpSpec(WithBias, reference=lambda x, bias: x)]
    kernels = [
        Kernel(Rows, lambda x: x, name="mine", **obstacle),
        Kernel(WithBias, lambda x, bias: x, name="mine"),
    ]
    with pytest.raises(UsageError, match=r"nothing was tested.*: there is no (TPU|compiler)"):
        examine(opdock.Registry([plugin_of(specs, kernels)]), op=ops, sizes={"rows": 9})


def test_a_given_size_runs_however_large_it_is(results):
    def wrong_at_one_size(x):
        return -x if x.shape == (1500, 1024) else x

    arguments = (Rows, lambda x: x, wrong_at_one_size, "values.sizes")
    assert results(*arguments)[0].status == "passed"
    assert results(*arguments, sizes=["rows=1500", "n=1024"])[0].status == "failed"


def test_a_given_size_that_prepare_changes_is_not_taken_for_tested(plugin_of, examine):
    spec = OpSpec(Rows, reference=lambda x: x, prepare=lambda draft: draft.sizes.update(n=3))
    registry = opdock.Registry([plugin_of([spec], [Kernel(Rows, lambda x: x, name="mine")])])
    (found,) = examine(registry, check="values.sizes", dtype="float32", sizes={"n": 40})
    assert found.result.kit_error and "changes n from 40 to 3" in found.result.message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"inner": 8}}, r"--size inner: no selected op has this size \(sizes: n, rows\)"),
        ({"sizes": {"rows": 2**14, "n": 2**14}}, "too large a call, expected at most 67,108,864"),
        ({"sizes": {"n": 8}, "check": "shapes"}, "values.sizes and gradients.sizes"),
        ({"sizes": ["n"]}, "expected NAME=N"),
        ({"sizes": ["n=-1"]}, "greater than or equal to 0"),
    ],
)
def test_a_size_that_cannot_be_tested_is_an_error(plugin_of, options, message):
    kernel = Kernel(Rows, lambda x: x, name="mine")
    registry = opdock.Registry([plugin_of([OpSpec(Rows, reference=lambda x: x)], [kernel])])
    with pytest.raises(UsageError, match=message):
        Examiner(registry, Setup(Options.checked(options))).plan()


def test_a_bias_within_the_tolerance_shows_in_ulps_and_fails_a_baseline(results, tmp_path):
    exact, high = (
        results(Rows, np.square, in_float32(lambda x, by=by: by * x**2), "values$", "bfloat16")
        for by in (1.0, 1.02)
    )
    assert [r.status for r in (*exact, *high)] == ["passed", "passed"]
    assert exact[0].ulps <= 0.5 and 4 < high[0].ulps < 7
    (tmp_path / "old.json").write_text(Report(environment={}, results=exact).model_dump_json())
    baseline = Baseline(tmp_path / "old.json", Options())
    assert baseline.regressions(exact) == []
    (problem,) = baseline.regressions(high)
    assert f"grew from {exact[0].ulps:g} to {high[0].ulps:g} ULPs" in problem
