"""Failures get a severity, and those of one fault get one name."""

import pytest
import tensorflow as tf

import opdock
from opdock_conformance import faults
from opdock_conformance.checks import modes
from opdock_conformance.checks.exam import Skip
from opdock_conformance.messages import Setup
from opdock_conformance.options import Options
from opdock_conformance.scripts.writing import with_detail

CHECKS = ["shapes$", "shapes.empty", "values$", "values.edges", "values.special", "values.sizes"]


@pytest.fixture
def judged(examine, plugin_of):
    def run(op, fn, dtypes=("float32",), checks=CHECKS):
        kernel = opdock.Kernel(op, fn, name="mine", dtypes=dtypes, backends=("cpu",))
        registry = opdock.Registry(["standard", plugin_of(kernels=[kernel])])
        found = examine(registry, op=op, kernel="mine", check=checks)
        return faults.named([with_detail(evidence, Setup(Options())) for evidence in found])

    return run


def names(results):
    return [fault.name.partition(": ")[2] for fault in faults.grouped(results)]


def raises(x):
    raise ValueError("no")


@pytest.mark.parametrize(
    ("fn", "severity", "name"),
    [
        (lambda x: -x * (1 + 2e-5), "inexact", "inexact values"),
        (lambda x: -x * 1.01, "wrong", "wrong values"),
        (lambda x: -x + 0.01, "wrong", "wrong values"),
        (lambda x: -x[None], "wrong", "wrong shape or dtype"),
        (raises, "error", "raises ValueError"),
    ],
)
def test_one_fault_has_one_name_in_every_check(judged, fn, severity, name):
    results = judged("Neg", fn)
    failed = [result for result in results if result.status == "failed"]
    assert len(failed) >= 4 and len({result.fault for result in failed}) == 1
    assert names(results)[0] == name
    assert {result.severity for result in failed} == {severity}
    assert all(r.fault is None and r.severity is None for r in results if r.status == "passed")


def test_one_fault_has_one_name_in_every_dtype_and_in_the_gradient(judged):
    checks = [*CHECKS, "values.sweep", "gradients.y"]
    results = judged("Neg", lambda x: -x * 1.02, ("float16", "float32", "float64"), checks)
    assert names(results) == ["wrong values"]
    assert {result.severity for result in results if result.fault} == {"wrong", "inexact"}


def test_a_misplaced_nan_is_no_second_fault(judged):
    def backwards(input, shift, axis):
        return tf.roll(input, -shift, axis)

    assert names(judged("Roll", backwards)) == ["wrong values"]


def test_faults_that_need_other_inputs_are_apart(judged):
    def kernel(x):
        if not x.shape.num_elements():
            raise ValueError("empty")
        y = tf.where(tf.math.is_finite(x) & (abs(x) > 1e6), 0.0, -x * (1 + 2e-5))
        return tf.where(tf.math.is_nan(x), 0.0, y)

    assert names(judged("Neg", kernel)) == [
        "wrong values on extreme inputs",
        "a lost NaN or infinity on special inputs",
        "raises ValueError on empty inputs",
        "inexact values",
    ]


def test_one_fault_does_not_hide_another_in_the_same_check(judged):
    def kernel(x):
        if x.shape.rank == 1:
            raise ValueError("no vectors")
        return x if x.shape.rank > 2 else -x * (1 + 2e-5)

    (result,) = judged("Neg", kernel, checks=["values$"])
    assert [finding.severity for finding in result.findings] == ["wrong", "error", "inexact"]
    assert len({finding.fault for finding in result.findings}) == 3
    assert all(finding.detail.script for finding in result.findings)
    assert (result.relative_error, result.needs) == (2, "ordinary")


def test_a_wrong_gradient_is_apart_from_an_inexact_value(judged):
    @tf.custom_gradient
    def negative(x):
        return -x * (1 + 2e-5), lambda upstream: upstream

    results = judged("Neg", lambda x: negative(x), checks=["values$", "gradients.y"])
    assert names(results) == ["wrong values in gradients", "inexact values"]


def test_an_integer_is_never_inexact(judged):
    def kernel(x):
        return -x + tf.cast(x > 10**8, x.dtype)

    (fault,) = faults.grouped(judged("Neg", kernel, ("int32",), ["values.edges"]))
    assert (fault.lead.severity, fault.lead.needs) == ("wrong", "extreme")
    assert fault.lead.relative_error < 1e-7


def test_a_later_case_that_cannot_run_hides_no_fault(examine, plugin_of, monkeypatch):
    def fails_and_then_skips(subject, case, mode):
        raise next(errors, Skip("the kernel calls Python"))

    errors = iter([ValueError("no")])
    monkeypatch.setattr(modes, "_in_mode", fails_and_then_skips)
    kernel = opdock.Kernel("Neg", lambda x: -x, name="mine", dtypes=("float32",))
    registry = opdock.Registry(["standard", plugin_of(kernels=[kernel])])
    options = {"op": "Neg", "kernel": "mine", "check": "modes.saved_model", "profile": "full"}
    (evidence,) = examine(registry, **options)
    assert (evidence.result.status, evidence.result.message) == ("failed", "ValueError: no")
