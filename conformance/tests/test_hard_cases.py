"""Faults that gentle inputs or a loose comparison would let through, on small ops."""

import collections
import itertools
import re
from dataclasses import replace
from typing import Annotated

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import (
    Attr,
    Call,
    Kernel,
    Op,
    OpSpec,
    Sampled,
    Shape,
    Tensor,
    Tensors,
    TypeAttr,
)
from opdock.testing import EXACT, NONZERO, Ulps, broadcast, unary
from opdock_conformance.checks import calls
from opdock_conformance.examiner import Examiner
from opdock_conformance.messages import Assignment, Setup
from opdock_conformance.options import Options
from opdock_conformance.results import DeclaredTolerance
from opdock_conformance.sampling.sampler import Sampler
from opdock_conformance.scripts.writing import with_detail


def registry_of(spec, fn, dtype):
    kernels = [Kernel(spec.op, fn, name="mine", dtypes=(dtype,))] if fn else []

    class Plugin:
        opdock_ops = staticmethod(opdock.hookimpl(lambda: [spec]))
        opdock_kernels = staticmethod(opdock.hookimpl(lambda: kernels))

    return opdock.Registry([Plugin()])


def judged(spec, fn, dtype="float32", checks=(), tolerances=(), **options):
    """The evidence of each check on a kernel, by id, in this process. None is TensorFlow's own."""
    options = Options(plugin="Plugin", check=checks, dtype=dtype, **options)
    examiner = Examiner(registry_of(spec, fn, dtype), Setup(options, tolerances=tolerances))
    plan = examiner.plan()
    return {
        task.id.removeprefix(f"{task.op}/{task.kernel}/cpu/{dtype}").lstrip("/,"): replace(
            examiner.judge(Assignment(task)), earlier=plan.before(task)
        )
        for task in plan.tasks
        if not task.skipped_because
    }


def failing(*arguments, **options):
    found = judged(*arguments, **options)
    return {check: e.result.message for check, e in found.items() if e.result.status == "failed"}


def declared(*markers, shape="*shape", rules=()):
    class Unary(Op, rules=list(rules)):
        T = TypeAttr("float32", "float64", "bfloat16", "complex64", "int32")

        class Inputs(Tensors):
            x: Annotated[Tensor, Shape(shape), *markers]

        class Outputs(Tensors):
            y: Annotated[Tensor, Shape(shape)]

        call = Call(Inputs, Outputs)

    return Unary


def with_gradient(forward, backward):
    return lambda x: tf.custom_gradient(lambda x: (forward(x), lambda g: backward(x, g)))(x)


# Comparisons.


@pytest.mark.parametrize(
    ("op", "reference", "wrong", "dtype", "check"),
    [
        (
            declared(Sampled(-3, 3, (0.5,))),
            np.round,
            lambda x: tf.floor(x + 0.5),
            "float32",
            "values",
        ),
        (declared(), np.round, lambda x: tf.floor(x + 0.5), "float32", "values.edges"),
        (
            declared(Sampled(-0.9, 0.9, (1.0,))),
            np.arccos,
            lambda x: tf.where(x == 1, 1e9, tf.acos(x)),
            "float32",
            "values",
        ),
        (declared(), np.abs, lambda x: x + 0, "int32", "values.edges"),
        (
            declared(),
            lambda x: np.maximum(x, 0),
            lambda x: tf.where(x > 0, x, 0.0),
            "float32",
            "values.special",
        ),
        (
            declared(),
            lambda x: 1 / x,
            lambda x: tf.where(x == 0, 7.0, 1 / x),
            "float32",
            "values.special",
        ),
        (declared(), lambda x: 1e-9 * x, lambda x: 2e-9 * x, "float32", "values.edges"),
    ],
    ids=["jump", "halves", "beside nan", "negative", "nan", "pole", "tiny result"],
)
def test_a_declared_ops_fault_is_caught(op, reference, wrong, dtype, check):
    assert check in failing(OpSpec(op, reference=reference), wrong, dtype, [f"{check}$"])


def test_a_right_kernel_in_plain_float32_passes_every_check():
    def reference(x):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)

    def kernel(x):
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6)

    found = judged(OpSpec(declared(shape="*batch, n"), reference=reference), kernel)
    assert {check: e.result.message for check, e in found.items() if e.result.message} == {}
    assert {"values.special", "values.long", "values.threads", "gradients.sizes"} <= found.keys()


def test_elements_that_pass_only_through_slack_are_counted():
    """exp(60 x) magnifies the rounding of its argument past 8 ULPs."""
    op = declared(Sampled(0.5, 1.0))
    spec = OpSpec(op, reference=lambda x: np.exp(60 * x), compare=Ulps(8, slack=True))
    (evidence,) = judged(spec, lambda x: tf.exp(60 * x), checks=["values$"]).values()
    assert evidence.result.status == "passed" and evidence.result.slack_elements > 0
    assert failing(replace(spec, compare=Ulps(8)), lambda x: tf.exp(60 * x), checks=["values$"])


def test_slack_is_capped():
    """Rounding its input moves this result by 0.1%, which still does not excuse that error."""
    spec = OpSpec(declared(Sampled(1.0, 1.001)), reference=lambda x: x**10_000)

    def kernel(x):
        return tf.cast(1.001 * tf.cast(x, tf.float64) ** 10_000, tf.float32)

    assert failing(spec, kernel, checks=["values$"])


def test_a_vendors_tolerance_replaces_the_ops_comparison():
    spec = OpSpec("Abs", reference=np.abs, samples=unary(), compare=EXACT)
    loose = (DeclaredTolerance("A*", "float32", 0.02, 0.0),)
    assert failing(spec, lambda x: 1.01 * tf.abs(x), checks=["values$"])
    found = judged(spec, lambda x: 1.01 * tf.abs(x), checks=["values$"], tolerances=loose)
    result = found["values"].result
    assert (result.status, result.declared_tolerance) == ("passed", (0.02, 0.0))


def test_a_tolerance_is_reported_only_by_the_checks_that_used_it():
    spec = OpSpec("Abs", reference=np.abs, samples=unary(), compare=EXACT)
    loose = (DeclaredTolerance("Abs", "*", 0.02, 0.0),)
    found = judged(spec, lambda x: tf.abs(x), checks=["values$", "shapes$"], tolerances=loose)
    assert {c for c, e in found.items() if e.result.declared_tolerance} == {"values"}


@pytest.mark.parametrize(
    ("wrong", "is_caught"),
    [
        (lambda x, y: y, False),
        (lambda x, y: y + 0 * tf.reduce_sum(tf.where(x < 9, 0.0, x)), True),
        (lambda x, y: y + 0 * tf.reduce_sum(tf.minimum(x, 0), 1, keepdims=True), True),
    ],
    ids=["right", "one row spoils all", "a mask gives nan"],
)
def test_a_special_value_excuses_only_what_depends_on_it(wrong, is_caught):
    def reference(x):
        return np.broadcast_to(np.logaddexp.reduce(x, 1, keepdims=True), x.shape)

    def kernel(x):
        return wrong(x, tf.broadcast_to(tf.reduce_logsumexp(x, 1, keepdims=True), x.shape))

    spec = OpSpec(declared(shape="rows, n"), reference=reference)
    assert bool(failing(spec, kernel, checks=["values.special"])) == is_caught


def test_an_infinity_elsewhere_does_not_excuse_a_lost_nan():
    def kernel(x):
        is_lost = tf.math.is_nan(x) & tf.reduce_any(tf.math.is_inf(x))
        return tf.where(is_lost, 0.0, 2 * x)

    spec = OpSpec(declared(shape="rows, n"), reference=lambda x: 2 * x)
    assert "expected nan" in failing(spec, kernel, checks=["values.special"])["values.special"]


def test_repeating_a_call_stops_before_a_leak_fills_the_memory(monkeypatch):
    def leaking(x):
        kept.append(np.ones(2**21))  # 16 MiB
        return tf.identity(x)

    monkeypatch.setattr(calls, "RACE_SECONDS", 60.0)
    monkeypatch.setattr(calls, "RACE_GROWTH_BYTES", 2**25)
    monkeypatch.setattr(calls, "RACE_RUNS", range(4, 50))
    kept, spec = [], OpSpec(declared(shape="n"), reference=lambda x: x)
    result = judged(spec, leaking, checks=["values.threads"])["values.threads"].result
    assert result.status == "passed"
    assert len(kept) < 25 * result.cases


def test_a_refusal_while_a_case_is_drawn_does_not_end_the_check(monkeypatch):
    def refusing_the_second(sampler, request):
        if next(turns) == 1:
            raise opdock.UnsupportedError("no forward pass")
        return valid_case(sampler, request)

    spec = OpSpec("Neg", reference=np.negative, samples=unary())
    whole = judged(spec, None, checks=["values$"])["values"].result
    turns, valid_case = itertools.count(), Sampler.valid_case
    monkeypatch.setattr(Sampler, "valid_case", refusing_the_second)
    result = judged(spec, None, checks=["values$"])["values"].result
    assert (result.cases, result.refused) == (whole.cases - 1, {"no forward pass": 1})


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (tf.errors.UnimplementedError, "passed"),
        (tf.errors.NotFoundError, "passed"),
        (tf.errors.InvalidArgumentError, "passed"),
        (tf.errors.InternalError, "failed"),
        (tf.errors.ResourceExhaustedError, "crashed"),
    ],
)
def test_only_a_refusal_skips_an_optional_case_and_its_message_is_kept(error, status):
    def samples(draw):
        shape = draw.shape()
        if not shape:
            draw.optional("a scalar")
        return {"x": draw.array("x", shape)}

    def kernel(x):
        if not x.shape.rank:
            raise error(None, None, "its own words")
        return -x

    spec = OpSpec("Neg", reference=np.negative, samples=samples)
    result = judged(spec, kernel, checks=["values$"])["values"].result
    assert result.status == status and "its own words" in result.message


def test_a_reference_gets_float_attributes_as_float32():
    class Scale(Op):
        factor: Attr[float] = Attr(0.1)
        call = declared().call

    seen = set()

    def reference(x, factor):
        seen.add(factor)
        return x * factor

    spec = OpSpec(Scale, reference=reference)
    assert not failing(spec, lambda x, factor: x * factor, "float64", ["values$"])
    assert seen == {float(np.float32(0.1))}


# Gradients.


def _largest_zeroed(x, upstream):
    gradient = upstream * tf.cos(x)
    return tf.where(tf.abs(gradient) == tf.reduce_max(tf.abs(gradient)), 0 * gradient, gradient)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("backward", [lambda x, g: 1.1 * g * tf.cos(x), _largest_zeroed])
def test_a_wrong_bfloat16_gradient_fails(backward, seed):
    spec, options = OpSpec(declared(), reference=np.sin), {"checks": ["gradients.y"], "seed": seed}
    assert failing(spec, with_gradient(tf.sin, backward), "bfloat16", **options)
    assert not failing(spec, lambda x: tf.sin(x), "bfloat16", **options)


@pytest.mark.parametrize(("slope", "is_right"), [(1.0, True), (1.0001, False)])
def test_a_large_result_does_not_drown_the_finite_differences(slope, is_right):
    spec = OpSpec(declared(), reference=lambda x: x + 5e4)
    kernel = with_gradient(lambda x: x + 5e4, lambda x, g: slope * g)
    result = judged(spec, kernel, "float64", checks=["gradients.y"])["gradients.y"].result
    assert (result.status, result.slack_elements) == ("passed" if is_right else "failed", 0)


@pytest.mark.parametrize(("factor", "is_right"), [(1e7, True), (-1e7, False)])
def test_a_gradient_may_overflow_only_where_the_true_one_does(factor, is_right):
    spec = OpSpec("Neg", reference=lambda x: 1e7 * x, samples=[{"x": [1e-3, 2e-3]}])
    kernel = with_gradient(
        tf.identity, lambda x, g: tf.cast(factor * tf.cast(g, "float32"), x.dtype)
    )
    assert (not failing(spec, kernel, "float16", checks=["gradients.y"])) == is_right


def test_no_slope_is_demanded_beside_unspecified_results():
    def reference(x):
        return np.ma.masked_array(-x, (x != 0) & (abs(x) < 1e-3))

    spec = OpSpec("Neg", reference=reference, samples=[{"x": [0.0, 1.5]}])
    assert not failing(spec, lambda x: -x, checks=["gradients.y"])
    assert failing(spec, with_gradient(tf.negative, lambda x, g: g), checks=["gradients.y"])


def test_a_gradient_may_be_nan_only_at_an_unspecified_pole():
    def reference(x):
        return np.ma.masked_array(1 / np.where(x == 0, 1, x), x == 0)

    spec = OpSpec("Reciprocal", reference=reference, samples=[{"x": [0.0, 1.5]}])
    assert not failing(spec, tf.math.reciprocal, checks=["gradients.y"])
    wrong = with_gradient(tf.math.reciprocal, lambda x, g: g * np.nan)
    assert "at [1] is nan" in failing(spec, wrong, checks=["gradients.y"])["gradients.y"]


def test_a_complex_gradient_must_be_conjugated():
    spec, options = OpSpec(declared(), reference=np.square), {"checks": ["gradients.y"]}
    assert not failing(spec, lambda x: x * x, "complex64", **options)
    wrong = with_gradient(tf.square, lambda x, g: 2 * x * g)
    assert (
        "part of the gradient of x" in failing(spec, wrong, "complex64", **options)["gradients.y"]
    )


@pytest.mark.parametrize(
    ("slope", "is_right"), [(0.0, True), (0.5, True), (1.0, True), (2.0, False)]
)
def test_at_a_kink_any_slope_between_the_two_sides_is_right(slope, is_right):
    spec = OpSpec("Relu", reference=lambda x: np.maximum(x, 0), samples=[{"features": [0.0, 1.5]}])

    def relu(features):
        return with_gradient(tf.nn.relu, lambda x, g: g * tf.where(x == 0, slope, 1.0))(features)

    assert (not failing(spec, relu, checks=["gradients.activations"])) == is_right


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (2, False)])
def test_each_result_may_be_on_either_side_of_its_own_near_tie(factor, is_right):
    near_ties = {"x": [1.0, *[1 + 2**-7] * 8]}
    spec = OpSpec(declared(), reference=lambda x: np.maximum(x, x[0]), samples=[near_ties])

    def all_to_the_first(x, upstream):
        return tf.pad(factor * tf.reduce_sum(upstream, keepdims=True), [[0, len(x) - 1]])

    kernel = with_gradient(lambda x: tf.maximum(x, x[0]), all_to_the_first)
    assert (not failing(spec, kernel, "bfloat16", checks=["gradients.y"])) == is_right


@pytest.mark.parametrize("is_specified", [False, True])
def test_a_gradient_may_be_nan_where_an_unspecified_result_is(is_specified):
    def reference(x):
        return np.ma.masked_where((abs(x) > 50) & (not is_specified), x)

    def lost_past_50(x):
        return x * tf.where(abs(x) > 50, np.nan, 1.0)

    spec = OpSpec(declared(), reference=reference)
    assert bool(failing(spec, lost_past_50, checks=["gradients.rows"])) == is_specified


# Samples.


def test_a_refused_sample_is_drawn_again():
    def multiple_of_eight(call):
        call.require(call.sizes["n"] % 8 < 1, "n must be a multiple of 8")

    spec = OpSpec(declared(shape="n", rules=[multiple_of_eight]), reference=np.negative)
    result = judged(spec, lambda x: -x, checks=["values$"])["values"].result
    assert result.status == "passed" and result.cases >= 5


def test_a_check_with_too_few_valid_cases_does_not_pass():
    def rarely_valid(draw):
        if draw.integer(1, 1000) != 500:
            draw.reject("it is not the day")
        return {"x": [1.0]}

    spec = OpSpec("Neg", reference=np.negative, samples=rarely_valid)
    evidence = judged(spec, None, checks=["values$"])["values"]
    assert evidence.result.status == "failed" and evidence.result.kit_error
    assert re.match("(no valid case|only \\d+ of \\d+ cases).*not the day", evidence.result.message)


def test_every_type_attribute_varies_and_dtype_stays_t():
    def samples(draw):
        return {"input": draw.array("input", draw.shape())}

    spec = OpSpec("Size", reference=lambda input: np.size(input), samples=samples)
    found = judged(spec, None, checks=["values$"])
    assert {(e.result.dtype, *e.result.types.items(), e.result.status) for e in found.values()} == {
        ("float32", ("out_type", "int32"), "passed"),
        ("float32", ("out_type", "int64"), "passed"),
    }


def test_shrinking_keeps_to_one_fault():
    def kernel(x):
        return tf.zeros([1]) if x.shape[0] == 0 else -x * tf.cast(x.shape[0] <= 100, x.dtype)

    spec = OpSpec(declared(shape="n"), reference=np.negative)
    case = judged(spec, kernel, checks=["values.sizes"])["values.sizes"].case
    assert case.inputs["x"].size == 101


def test_a_generated_failure_shrinks():
    def samples(draw):
        return {"x": draw.array("x", draw.shape(min_rank=1))}

    def wrong_from_three_on(x):
        return -x if x.shape[-1] < 3 else x + 1

    spec = OpSpec("Neg", reference=np.negative, samples=samples, compare=EXACT)
    case = judged(spec, wrong_from_three_on, checks=["values$"])["values"].case
    assert case.inputs["x"].size == 3


def test_an_elementwise_failure_names_its_inputs_and_shrinks_to_one_element():
    spec = OpSpec("FloorMod", reference=np.mod, samples=broadcast(y=NONZERO), compare=EXACT)
    evidence = judged(spec, lambda x, y: tf.truncatemod(x, y), "int32", ["values$"])["values"]
    assert {array.size for array in evidence.case.arrays} == {1}
    x, y = (array.item() for array in evidence.case.arrays)
    assert evidence.result.message.endswith(f"; x is {x}, y is {y}") and x * y < 0


def test_a_cache_that_needs_a_reused_address_is_found():
    def cached(x):  # As if the allocator gave the first call's address to every fifth one.
        results = calls[tuple(x.shape)]
        results.append(-x)
        return results[0] if len(results) % 5 == 0 else results[-1]

    calls = collections.defaultdict(list)
    spec = OpSpec("Neg", reference=np.negative, samples=unary(), compare=EXACT)
    found = failing(spec, cached, checks=["values.repeat"])
    assert found["values.repeat"].startswith("after an earlier call")


# Scripts.


def test_a_failure_in_a_checks_second_case_is_cut_from_that_case():
    def samples(draw):
        draw.elementwise()
        return {"x": draw.array("x", [draw.size(1, 7), draw.size()])}

    sizes = []

    def reference(x):
        sizes.append(x.size)
        return -x

    def wrong_at_later_sizes(x):
        return -x if tf.executing_eagerly() else tf.where(tf.size(x) == sizes[0], -x, 7.0)

    spec = OpSpec("Neg", reference=reference, samples=samples, compare=EXACT)
    assert "is 7, expected" in failing(spec, wrong_at_later_sizes, checks=["modes.function"]).get(
        "modes.function"
    )


def test_a_shape_function_must_infer_what_the_declaration_fixes():
    """TensorFlow does not infer the length of Unique's output, which this declaration claims."""

    class Unique(Op):
        out_idx = TypeAttr("int32", default="int32")

        class Inputs(Tensors):
            x: Annotated[Tensor, Shape("n")]

        class Outputs(Tensors):
            y: Annotated[Tensor, Shape("n")]
            idx: Annotated[Tensor, Shape("n"), opdock.DType("out_idx")]

        call = Call(Inputs, Outputs)

    spec = OpSpec(Unique, reference=lambda x: (x, np.arange(len(x))), differentiable=False)
    found = failing(spec, Kernel.native("Unique").fn, checks=["shapes.inferred"])
    assert found["shapes.inferred"].startswith("y has the inferred shape (None,)")


def test_a_script_reproduces_a_failure_that_needs_earlier_calls(monkeypatch):
    def tiring():
        calls = itertools.count()
        return lambda x: -x if next(calls) < 15 else x

    spec = OpSpec("Neg", reference=np.negative, samples=unary(), compare=EXACT)
    evidence = judged(spec, tiring(), checks=["shapes$", "values$"])["values"]
    as_in_a_new_process = registry_of(spec, tiring(), "float32")
    monkeypatch.setattr(opdock, "default_registry", lambda: as_in_a_new_process)
    with pytest.raises(AssertionError, match="after earlier calls, y"):
        exec(with_detail(evidence, Setup(Options())).detail.script, {})
