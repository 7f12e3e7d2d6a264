"""Tests ops whose state is not among their inputs, through the steps that their plugin gives."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from opdock import Invocation, Scenario, Step, UnsupportedError
from opdock.extend.tensorflow import KernelTable, parse_device
from opdock.extend.testing import Request, numbers
from opdock.testing import EXACT, IDENTICAL
from opdock_conformance.checks import placement, shapes, state
from opdock_conformance.checks.gradients import gradient_tolerance
from opdock_conformance.checks.spec import EVERY_DTYPE, FIRST_DTYPE, CheckSpec
from opdock_conformance.execution import modes, sequences, traces
from opdock_conformance.execution.errors import describe
from opdock_conformance.execution.feed import HANDLES, Feed, eager
from opdock_conformance.execution.modes import GraphMode
from opdock_conformance.execution.sequences import Place, Steps, expected_of
from opdock_conformance.oracle.arrays import NO_TOLERANCE, Observation, compare_all, gradient_label
from opdock_conformance.oracle.failures import Failure, KitError, NotApplicable, saying
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject

Perform = Callable[[Subject, Step], Observation]

FULL_SEEDS = 5
QUICK_TRACED_STEPS = 2


def specs(subject: Subject) -> Iterator[CheckSpec]:
    """A check for each scenario, and for an op with no reference the usual ones on their steps."""
    scenarios = [s for s in subject.spec.scenarios if s.dtypes is None or subject.dtype in s.dtypes]
    args = [*subject.schema.input_args.values(), *subject.schema.output_args.values()]
    has_handles = any(arg.dtype in HANDLES for arg in args)
    takes_single_calls = not (has_handles and subject.kernel.is_runtime)
    for scenario in scenarios:
        if takes_single_calls or (scenario.traced and scenario.check != "gradients"):
            is_for_every_dtype = _takes_dtype(scenario) and not scenario.traced
            yield CheckSpec(
                f"{scenario.check}.{scenario.name}",
                _as_written,
                _cases_of([scenario]),
                reach=EVERY_DTYPE if is_for_every_dtype else FIRST_DTYPE,
                traces=scenario.traced and not subject.kernel.is_runtime,
            )
    if scenarios and takes_single_calls and not subject.spec.reference:
        # A Session can neither be fed a handle nor fetch one.
        applies = {"state.inputs": subject.schema.input_args, "modes.session": not has_handles}
        for check_id, run, is_traced in _on_steps():
            if applies.get(check_id, True):
                yield CheckSpec(check_id, run, _cases_of(scenarios), traces=is_traced)


def _on_steps() -> Iterator[tuple[str, functools.partial[None], bool]]:
    """Each check's id, its function, and whether it traces."""
    yield "shapes", functools.partial(_play, perform=_shapes), False
    yield "state.inputs", functools.partial(_play, perform=_checking_inputs), False
    yield "shapes.static", functools.partial(_play, perform=_static, is_traced=True), True
    for name, mode in (("function", modes.function), ("session", modes.session)):
        perform = functools.partial(_in_mode, mode=mode)
        run = functools.partial(_play, perform=perform, judges_values=True, is_traced=True)
        yield f"modes.{name}", run, True
    for name, check in (("eager", placement.run_eagerly), ("graph", _run_traced)):
        yield f"placement.{name}", functools.partial(_placed, run=check), True


def _cases_of(scenarios: Sequence[Scenario]) -> Callable[[Subject], list[Case]]:
    def cases(subject: Subject) -> list[Case]:
        first = FULL_SEEDS * subject.options.seed
        seeds = range(first, first + (FULL_SEEDS if subject.is_full else 1))
        return [Case(Request(seed), scenario=each.name) for seed in seeds for each in scenarios]

    return cases


def _takes_dtype(scenario: Scenario) -> bool:
    return "dtype" in inspect.signature(scenario.steps).parameters


def _drawn(subject: Subject, case: Case) -> tuple[Scenario, Steps]:
    scenario = next(s for s in subject.spec.scenarios if s.name == case.scenario)
    dtype = {"dtype": subject.dtype} if _takes_dtype(scenario) else {}
    try:
        steps = Steps(subject, scenario.steps(np.random.default_rng(case.request.seed), **dtype))
    except Exception as error:
        raise KitError(f"writing the steps of {scenario.name} raised {describe(error)}") from error
    others = [step for step in steps.all if step.op != subject.schema.name]
    if len(others) == len(steps.all):
        raise Failure(f"the scenario {scenario.name} has no step of {subject.schema.name}")
    for op, types in dict.fromkeys((step.op, _types_in(subject, step)) for step in others):
        if not _can_run(subject, op, dict(types)):
            raise UnsupportedError(f"the scenario needs {op}, which the device lacks in this dtype")
    return scenario, steps


def _types_in(subject: Subject, step: Step) -> frozenset[tuple[str, str]]:
    """The type attributes that the step sets, and those that its arrays imply."""
    schema = subject.registry.op(step.op).schema
    arrays = ((name, v) for name, v in step.inputs.items() if isinstance(v, np.ndarray))
    implied = {schema.input_args[name].dtype: numbers.name_of(v.dtype) for name, v in arrays}
    # An array holds quantized numbers as plain integers.
    implied |= {k: t for k, t in subject.all_types.items() if t in numbers.QUANTIZED_DTYPES}
    named = {name: value for name, value in step.attrs.items() if isinstance(value, str)}
    return frozenset((implied | named).items())


def _can_run(subject: Subject, op: str, types: Mapping[str, str]) -> bool:
    """Another op's missing kernel is no fault of this one. A declared op's builder says so too."""
    registry, name = subject.registry, subject.kernel.name
    is_replaced = any(k.name == name and not k.is_native for k in registry.kernels(op))
    is_declared = any(declared.schema.name == op for declared in registry.ops())
    if is_replaced or is_declared or subject.kernel.is_runtime:
        return True
    return _table_of(op).has_kernel(op, parse_device(subject.device).device_type, types)


_table_of = functools.cache(KernelTable)


def _as_written(subject: Subject, case: Case) -> None:
    scenario, steps = _drawn(subject, case)
    has_gradients = any(step.gradients for step in steps.all)
    if has_gradients and not subject.kernel.has_gradient:
        raise NotApplicable("the kernel has no gradient")
    if not scenario.traced and not has_gradients:
        _one_by_one(scenario, steps, _eager, judges_values=True)
        return
    with scenario.fresh():
        observed = sequences.run(steps, scenario.traced)
    for index, (step, got) in enumerate(zip(steps.all, observed, strict=True)):
        with saying(_where(scenario, index, step)):
            _compare(subject, step, got)
            gradients = {gradient_label(name): array for name, array in step.gradients.items()}
            compare_all(got, gradients, functools.partial(gradient_tolerance, subject))
    _note(steps)


def _play(
    subject: Subject,
    case: Case,
    perform: Perform,
    judges_values: bool = False,
    is_traced: bool = False,
) -> None:
    _one_by_one(*_drawn(subject, case), perform, judges_values, is_traced)


def _one_by_one(
    scenario: Scenario, steps: Steps, perform: Perform, judges_values: bool, is_traced: bool = False
) -> None:
    """The subject's own steps go through `perform`, and all others run eagerly."""
    subject = steps.subject
    chosen = [i for i, s in enumerate(steps.all) if s.op == subject.schema.name and not s.raises]
    if is_traced and not subject.is_full:
        chosen = chosen[:QUICK_TRACED_STEPS]
    end = None if judges_values else max(chosen, default=-1) + 1
    outputs: sequences.Tensors = {}
    with scenario.fresh():
        for index, step in enumerate(steps.all[:end]):
            with saying(_where(scenario, index, step)):
                with step.scope():
                    bound = steps.bound(step, outputs)
                    got = _attempt(subject, bound, perform if index in chosen else _eager)
                if judges_values:
                    _compare(subject, step, got)
            outputs |= {Place(index, label): value for label, value in got.items()}
    _note(steps)


def _where(scenario: Scenario, index: int, step: Step) -> str:
    return f"in step {index + 1} ({step.op}) of {scenario.name}, {{}}"


def _compare(subject: Subject, step: Step, got: Observation) -> None:
    is_exact = subject.spec.compare in (EXACT, IDENTICAL)
    compare_all(
        got, expected_of(subject, step), (lambda _: NO_TOLERANCE) if is_exact else subject.tolerance
    )


def _note(steps: Steps) -> None:
    for step in steps.all:
        if step.op == steps.subject.schema.name:
            steps.subject.note(step.attrs)


def _attempt(subject: Subject, step: Step, perform: Perform) -> Observation:
    if step.raises is None:
        return perform(subject, step)
    try:
        perform(subject, step)
    except step.raises:
        return {}
    raise Failure(f"the call was accepted, expected {step.raises.__name__}", "accepted")


def _feed(subject: Subject, step: Step) -> Feed:
    builder, types = subject.builder(step.attrs, step.op), subject.all_types
    # An array holds quantized numbers as plain integers.
    quantized = {
        name: types[arg.dtype]
        for name, arg in builder.schema.input_args.items()
        if types.get(arg.dtype) in numbers.QUANTIZED_DTYPES
    }
    return Feed(builder, step.inputs, subject.device, quantized=quantized)


def _in_mode(subject: Subject, step: Step, mode: GraphMode) -> Observation:
    feed = _feed(subject, step)
    with mode(feed) as run:
        return run(feed, None)


def _eager(subject: Subject, step: Step) -> Observation:
    return eager(_feed(subject, step))


def _checking_inputs(subject: Subject, step: Step) -> Observation:
    return state.call_and_check_inputs(_feed(subject, step))


def _check_shapes(
    subject: Subject, step: Step, outputs: Mapping[str, Any], known: str = ""
) -> None:
    schema = subject.schema
    if subject.is_declared:
        inputs = {
            name: schema.input_args[name].map(
                lambda v: v if tf.is_tensor(v) else np.asarray(v), value
            )
            for name, value in step.inputs.items()
        }
        shapes.check_declared(Invocation.of_arrays(schema, step.attrs, inputs), outputs, known)
    else:
        shapes.check_dtypes(schema, {**subject.all_types, **step.attrs}, outputs)
    shapes.check_possible(outputs, expected_of(subject, step), known)


def _shapes(subject: Subject, step: Step) -> Observation:
    got = _eager(subject, step)
    _check_shapes(subject, step, got)
    return got


def _static(subject: Subject, step: Step) -> Observation:
    _check_shapes(subject, step, traces.Trace.of(_feed(subject, step)).outputs, "static ")
    return _eager(subject, step)


def _run_traced(feed: Feed) -> Observation:
    return placement.run_traced(traces.Trace.of(feed))


def _placed(subject: Subject, case: Case, run: Callable[[Feed], Observation]) -> None:
    """Check that the state which the steps make is on the device that they run on."""
    placed = replace(subject, device=placement.devices_for(subject)[0])
    _play(placed, case, lambda _, step: run(_feed(placed, step)), is_traced=True)
