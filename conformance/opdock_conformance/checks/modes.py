"""Every way to run an op gives the right results, and the gradients of an eager call."""

import functools
import math
from typing import Any, TypeVar

import numpy as np

from opdock import Array
from opdock.extend.tensorflow import has_xla_compiler
from opdock.extend.testing import numbers
from opdock_conformance.checks import gradients, shapes
from opdock_conformance.checks.exam import Skip
from opdock_conformance.execution import modes
from opdock_conformance.execution.errors import declining
from opdock_conformance.execution.feed import Feed, ShapeKnowledge, eager_gradients, feed_of
from opdock_conformance.execution.modes import GraphMode, Replay
from opdock_conformance.oracle.arrays import compare_all
from opdock_conformance.oracle.failures import NotApplicable, saying
from opdock_conformance.oracle.outputs import check_results
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject

T = TypeVar("T")

LARGE_CASES = 3
"""How often a trace runs again on large values."""
_CALLS_PYTHON = "the kernel calls Python, so no other process can run its SavedModel"


def in_a_function(subject: Subject, case: Case) -> None:
    """One trace, with unknown sizes, also serves a second case of other sizes where it can."""
    feed, expected = feed_of(subject, case), Oracle(subject, case).expected

    def check_shapes(outputs: Any) -> None:
        with saying("in a trace with open sizes, {}"):
            shapes.check_possible(outputs, expected, "static ")

    with modes.function(feed, check_shapes) as replay:
        _check(subject, case, feed, replay, with_gradients=True)
        _check_large_values(subject, case, feed, replay)
        if other := _fitting(subject, case, subject.sampler.resized(case), feed, "ranks"):
            _check(subject, *other, replay, with_gradients=True)


def with_constants(subject: Subject, case: Case) -> None:
    """All inputs but the first are constants, and then the first.

    The full profile and the example of a defect also try all, and each alone.
    """
    oracle, labels = Oracle(subject, case), list(feed_of(subject, case).tensors)
    choices = [labels[1:], labels[:1]]
    if subject.budget.is_ample or not case.is_as_drawn:
        choices += [labels, *([label] for label in _affordable(subject, case, labels[1:]))]
    for constant in dict.fromkeys(map(tuple, filter(None, choices))):
        with saying(f"with a constant for {', '.join(constant)}, {{}}"):
            check_results(oracle, modes.with_constants(feed_of(subject, case), constant))


def vectorized(subject: Subject, case: Case) -> None:
    """Over two calls that differ in all their data.

    The full profile and the example of a defect also map over each input alone.
    """
    feed, others = feed_of(subject, case), [subject.sampler.redrawn(case, 1)]
    if subject.budget.is_ample:
        others += _affordable(subject, case, list(subject.sampler.renewed(case)))
    if not case.is_as_drawn:  # No generator can draw an example again.
        halved = case.mapped(_halved)
        others += [halved, *(case.with_inputs({k: v}) for k, v in halved.inputs.items())]
    fitting = list(filter(None, (_fitting(subject, case, each, feed, "sizes") for each in others)))
    was_run = False
    for other, other_feed in fitting:
        oracles = [Oracle(subject, case), Oracle(subject, other)]
        first, second = (oracle.inputs for oracle in oracles)
        mapped = [k for k in feed.tensors if not np.array_equal(first[k], second[k])]
        # Results whose shapes depend on the data cannot be stacked.
        if mapped and len({str([a.shape for a in o.expected.values()]) for o in oracles}) == 1:
            with declining("tf.vectorized_map"):
                rows = modes.vectorized([feed, other_feed], mapped)
            with saying(f"in tf.vectorized_map over {', '.join(mapped)}, {{}}"):
                for oracle, got in zip(oracles, rows, strict=True):
                    check_results(oracle, got)
            was_run = True
    if not was_run:
        raise NotApplicable("no two calls differ only in their data")


def _affordable(subject: Subject, case: Case, of_each_input: list[T]) -> list[T]:
    """Each costs a trace. So a drawn case of a slow op gets a share, and other cases another."""
    share = subject.spec.effort if case.is_as_drawn else 1
    chosen = case.rng(6).permutation(len(of_each_input))[: math.ceil(share * len(of_each_input))]
    return [of_each_input[at] for at in sorted(chosen)]


def _halved(array: Array) -> Array:
    return np.asarray(array / 2, array.dtype) if numbers.is_inexact(array.dtype) else array


def with_known_sizes(subject: Subject, case: Case) -> None:
    """A kernel may choose another way to run when a graph tells it that a size is large."""
    feed = feed_of(subject, case)
    with modes.function_of_known_sizes(feed) as replay:
        _check(subject, case, feed, replay, with_gradients=True)


def in_a_session(subject: Subject, case: Case) -> None:
    _in_mode(subject, case, modes.session)


def under_xla(subject: Subject, case: Case) -> None:
    if not has_xla_compiler(subject.device):
        raise Skip("the device has no XLA compiler")
    _in_mode(subject, case, modes.xla)


def in_a_saved_model(subject: Subject, case: Case) -> None:
    """Where loading in this process would pass and prove nothing, the check is skipped."""
    if subject.kernel.calls_python:
        raise Skip(_CALLS_PYTHON)
    if not subject.kernel.stock_ops:
        raise Skip("the kernel is no stock op, so stock TensorFlow cannot load its SavedModel")
    try:
        _in_mode(subject, case, modes.saved_model)
    except modes.CallsPython:
        raise Skip(_CALLS_PYTHON) from None


def _in_mode(subject: Subject, case: Case, mode: GraphMode) -> None:
    feed = feed_of(subject, case)
    with mode(feed) as replay:
        _check(subject, case, feed, replay, with_gradients=subject.budget.is_ample)
        _check_large_values(subject, case, feed, replay)


def _check_large_values(subject: Subject, case: Case, feed: Feed, replay: Replay) -> None:
    """Run the trace again on large values, since one ordinary case may reach no clamp or limit."""
    has_room = numbers.is_inexact(subject.dtype) and not numbers.is_low_precision(subject.dtype)
    large = subject.sampler.magnified(case) if has_room and not subject.is_plain_node else None
    if large is None:
        return
    for turn in range(LARGE_CASES):
        if other := _fitting(subject, case, subject.sampler.redrawn(large, turn), feed, "sizes"):
            _check(subject, *other, replay, with_gradients=False)


def _fitting(
    subject: Subject, traced: Case, other: Case | None, feed: Feed, known: ShapeKnowledge
) -> tuple[Case, Feed] | None:
    """The other case with its feed, if the trace of the first can run it."""
    if other is None or other.attrs != traced.attrs:
        return None
    other_feed = feed_of(subject, other)
    return (other, other_feed) if other_feed.fits_trace_of(feed, known) else None


def _check(subject: Subject, case: Case, feed: Feed, replay: Replay, with_gradients: bool) -> None:
    oracle = Oracle(subject, case)
    # Tracing a backward pass is slow, and for a plain node or a wrapper it is others' work.
    is_others_work = subject.is_plain_node or subject.kernel.is_wrapper
    is_wanted = with_gradients and (subject.is_full or not is_others_work)
    wanted = gradients.upstream_for(oracle) if is_wanted else None
    slopes, upstream = eager_gradients(feed_of(subject, case), wanted)
    got = replay(feed, upstream)
    check_results(oracle, got)
    compare_all(got, slopes, functools.partial(gradients.gradient_tolerance, subject))
