"""The generators, domains and comparisons of `opdock.testing`."""

import contextlib
import math

import numpy as np
import pytest
import scipy.stats

from opdock import SchemaError, ops
from opdock.extend.testing import Arguments, Expectation, Request, numbers
from opdock.testing import (
    ANY,
    NONZERO,
    POSITIVE,
    WIDE,
    Accumulates,
    Draw,
    Ulps,
    assert_close,
    assert_distributed,
    between,
    masking_overflow,
)

DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "int8", "uint8", "int64")
VALUES = ("ordinary", "positive", "ties", "tiny", "large", "extreme", "special")


def drawn(domain, dtype, values):
    return numbers.widen(domain.draw(np.random.default_rng(0), (2000,), dtype, values))


def draw_of(seed, **request):
    return Draw(ops.GatherV2.schema, "float32", {"Tindices": "int32"}, Request(seed, **request))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kind_of_values_stays_inside_its_domain(dtype):
    for values in VALUES:
        assert not (drawn(NONZERO, dtype, values) == 0).any()
        assert not (drawn(POSITIVE, dtype, values).real <= 0).any()
        inside = drawn(between(1, 5), dtype, values).real
        assert ((inside >= 1) & (inside <= 5)).all()
        assert values == "special" or np.isfinite(drawn(WIDE, dtype, values)).all()


def test_domains_reach_the_hard_values():
    assert {-128, -1, 0, 127} <= set(drawn(ANY, "int8", "extreme"))
    assert {0.5, -1.5, 2.5, 0} <= set(drawn(ANY, "float32", "ties"))
    sizes = np.abs(drawn(WIDE, "float32", "extreme"))
    assert sizes.max() == np.finfo("float32").max
    assert sizes[sizes > 0].min() == np.finfo("float32").smallest_normal
    special = drawn(WIDE, "float16", "special")
    assert {"nan", "inf", "-inf", "0.0", "-0.0"} <= set(map(str, special.tolist()))
    complex_ = drawn(ANY, "complex64", "ordinary")
    assert len(set(zip(complex_.real > 0, complex_.imag > 0, strict=True))) == 4
    assert any(not text.isascii() for text in drawn(ANY, "string", "ordinary"))


def test_shapes_axes_windows_and_indices_are_valid_by_construction():
    ranks = set()
    for seed in range(200):
        draw = draw_of(seed)
        np.broadcast_shapes(*draw.broadcast_shapes(3))
        shape = draw.shape()
        ranks.add(len(shape))
        np.zeros(shape).sum(tuple(draw.axes(len(shape))))
        assert sorted(draw.permutation(5)) == [0, 1, 2, 3, 4]
        assert len(set(draw.indices("indices", [4], 6, unique=True))) == 4
        window = draw.window(draw.choice(["VALID", "SAME", "EXPLICIT"]), dilates=True)
        last = (window.output - 1) * window.stride + (window.size - 1) * window.dilation
        assert window.output >= 1 and last < window.input + sum(window.padding)
    assert ranks == set(range(7))


def test_recorded_choices_replay_and_no_choices_give_the_smallest_sample():
    first = draw_of(3)
    shapes = first.broadcast_shapes(2)
    assert draw_of(99, choices=first.choices).broadcast_shapes(2) == shapes
    assert draw_of(3, choices=()).broadcast_shapes(2) == [[], []]


def test_a_sample_that_is_too_large_is_refused():
    with pytest.raises(SchemaError, match="over 2,097,152 elements"):
        draw_of(0).array("params", [2**11, 2**11])


def test_small_inputs_never_broadcast_to_a_huge_result():
    for seed in range(200):
        with contextlib.suppress(SchemaError):
            shapes = draw_of(seed, other_sizes=2000).broadcast_shapes(2)
            assert math.prod(np.broadcast_shapes(*shapes)) <= 2**21


@pytest.mark.parametrize(
    ("got", "expected", "allowed", "is_close"),
    [
        (np.inf, 1e39, 0, True),
        (0.0, 1e-40, 0, True),
        (0.0, 1e-30, 1e-37, False),
        (1e-40, 0.0, 0, False),
        (np.nan, np.nan, 0, True),
        (1.0, np.nan, np.inf, False),
        (-np.inf, np.inf, np.inf, False),
    ],
)
def test_closeness_at_the_ends_of_the_range(got, expected, allowed, is_close):
    if is_close:
        assert_close("y", np.float32([got]), np.array([expected]), allowed)
    else:
        with pytest.raises(AssertionError, match=r"y at \[0\] is"):
            assert_close("y", np.float32([got]), np.array([expected]), allowed)


def allowed_for_a_sum(comparison, terms, dtype):
    def evaluate(arguments):
        return np.asarray(arguments.inputs["x"].sum())

    arguments = Arguments({"x": terms}, {}, {})
    return comparison.allowed_error(Expectation(evaluate(arguments), dtype, arguments, evaluate))


@pytest.mark.parametrize("got", [b"abc", np.array(b"abc"), np.array(b"abc", object)])
def test_a_string_that_is_cut_short_is_wrong(got):
    assert_close("text", got, np.array(b"abc", object))
    with pytest.raises(AssertionError, match="text is b'abc', expected b'abcd'"):
        assert_close("text", got, np.array(b"abcd", object))


def test_a_sums_bound_follows_its_terms_and_stops_growing_in_sixteen_bits():
    eps = numbers.epsilon("float32")
    assert allowed_for_a_sum(Accumulates(), np.array([1.0, -1.0]), "float32") == 4 * eps
    assert allowed_for_a_sum(Accumulates(), np.ones(10_000), "float32") == 101 * eps * 10_000
    assert allowed_for_a_sum(Accumulates(), np.ones(10_000), "float16") < 0.01 * 10_000
    assert allowed_for_a_sum(Ulps(2), np.array([1e-30]), "float32") == 2 * eps * 1e-30


def test_a_complex_number_whose_size_overflows_keeps_its_tolerance():
    allowed = allowed_for_a_sum(Ulps(1), np.array([1.2e308 + 1.6e308j]), "complex128")
    assert allowed == pytest.approx(2**-52 * 1e308 * 2)


def test_only_signed_overflow_is_masked():
    add = masking_overflow(np.add)
    assert add(np.int8([127, 1]), np.int8([1, 1])).tolist() == [None, 2]
    assert add(np.uint8([255]), np.uint8([1])).tolist() == [0]


def test_a_reference_gets_the_arguments_that_it_names():
    call = Arguments({"x": np.array(7.0), "y": np.array(2.0)}, {"scale": 3, "hint": 0}, {"T": "a"})
    assert call.pass_to(np.subtract) == 5
    assert call.pass_to(lambda y, x: x - y) == 5
    assert call.pass_to(lambda a, b, *, scale, T: (scale * (a - b), T)) == (15, "a")
    assert call.pass_to(lambda **all_: sorted(all_)) == ["hint", "scale", "x", "y"]


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda x: x + 42, "holds 42"),
        (lambda x: x**1.2, "distribution function"),
        (np.sort, "correlated"),
        (lambda x: np.floor(x * 256) / 256, "distinct values"),
    ],
)
def test_statistics_tell_a_right_generator_from_wrong_ones(spoil, says):
    draws = np.random.default_rng(0).random(20_000, np.float32)
    assert_distributed("x", draws, scipy.stats.uniform(), open_above=True)
    with pytest.raises(AssertionError, match=says):
        assert_distributed("x", spoil(draws), scipy.stats.uniform(), open_above=True)
