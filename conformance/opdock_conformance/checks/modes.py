"""Every way to run an op gives the results and gradients of an eager call."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from opdock.extend.tensorflow import has_xla_compiler
from opdock.extend.testing import numbers
from opdock_conformance import execution, graph_modes
from opdock_conformance.checks import gradients, values
from opdock_conformance.checks.check import Check, Skip
from opdock_conformance.compare import (
    Observation,
    allowance,
    compare_all,
    compare_within,
    result_of,
)
from opdock_conformance.graph_modes import Mode, Run
from opdock_conformance.oracle import Oracle
from opdock_conformance.sampling.cases import Case, Recipe
from opdock_conformance.sampling.declared import DeclaredSampler
from opdock_conformance.subject import Subject
from opdock_conformance.verdict import check_results

LARGE_CASES = 3
"""How often a trace runs again on large values."""
_CALLS_PYTHON = "the kernel calls Python, so no other process can run its SavedModel"


def checks(subject: Subject) -> Iterator[Check]:
    sampler, kernel = subject.sampler, subject.kernel
    yield Check("modes.function", _function, sampler.traced, traces=True)
    # A plain node is the same node in each mode, and XLA has kernels of its own.
    if subject.is_plain_node and not subject.is_full:
        return
    # A quick run traces one case in each mode, so they start at different ones.
    yield _in_mode_check(subject, "session", graph_modes.session, start=1)
    if kernel.xla and not subject.is_plain_node:
        yield _in_mode_check(subject, "xla", _xla, start=0)
    yield _in_mode_check(subject, "saved_model", _saved_model(subject), start=2)
    is_low_precision = numbers.is_low_precision(subject.dtype)
    if subject.is_full and isinstance(sampler, DeclaredSampler) and not is_low_precision:
        large = functools.partial(sampler.recipes("modes.large").large, [33])
        yield Check("modes.large", _of_known_sizes, large)


def _in_mode_check(subject: Subject, name: str, mode: Mode, start: int) -> Check:
    def recipes() -> list[Recipe]:
        traced = subject.sampler.traced()
        return traced[start:] + traced[:start]

    def run_case(subject: Subject, case: Case) -> None:
        feed = execution.feed(subject, case)
        with mode(feed) as run:
            _agree(subject, case, functools.partial(run, feed), with_gradients=subject.is_full)
            _agree_on_large_values(subject, case, feed, run)

    return Check(f"modes.{name}", run_case, recipes, traces=True)


def _xla(feed: execution.Feed) -> AbstractContextManager[Run]:
    if not has_xla_compiler(feed.device):
        raise Skip("the device has no XLA compiler")
    return graph_modes.xla(feed)


def _saved_model(subject: Subject) -> Mode:
    """Where loading in this process would pass and prove nothing, the check is skipped."""

    @contextmanager
    def round_trip(feed: execution.Feed) -> Iterator[Run]:
        if subject.kernel.calls_python:
            raise Skip(_CALLS_PYTHON)
        if not subject.kernel.stock_ops:
            raise Skip("the kernel is no stock op, so stock TensorFlow cannot load its SavedModel")
        try:
            with graph_modes.saved_model(feed) as run:
                yield run
        except graph_modes.CallsPython:
            raise Skip(_CALLS_PYTHON) from None

    return round_trip


def _function(subject: Subject, case: Case) -> None:
    """One trace, with unknown sizes, also serves a second case of other sizes where it can."""
    feed = execution.feed(subject, case)
    with graph_modes.function(feed) as run:
        _agree(subject, case, functools.partial(run, feed), with_gradients=True)
        _agree_on_large_values(subject, case, feed, run)
        inputs = subject.schema.input_args.values()
        if any(arg.resource or arg.size or arg.count for arg in inputs):
            return
        other = subject.sampler.resized(case)
        if other and other.attrs == case.attrs:
            other_feed = execution.feed(subject, other)
            if other_feed.fits_trace_of(feed, "ranks"):
                _agree(subject, other, functools.partial(run, other_feed), with_gradients=True)


def _of_known_sizes(subject: Subject, case: Case) -> None:
    """A kernel may choose another way to run when a graph tells it that a size is large."""
    feed = execution.feed(subject, case)
    with graph_modes.function_of_known_sizes(feed) as run:
        _agree(subject, case, functools.partial(run, feed), with_gradients=True)


def _agree_on_large_values(subject: Subject, case: Case, feed: execution.Feed, run: Run) -> None:
    """Run the trace again on large values, since one ordinary case may reach no clamp or limit."""
    if subject.options.checks_version < 2 or subject.is_plain_node:
        return
    if not numbers.is_inexact(subject.dtype) or numbers.is_low_precision(subject.dtype):
        return
    large = subject.sampler.magnified(case)
    for turn in range(subject.scaled(LARGE_CASES)):
        other = subject.sampler.redrawn(large, turn) if large else None
        if other and other.attrs == case.attrs:
            other_feed = execution.feed(subject, other)
            if other_feed.fits_trace_of(feed, "sizes"):
                _agree(subject, other, functools.partial(run, other_feed), with_gradients=False)


def _agree(
    subject: Subject,
    case: Case,
    run: Callable[[execution.Upstream], Observation],
    with_gradients: bool,
) -> None:
    oracle = Oracle(subject, case)
    # Tracing a backward pass is slow, and for a plain node it is TensorFlow's work.
    is_wanted = with_gradients and (subject.is_full or not subject.is_plain_node)
    upstream = gradients.upstream_for(oracle) if is_wanted else {}
    try:
        eager = execution.eager(execution.feed(subject, case), upstream)
    except LookupError:  # The gradients' own check reports that there is none.
        upstream = {}
        eager = execution.eager(execution.feed(subject, case))

    got = run(upstream)
    if subject.spec.compare is None:
        _check_same_results(oracle, got, eager)
    else:  # Several answers may be right, or the op's own comparison may be the stricter.
        check_results(oracle, got)
    names = (execution.gradient_label(label) for label in oracle.inputs)
    slopes = {name: eager[name] for name in names if name in eager}
    compare_all(got, slopes, functools.partial(gradients.gradient_tolerance, subject))


def _check_same_results(oracle: Oracle, got: Observation, eager: Observation) -> None:
    for label, expected in oracle.expected.items():
        if eager[label].shape != expected.shape:
            continue  # The check of shapes reports that.
        wanted = np.ma.masked_array(eager[label], np.ma.getmaskarray(expected))
        dtype, allowed = numbers.name_of(wanted.dtype), np.zeros(())
        if numbers.is_inexact(dtype):
            allowed = allowance(numbers.widen(wanted), values.between_modes(oracle.subject, dtype))
        slack = functools.partial(oracle.slack, label)
        compare_within(label, result_of(got, label), wanted, allowed, slack=slack)
