"""Every way to run an op gives the results and gradients of an eager call."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from opdock_conformance import execution
from opdock_conformance.checks import gradients, values
from opdock_conformance.checks.probe import Probe, Skip, rich
from opdock_conformance.compare import Observation, compare_all
from opdock_conformance.oracle import Oracle
from opdock_conformance.sampling.cases import Case, redraw
from opdock_conformance.subject import Subject

Mode = Callable[..., Observation]


def probes(subject: Subject) -> Iterator[Probe]:
    yield Probe("modes.function", _function, rich, traces=True)
    # A quick run traces one case in each mode, so they start at different ones.
    for name, mode, start in (
        ("session", execution.session, 1),
        ("xla", execution.xla, 0),
        ("saved_model", execution.saved_model, 2),
    ):
        if name != "xla" or subject.kernel.xla:
            run = functools.partial(_in_mode, mode=mode)
            yield Probe(f"modes.{name}", run, functools.partial(rich, start=start), traces=True)
    if subject.takes_extremes:
        yield Probe("modes.large", _of_known_sizes, lambda _, recipes: recipes.large([33]))


def _in_mode(subject: Subject, case: Case, mode: Mode) -> None:
    builder = subject.builder(case.attrs)
    run = functools.partial(mode, builder, case.inputs, subject.device)
    try:
        _agree(subject, case, run, with_gradients=subject.is_full)
    except execution.CallsPython:  # Loaded in this process it would pass, and prove nothing.
        raise Skip("the kernel calls Python, so no other process can run its SavedModel") from None


def _function(subject: Subject, case: Case) -> None:
    """One trace, with unknown sizes, serves a second case whose sizes all differ."""
    feed = execution.Feed(subject.builder(case.attrs), case.inputs, subject.device)
    function = feed.function("ranks")
    _agree(subject, case, functools.partial(feed.observe, function), with_gradients=True)
    if any(arg.resource or arg.size or arg.count for arg in subject.schema.input_args.values()):
        return
    other = redraw(subject, case, 1, sizes={name: n + 1 for name, n in case.recipe.sizes.items()})
    if other and other.attrs == case.attrs:
        other_feed = execution.Feed(feed.builder, other.inputs, subject.device)
        if other_feed.signature("ranks") == feed.signature("ranks"):
            _agree(
                subject, other, functools.partial(other_feed.observe, function), with_gradients=True
            )


def _of_known_sizes(subject: Subject, case: Case) -> None:
    """A kernel may choose another way to run when a graph tells it that a size is large."""
    feed = execution.Feed(subject.builder(case.attrs), case.inputs, subject.device)
    run = functools.partial(feed.observe, feed.function("sizes"))
    _agree(subject, case, run, with_gradients=True)


def _agree(
    subject: Subject,
    case: Case,
    run: Callable[[execution.Upstream], Observation],
    with_gradients: bool,
) -> None:
    oracle = Oracle(subject, case)
    upstream = gradients.upstream_of_all(subject, case, oracle.expected) if with_gradients else {}
    run_eagerly = functools.partial(
        execution.eager, subject.builder(case.attrs), case.inputs, subject.device
    )
    try:
        eager = run_eagerly(upstream)
    except LookupError:  # The gradients' own check reports that there is none.
        upstream = {}
        eager = run_eagerly(upstream)

    got = run(upstream)
    results = {
        label: np.ma.masked_array(eager[label], np.ma.getmaskarray(expected))
        for label, expected in oracle.expected.items()
        if eager[label].shape == expected.shape
    }
    compare_all(got, results, functools.partial(values.between_modes, subject), oracle.slack)
    names = (execution.gradient_label(label) for label in oracle.inputs)
    slopes = {name: eager[name] for name in names if name in eager}
    compare_all(got, slopes, functools.partial(gradients.gradient_tolerance, subject))
