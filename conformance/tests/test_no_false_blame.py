"""Kernels that differ from the CPU's as a device's may are passed, and their neighbours are not."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import Kernel, Tolerance
from opdock.extend.testing import Request
from opdock.testing import Draw
from opdock_conformance.checks.values import right_results
from opdock_conformance.execution.errors import gist
from opdock_conformance.execution.feed import results
from opdock_conformance.messages import Setup
from opdock_conformance.options import Options
from opdock_conformance.oracle.failures import Failure
from opdock_conformance.oracle.outputs import check_results
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subjects import Subjects


@pytest.fixture(scope="module")
def statuses(examine, plugin_of):
    def judge(op, fn, check, *others, dtype="float32", **traits):
        kernel = Kernel(op, fn, name="mine", **traits)
        registry = opdock.Registry(["standard", plugin_of(kernels=[kernel, *others])])
        found = examine(registry, op=op, kernel="mine", dtype=dtype, check=check)
        return {evidence.result.status for evidence in found}

    return judge


def ten_bits(x):
    return tf.bitcast((tf.bitcast(x, tf.int32) + 0x1000) & ~0x1FFF, tf.float32)


@pytest.mark.parametrize(
    ("op", "fn", "check"),
    [
        ("Cholesky", lambda input: ten_bits(tf.linalg.cholesky(input)), "values$"),
        ("MatMul", lambda **a: ten_bits(tf.raw_ops.MatMul(**a)), "modes.fused_bias"),
    ],
)
def test_a_tolerance_applies_to_functions_and_to_checks_of_plugins(statuses, op, fn, check):
    assert statuses(op, fn, check) == {"failed"}
    assert statuses(op, fn, check, tolerances={"float32": Tolerance(2e-2, 1e-6)}) == {"passed"}


@pytest.mark.parametrize(("in_place_of_nan", "status"), [(-np.inf, "passed"), (1e9, "failed")])
def test_a_segments_nan_may_be_skipped_but_not_replaced(statuses, in_place_of_nan, status):
    def segment_max(data, segment_ids):
        values, ids = np.where(np.isnan(data), in_place_of_nan, data), segment_ids.numpy()
        output = np.full((ids.max(initial=-1) + 1, *values.shape[1:]), -np.inf, "float32")
        np.maximum.at(output, ids, values)
        output[np.bincount(ids) == 0] = 0
        return tf.constant(output)

    assert statuses("SegmentMax", segment_max, "values.special") == {status}


@pytest.mark.parametrize(("factor", "status"), [(2, "passed"), (0, "failed")])
def test_a_generators_step_is_free_but_not_zero(statuses, factor, status):
    def skip(resource, alg, delta):
        return tf.raw_ops.RngReadAndSkip(resource=resource, alg=alg, delta=factor * delta)

    assert statuses("RngReadAndSkip", skip, "values.edges", dtype="int64") == {status}


def test_a_backward_kernel_gets_the_reserve_spaces_of_its_forward_kernel(statuses):
    def forward(**arguments):
        outputs = tf.raw_ops.FusedBatchNormV3(**arguments)
        return outputs._replace(reserve_space_2=-outputs.reserve_space_2)

    def backward(reserve_space_2, **arguments):
        variance = -reserve_space_2 if arguments["is_training"] else reserve_space_2
        return tf.raw_ops.FusedBatchNormGradV3(reserve_space_2=variance, **arguments)

    paired = Kernel("FusedBatchNormV3", forward, name="mine")
    assert statuses("FusedBatchNormGradV3", backward, "values$", paired) == {"passed"}
    assert statuses("FusedBatchNormGradV3", backward, "values$") == {"failed"}


def subject_of(op, device):
    registry = opdock.Registry(["standard"])
    subjects, kernel = Subjects(registry, Setup(Options())), registry.kernels(op)[0]
    return subjects.subject(kernel, subjects.variants(kernel, "CPU")[0], device)


def by_fourier_transform(images, weights):
    """A VALID convolution of one channel, in float32."""
    spectra = [np.fft.rfft2(a, images.shape) for a in (images, weights[::-1, ::-1])]
    return np.fft.irfft2(spectra[0] * spectra[1], images.shape)[2:, 2:]


@pytest.mark.parametrize("outlier", [1e4, np.nan])
def test_only_a_gpu_may_convolve_by_a_transform(outlier):
    rng = np.random.default_rng(0)
    images, weights = (rng.normal(size=(n, n)).astype("float32") for n in (16, 3))
    images[5, 5] = outlier
    inputs = {"input": images[None, :, :, None], "filter": weights[:, :, None, None]}
    example = opdock.Example({**inputs, "strides": [1] * 4, "padding": "VALID"})
    got = by_fourier_transform(images, weights)[None, :, :, None]

    def check(device, output):
        subject = subject_of("Conv2D", device)
        check_results(Oracle(subject, subject.sampler.example_case(example)), {"output": output})

    check("/device:GPU:0", got)
    for device, output in (("/device:CPU:0", got), ("/device:GPU:0", np.nan_to_num(got) * 1.001)):
        with pytest.raises(Failure):
            check(device, output)


def test_a_random_op_is_filed_under_the_dtype_of_its_result():
    subject = subject_of("RandomUniform", "/device:CPU:0")
    assert subject.all_types == {"dtype": "float32", "T": "int32"}
    right_results(subject, subject.sampler.valid_case(Request(0)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_stray_indices_reach_the_limits_of_their_dtype(dtype):
    draw = Draw(opdock.ops.OneHot.schema, "float32", {"TI": dtype}, Request(0))
    strays, limits = draw.with_strays(np.full(500, 2, dtype), 5), np.iinfo(dtype)
    assert strays.dtype == dtype and {2, 5, limits.max} <= {*strays.tolist()}
    assert (strays.min() == limits.min) == (limits.min < 0)
    assert not {0, 1, 3, 4} & {*strays.tolist()}


def test_a_kernel_that_narrows_its_bounds_is_caught(statuses):
    def narrowing(begin, end, strides, **arguments):
        bounds = {"begin": begin, "end": end, "strides": strides}
        narrow = {name: tf.cast(tf.cast(t, tf.int16), tf.int32) for name, t in bounds.items()}
        return tf.raw_ops.StridedSlice(**narrow, **arguments)

    assert "failed" in statuses("StridedSlice", narrowing, "values.edges")


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1.01, False)])
def test_a_rate_of_zero_may_cancel_the_old_average(factor, is_right):
    registry = opdock.Registry(["optimizers"])
    kernel = registry.resolve("ResourceApplyAdam", name="native")
    subjects = Subjects(registry, Setup(Options()))
    subject = subjects.subject(kernel, subjects.variants(kernel, "CPU")[0], "/device:CPU:0")
    given = {"var": [0.93], "m": [0.26], "v": [1.3219017], "grad": [-0.00139], "beta2": 0}
    given |= {"beta1_power": 0.45, "beta2_power": 0.33, "lr": 0.35, "beta1": 0.58, "epsilon": 0.2}
    inputs = {name: np.asarray(value, np.float32) for name, value in given.items()}
    case = Case(Request(0, filled={"beta2": 0.0}), inputs=inputs)
    got = results(subject, case)
    oracle = Oracle(subject, case)
    assert abs(got["var"] - oracle.expected["var"]) > 1e-5
    with contextlib.nullcontext() if is_right else pytest.raises(Failure):
        check_results(oracle, {**got, "var": got["var"] * np.float32(factor)})


def test_the_order_of_updates_is_judged_in_a_dtype_that_cannot_be_added(examine):
    options = {"op": "AssignVariableOp", "dtype": "qint8", "check": "state.order"}
    (evidence,) = examine(opdock.Registry(["standard"]), profile="full", **options)
    assert evidence.result.status == "passed"


def test_the_reason_for_a_skip_is_the_error_and_not_the_stack_before_it():
    @tf.function
    def refuses(x):
        raise ValueError("it has no rule for this")

    with pytest.raises(ValueError, match="in user code") as raised:
        refuses(1.0)
    assert gist(raised.value) == "ValueError: it has no rule for this"
