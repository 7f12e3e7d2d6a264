"""Calls that follow each other, share a tensor or run on many threads give the right results."""

import functools
import time
from collections.abc import Callable

import numpy as np
import psutil
import tensorflow as tf

from opdock.extend.testing import numbers
from opdock_conformance.checks import gradients
from opdock_conformance.execution.feed import (
    Feed,
    arrays,
    backward,
    eager,
    eager_feed,
    eager_gradients,
    feed_of,
    labelled_gradients,
    results,
    targets_and_incoming,
)
from opdock_conformance.oracle.arrays import (
    NO_TOLERANCE,
    Observation,
    arg_name,
    compare_all,
    gradient_label,
)
from opdock_conformance.oracle.failures import NotApplicable, saying
from opdock_conformance.oracle.outputs import check_results
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject

REPEAT_TURNS = (1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0)
"""Which of two sets of data each later call gets. An allocator's cycle must not match the order."""
RACE_RUNS = range(4, 1000)
RACE_SECONDS = 0.4
"""Threads seldom meet, so a quick call is repeated for this long."""
RACE_SECONDS_OF_TENSORFLOW = 0.01
"""Its hundreds of kernels would take minutes otherwise."""
RACE_GROWTH_BYTES = 200 * 2**20
"""TensorFlow's tape never frees the gradient that reaches a sum of two tensors of one shape."""


def repeated(subject: Subject, case: Case) -> None:
    """Nothing carries over from a call to a later one of the same shapes."""
    first = Oracle(subject, case)
    check_results(first, results(subject, case))
    with saying("after an earlier call, {}"):
        _alternate(first, subject.sampler.redrawn(case, 1))
    if case.is_as_drawn:
        for other in subject.sampler.renewed(case):
            _change_some_inputs(subject, case, other)


def _alternate(first: Oracle, other: Case | None) -> None:
    """The calls follow each other directly, so that new inputs get the addresses of freed ones.

    Those are what a faulty cache of weights goes by. Equal results for equal data are judged once.
    """
    oracles = [first, Oracle(first.subject, other) if other else first]
    later = [(turn, results(first.subject, oracles[turn].case)) for turn in REPEAT_TURNS]
    distinct = {(turn, _content(got)): got for turn, got in later}
    for (turn, _), got in distinct.items():
        check_results(oracles[turn], got)


def _change_some_inputs(subject: Subject, case: Case, other: Case) -> None:
    """The second call gets the very tensors of the first, but for those that differ."""
    feed, changed = eager_feed(subject, case), []
    eager(feed)
    for name, arg in subject.schema.input_args.items():
        old, new = (dict(arg.labelled(each.inputs[name])) for each in (case, other))
        if _content(old) != _content(new):
            changed.append(name)
        if name in changed or arg.resource:
            feed = feed.replacing(arg, other.inputs[name])
    with saying(f"after a call that differed only in {' and '.join(changed)}, {{}}"):
        check_results(Oracle(subject, other), eager(feed))


def with_shared_tensors(subject: Subject, case: Case) -> None:
    """Equal inputs are one tensor, whose gradient is the sum of theirs."""
    oracle, feed = Oracle(subject, case), feed_of(subject, case)
    groups: dict[object, list[str]] = {}
    for label in feed.tensors:
        array = oracle.inputs[label]
        groups.setdefault((array.dtype, array.shape, _content({label: array})), []).append(label)
    shared = [labels for labels in groups.values() if len(labels) > 1]
    if not shared:
        raise NotApplicable("no two inputs can be one tensor")
    apart, upstream = eager_gradients(feed.anew(), gradients.upstream_for(oracle))
    for labels in shared:
        feed.tensors.update(dict.fromkeys(labels, feed.tensors[labels[0]]))
    got = eager(feed, upstream)
    with saying(f"with one tensor as {'; '.join(map(' and '.join, shared))}, {{}}"):
        check_results(oracle, got)
        for labels in shared:
            names = [gradient_label(label) for label in labels]
            is_judged = all(gradients.is_judged(subject, arg_name(label)) for label in labels)
            if is_judged and names[0] in apart:
                _check_sum(subject, names[0], got, [apart[name] for name in names])


def _check_sum(subject: Subject, label: str, got: Observation, terms: list[np.ndarray]) -> None:
    """The terms may cancel, so the tolerance goes by their sizes."""
    wide = [numbers.widen(term) for term in terms]
    size = max(numbers.root_mean_square(term) for term in wide)
    tolerance = gradients.gradient_tolerance(subject, numbers.name_of(terms[0].dtype))
    wider = tolerance._replace(atol=tolerance.atol + len(terms) * tolerance.rtol * size)
    compare_all(got, {label: np.asarray(np.sum(wide, axis=0))}, lambda dtype: wider)


def second_backward_pass(subject: Subject, case: Case) -> None:
    """A backward pass changes neither what it saved, nor the outputs and gradients that it gets."""
    feed, wanted = feed_of(subject, case), gradients.upstream_for(Oracle(subject, case))
    once, upstream = eager_gradients(feed.anew(), wanted)
    if not upstream:
        raise NotApplicable("it has no gradient, which other checks report")
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(feed.sources)
        outputs = feed.call(feed.tensors)
    targets, incoming = targets_and_incoming(outputs, upstream)
    kept = {**feed.tensors, **outputs}
    kept |= {f"the gradient given for {k}": t for k, t in zip(upstream, incoming, strict=True)}
    before, sources = arrays(kept), list(feed.sources.values())
    with feed.backward_device():
        passes = [backward(tape, targets, sources, incoming) for _ in range(2)]
    with saying("after a second backward pass, {}"):
        compare_all(arrays(kept), before, lambda dtype: NO_TOLERANCE)
        for found in reversed(passes):
            got = arrays(labelled_gradients(feed.sources, found))
            compare_all(got, once, functools.partial(gradients.gradient_tolerance, subject))


def without_races(subject: Subject, case: Case) -> None:
    oracle, feed = Oracle(subject, case), eager_feed(subject, case)
    _judge_each_outcome(subject, feed, None, functools.partial(check_results, oracle))


def gradients_without_races(subject: Subject, case: Case) -> None:
    oracle = Oracle(subject, case)
    if not (upstream := gradients.upstream_for(oracle)):
        raise NotApplicable("the reference gives no inexact output")
    judge = functools.partial(gradients.check_gradients, oracle, upstream)
    _judge_each_outcome(subject, eager_feed(subject, case), upstream, judge)


def _judge_each_outcome(
    subject: Subject, feed: Feed, upstream: Observation | None, judge: Callable[[Observation], None]
) -> None:
    """Repeat a call and compare the runs. A few that differ from the first are judged too."""
    first = eager(feed.anew(), upstream)
    judge(first)
    differing: list[tuple[float, Observation]] = []
    own_seconds = RACE_SECONDS * subject.spec.effort**2
    seconds = RACE_SECONDS_OF_TENSORFLOW if subject.is_stock else own_seconds
    content = _content(first)
    end = time.monotonic() + seconds
    process = psutil.Process()
    most_memory = process.memory_info().rss + RACE_GROWTH_BYTES
    for run in range(1, RACE_RUNS.stop):
        is_spent = time.monotonic() > end or process.memory_info().rss > most_memory
        if run >= RACE_RUNS.start and is_spent:
            break
        got = eager(feed.anew() if feed.variables else feed, upstream)
        if _content(got) != content:
            differing = sorted([*differing, (_distance(got, first), got)], key=lambda d: -d[0])[:2]
    with saying("the same call gave other results in another run, where {}"):
        for _, got in differing:
            judge(got)


def _distance(got: Observation, first: Observation) -> float:
    """The largest difference of two elements. Sums in another order give small ones."""
    largest = 0.0
    for label, array in first.items():
        if got[label].shape != array.shape or not numbers.is_inexact(array.dtype):
            largest = largest if np.array_equal(got[label], array) else np.inf
            continue
        one, other = numbers.widen(got[label]), numbers.widen(array)
        with np.errstate(all="ignore"):
            is_same = (one == other) | (np.isnan(one) & np.isnan(other))
            change = np.nan_to_num(np.abs(one - other)[~is_same], nan=np.inf)
        largest = max(largest, change.max(initial=0) / (numbers.root_mean_square(other) or 1))
    return float(largest)


def _content(got: Observation) -> tuple[object, ...]:
    return tuple((*a.flat,) if a.dtype.kind == "O" else a.tobytes() for a in got.values())
