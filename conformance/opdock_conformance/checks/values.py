"""Outputs and changed variables, against the reference."""

from collections.abc import Iterator

from opdock import Tolerance
from opdock_conformance import execution
from opdock_conformance.checks.probe import Probe, few
from opdock_conformance.compare import Failure, Observation, compare_all
from opdock_conformance.oracle import Oracle
from opdock_conformance.sampling.cases import Case, redraw
from opdock_conformance.sampling.recipes import Recipe, Recipes
from opdock_conformance.subject import Subject


def probes(subject: Subject) -> Iterator[Probe]:
    yield Probe("values", _values, _recipes, every_dtype=True)
    yield Probe("values.repeat", _repeat, few)


def check_results(subject: Subject, oracle: Oracle, got: Observation) -> None:
    compare_all(got, oracle.expected, subject.tolerance, oracle.slack)


def between_modes(subject: Subject, dtype: str) -> Tolerance:
    """For two runs of one kernel, which both round."""
    return Tolerance(*(2 * bound for bound in subject.tolerance(dtype)))


def _recipes(subject: Subject, recipes: Recipes) -> Iterator[Recipe]:
    yield from recipes.each_value()
    yield from recipes.random(2)
    if subject.is_thorough:
        yield from recipes.pairs(limit=12)
        yield from recipes.each_size(1)
        yield recipes.default("lowest")
        yield recipes.default("highest")
        yield from recipes.large([19])
        yield from recipes.each_special()
        yield recipes.default("zeros")
        yield from recipes.random(1, flavor="zeros")
        if subject.schema.changed_inputs:
            yield recipes.default("zero_state")
    if subject.is_full:
        yield from recipes.random(30, largest=9)
    if subject.takes_extremes:
        yield from recipes.large()
        yield from recipes.random(6, flavor="saturating")


def _values(subject: Subject, case: Case) -> None:
    got = execution.eager(subject.builder(case.attrs), case.inputs, subject.device)
    check_results(subject, Oracle(subject, case), got)


def _repeat(subject: Subject, case: Case) -> None:
    """Other data of the same shapes, then the first again: nothing carries over between calls."""
    _values(subject, case)
    for later in (redraw(subject, case, 1) or case, case):
        try:
            _values(subject, later)
        except Failure as failure:
            raise Failure(f"after an earlier call, {failure}", failure.worst) from None
