"""Judges ops whose state is not among their inputs, through the steps that their plugin gives."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock import Invocation, Scenario, Step
from opdock_conformance import execution, graph_modes, traces
from opdock_conformance.checks import placement, shapes, state
from opdock_conformance.checks.check import Check
from opdock_conformance.compare import Failure, Observation, compare_all
from opdock_conformance.sampling.cases import Case, Recipe
from opdock_conformance.subject import Subject

Perform = Callable[[Subject, Step], Observation]

FULL_SEEDS = 5
QUICK_TRACED_STEPS = 2


def checks(subject: Subject) -> Iterator[Check]:
    scenarios = subject.spec.scenarios
    for scenario in scenarios:
        run = functools.partial(_play, perform=_eager, judges_values=True)
        yield Check(f"{scenario.check}.{scenario.name}", run, _recipes_of(subject, [scenario]))
    if subject.spec.reference or not scenarios:
        return
    yield Check(
        "shapes", functools.partial(_play, perform=_shapes), _recipes_of(subject, scenarios)
    )
    if subject.schema.input_args:
        run = functools.partial(_play, perform=_checking_inputs)
        yield Check("state.inputs", run, _recipes_of(subject, scenarios))
    for name, perform, judges_values in (
        ("shapes.static", _static, False),
        ("modes.function", functools.partial(_in_mode, mode=graph_modes.function), True),
        ("modes.session", functools.partial(_in_mode, mode=graph_modes.session), True),
    ):
        run = functools.partial(_play, perform=perform, judges_values=judges_values, is_traced=True)
        yield Check(name, run, _recipes_of(subject, scenarios), traces=True)
    for name, check in (("eager", placement.run_eagerly), ("graph", _run_traced)):
        run = functools.partial(_placed, run=check)
        yield Check(f"placement.{name}", run, _recipes_of(subject, scenarios), traces=True)


def _recipes_of(subject: Subject, scenarios: Sequence[Scenario]) -> Callable[[], list[Recipe]]:
    def recipes() -> list[Recipe]:
        first = FULL_SEEDS * subject.options.seed
        seeds = range(first, first + (FULL_SEEDS if subject.is_full else 1))
        return [Recipe(seed, scenario=scenario.name) for seed in seeds for scenario in scenarios]

    return recipes


def _play(
    subject: Subject,
    case: Case,
    perform: Perform,
    judges_values: bool = False,
    is_traced: bool = False,
) -> None:
    """The subject's own steps go through `perform`, and all others run eagerly."""
    scenario = next(s for s in subject.spec.scenarios if s.name == case.recipe.scenario)
    steps = scenario.steps(np.random.default_rng(case.recipe.seed))
    own = [i for i, step in enumerate(steps) if step.op == subject.schema.name]
    if not own:
        raise Failure(f"the scenario {scenario.name} has no step of {subject.schema.name}")
    chosen = [i for i in own if not steps[i].raises]
    if is_traced and not subject.is_full:
        chosen = chosen[:QUICK_TRACED_STEPS]
    with scenario.fresh():
        for index, step in enumerate(
            steps if judges_values else steps[: max(chosen, default=-1) + 1]
        ):
            try:
                with step.scope():
                    got = _attempt(subject, step, perform if index in chosen else _eager)
                if judges_values:
                    compare_all(got, _expected(subject, step), subject.tolerance)
            except Failure as failure:
                where = f"in step {index + 1} ({step.op}) of {scenario.name}"
                raise failure.prefixed(where) from None
    for index in own:
        subject.note(steps[index].attrs)


def _attempt(subject: Subject, step: Step, perform: Perform) -> Observation:
    if step.raises is None:
        return perform(subject, step)
    try:
        perform(subject, step)
    except step.raises:
        return {}
    raise Failure(f"the call was accepted, expected {step.raises.__name__}")


def _expected(subject: Subject, step: Step) -> Observation:
    args = subject.registry.op(step.op).schema.output_args
    labelled = (args[name].labelled(value) for name, value in step.expected.items())
    return {label: np.asanyarray(array) for items in labelled for label, array in items}


def _feed(subject: Subject, step: Step) -> execution.Feed:
    return execution.Feed(subject.builder(step.attrs, step.op), step.inputs, subject.device)


def _in_mode(subject: Subject, step: Step, mode: graph_modes.Mode) -> Observation:
    feed = _feed(subject, step)
    with mode(feed) as run:
        return run(feed, None)


def _eager(subject: Subject, step: Step) -> Observation:
    return execution.eager(_feed(subject, step))


def _checking_inputs(subject: Subject, step: Step) -> Observation:
    return state.call_and_check_inputs(_feed(subject, step))


def _invocation(subject: Subject, step: Step) -> Invocation:
    args = subject.schema.input_args
    inputs = {name: args[name].map(np.asarray, value) for name, value in step.inputs.items()}
    return Invocation.of_arrays(subject.schema, step.attrs, inputs)


def _shapes(subject: Subject, step: Step) -> Observation:
    got = _eager(subject, step)
    shapes.check_declared(_invocation(subject, step), got)
    shapes.check_possible(got, _expected(subject, step))
    return got


def _static(subject: Subject, step: Step) -> Observation:
    outputs = traces.Trace.of(_feed(subject, step)).outputs
    shapes.check_declared(_invocation(subject, step), outputs, "static ")
    shapes.check_possible(outputs, _expected(subject, step), "static ")
    return _eager(subject, step)


def _run_traced(feed: execution.Feed) -> Observation:
    return placement.run_traced(traces.Trace.of(feed))


def _placed(subject: Subject, case: Case, run: Callable[[execution.Feed], Observation]) -> None:
    """Check that the state which the steps make is on the device that they run on."""
    placed = replace(subject, device=placement.devices_for(subject)[0])
    _play(placed, case, lambda _, step: run(_feed(placed, step)), is_traced=True)
