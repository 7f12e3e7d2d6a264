"""Which check runs when: the one list behind the command, pytest and `check_kernel`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from opdock.extend.testing import Request, numbers
from opdock.testing import IDENTICAL, Random
from opdock_conformance.checks import (
    calls,
    derivatives,
    from_plugins,
    gradients,
    inputs,
    modes,
    placement,
    randomness,
    raw_inputs,
    scenarios,
    shapes,
    state,
    sums,
    sweep,
    values,
)
from opdock_conformance.checks.spec import EVERY_DTYPE, EVERY_TYPE, FIRST_DTYPE, Cases, CheckSpec
from opdock_conformance.execution.raw import is_registered_kernel
from opdock_conformance.sampling import mistakes
from opdock_conformance.sampling.budget import Standing
from opdock_conformance.subject.subject import Subject

CHECKS_OF_GIVEN_SIZES = ("values.sizes", "gradients.sizes")
_EACH_OUTPUT = "gradients.<output>"


def checks_for(subject: Subject) -> dict[str, CheckSpec]:
    """The checks that have something to test in this kernel, by id, whatever the profile."""
    found = [*scenarios.specs(subject), *from_plugins.specs(subject)]
    if subject.spec.reference and subject.kernel.is_runtime:  # It does its own placing and tracing.
        found = [*_OF_RESULTS, *found]
    elif subject.spec.reference:
        # Mistaken inputs come last, since they may damage the worker.
        found = [*_OF_RESULTS, *_OF_BEHAVIOUR, *found, _RAW_INPUTS]
    return {
        check.id: check
        for general in found
        if general.when(subject) and not (general.traces and subject.kernel.eager_only)
        for check in _for_each_output(general, subject)
    }


def _for_each_output(check: CheckSpec, subject: Subject) -> Iterator[CheckSpec]:
    if check.id != _EACH_OUTPUT:
        yield check
        return
    for output in gradients.differentiable_outputs(subject):
        run = functools.partial(gradients.of_one_output, output=output)
        yield replace(check, id=f"gradients.{output}", run=run)


# What a check needs.


def _is_declared(subject: Subject) -> bool:
    return subject.is_declared


def _has_inputs(subject: Subject) -> bool:
    return bool(subject.schema.input_args)


def _has_inputs_and_outputs(subject: Subject) -> bool:
    return bool(subject.schema.input_args and subject.schema.output_args)


def _has_inexact_inputs(subject: Subject) -> bool:
    return any(map(subject.is_inexact, subject.schema.input_args.values()))


def _has_gradients(subject: Subject) -> bool:
    return bool(gradients.differentiable_outputs(subject))


def _has_rows(subject: Subject) -> bool:
    """An op that only moves values has no use for them, and one of the whole range has had them.

    A comparison function would not know how well a result is conditioned.
    """
    compare = subject.spec.compare
    if compare == IDENTICAL or callable(compare) or isinstance(compare, Random):
        return False
    is_wide = subject.sampler.is_elementwise and all(
        domain.is_wide for domain in subject.requests.outline.domains.values()
    )
    return _has_inexact_inputs(subject) and not is_wide


def _has_far_gradients(subject: Subject) -> bool:
    is_own_comparison = callable(subject.spec.compare) or subject.spec.compare == IDENTICAL
    is_low = numbers.is_low_precision(subject.dtype)
    return _has_gradients(subject) and not is_own_comparison and not is_low


def _has_like_inputs(subject: Subject) -> bool:
    tensors = [arg for arg in subject.schema.input_args.values() if not (arg.resource or arg.size)]
    dtypes = [arg.dtype for arg in tensors if not (arg.opaque or arg.within)]
    return len(set(dtypes)) < len(dtypes) or any(arg.count for arg in tensors)


def _takes_tensors(subject: Subject) -> bool:
    return any(not (arg.resource or arg.size) for arg in subject.schema.input_args.values())


def _is_a_function(subject: Subject) -> bool:
    """Whether its outputs follow from tensors alone."""
    has_variables = any(arg.resource for arg in subject.schema.input_args.values())
    is_random = isinstance(subject.spec.compare, Random)
    return _has_inputs_and_outputs(subject) and not has_variables and not is_random


def _has_derivatives(subject: Subject) -> bool:
    return _has_gradients(subject) and _is_a_function(subject)


def _is_random(subject: Subject) -> bool:
    """A runtime keeps a generator's state where the check cannot reset it."""
    compare = subject.spec.compare
    return isinstance(compare, Random) and not (compare.stateful and subject.kernel.is_runtime)


def _changes_variables(subject: Subject) -> bool:
    return bool(subject.schema.changed_inputs)


def _validates_updates(subject: Subject) -> bool:
    return subject.is_declared and _changes_variables(subject)


def _validates_inputs(subject: Subject) -> bool:
    return subject.is_declared and _has_inputs(subject)


def _validates_values(subject: Subject) -> bool:
    args = subject.schema.input_args.values()
    return subject.is_declared and any(arg.within or arg.size for arg in args)


def _validates_tensors(subject: Subject) -> bool:
    args = subject.schema.input_args.values()
    return subject.is_declared and any(not arg.resource and not arg.size for arg in args)


def _takes_raw_inputs(subject: Subject) -> bool:
    return is_registered_kernel(subject) and _has_inputs(subject)


def _claims_xla(subject: Subject) -> bool:
    """XLA has kernels of its own in place of a plain node's."""
    return subject.kernel.xla and not subject.is_plain_node


def _has_room_for_large_sizes(subject: Subject) -> bool:
    return subject.is_declared and not numbers.is_low_precision(subject.dtype)


# How far a check reaches. Another float type changes the arithmetic, where another index type
# changes only the reading.


def _every_float_type(subject: Subject) -> Standing:
    return EVERY_TYPE if any(map(numbers.is_inexact, subject.types.values())) else EVERY_DTYPE


def _every_float_and_output_type(subject: Subject) -> Standing:
    outputs = subject.schema.output_args.values()
    is_of_an_output = any(arg.dtype in subject.types for arg in outputs)
    return EVERY_TYPE if is_of_an_output else _every_float_type(subject)


def _where_a_length_matters(subject: Subject) -> Standing:
    """In 16 bits a sum stalls, and a narrow index type overflows."""
    is_low = any(map(numbers.is_low_precision, [subject.dtype, *subject.types.values()]))
    return EVERY_TYPE if is_low or subject.dtype == "float32" else FIRST_DTYPE


def _unless_a_plain_node(subject: Subject) -> Standing | None:
    """A plain node is the same node in each mode."""
    return None if subject.is_plain_node else FIRST_DTYPE


def _unless_a_wrapper(subject: Subject) -> Standing | None:
    """For slow checks, of faults that handing arguments on cannot cause."""
    return None if subject.kernel.is_wrapper else FIRST_DTYPE


# The cases.


def _part_of(cases: Cases, start: int = 0, stop: int | None = None) -> Cases:
    """A slice of them in the quick profile, and all in the full one."""
    return lambda s: cases(s) if s.is_full else itertools.islice(cases(s), start, stop)


def _few(subject: Subject) -> list[Request]:
    return subject.requests.few()


def _to_trace(subject: Subject) -> list[Request]:
    return subject.requests.traced()


def _refusing(kind: inputs.Mistakes) -> Callable[..., None]:
    return functools.partial(inputs.refused_eagerly, kind=kind)


_traced = functools.partial(CheckSpec, traces=True)
_if_allowed = functools.partial(CheckSpec, may_be_empty=True)

# fmt: off
_OF_RESULTS = [
    CheckSpec("shapes", shapes.at_run_time, lambda s: s.requests.shapes(), reach=EVERY_DTYPE),
    _traced("shapes.static", shapes.static, _to_trace, when=_is_declared),
    CheckSpec("shapes.inferred", shapes.inferred, _to_trace, when=is_registered_kernel),
    _if_allowed("shapes.empty", shapes.when_empty, sums.empty),

    CheckSpec("values", values.right_results, lambda s: s.requests.values(), reach=EVERY_TYPE),
    CheckSpec("values.repeat", calls.repeated, _few),
    _if_allowed("values.edges", values.right_results, lambda s: s.requests.edges(),
                reach=_every_float_and_output_type),
    _if_allowed("values.rows", values.far_from_ordinary, lambda s: s.requests.rows(),
                when=_has_rows, reach=EVERY_DTYPE),
    _if_allowed("values.sweep", sweep.right_at_each_value, sweep.cases,
                when=sweep.applies, reach=EVERY_TYPE),
    _if_allowed("values.special", values.right_results, lambda s: s.requests.special(),
                when=_has_inexact_inputs, reach=_every_float_type),
    _if_allowed("values.sizes", values.right_results, lambda s: s.requests.vector_sizes(),
                reach=EVERY_DTYPE),
    _if_allowed("values.long", values.right_results, sums.long,
                reach=_where_a_length_matters, on_runtimes=EVERY_DTYPE),
    _if_allowed("values.threads", calls.without_races, lambda s: s.requests.threaded(),
                on_runtimes=None, seeks_races=True),
    CheckSpec("values.random", randomness.follows_its_seed, lambda s: s.requests.vector_sizes(),
              when=_is_random, reach=EVERY_TYPE),

    CheckSpec(_EACH_OUTPUT, gradients.of_all_outputs, lambda s: s.requests.gradients(),
              reach=_every_float_type, on_runtimes=FIRST_DTYPE),
    _if_allowed("gradients.sizes", gradients.of_all_outputs, lambda s: s.requests.large_gradients(),
                when=_has_gradients, on_runtimes=None),
    _if_allowed("gradients.empty", gradients.of_all_outputs, lambda s: s.requests.empty(),
                when=_has_gradients, on_runtimes=None),
    _if_allowed("gradients.rows", gradients.finite_far_from_ordinary,
                lambda s: s.requests.far_gradients(), when=_has_far_gradients,
                reach=_unless_a_wrapper, on_runtimes=None),
]

_OF_BEHAVIOUR = [
    _if_allowed("values.shared", calls.with_shared_tensors, lambda s: s.requests.alike_inputs(),
                when=_has_like_inputs),
    CheckSpec("gradients.repeat", calls.second_backward_pass, _few, when=_has_gradients),
    _if_allowed("gradients.threads", calls.gradients_without_races,
                _part_of(lambda s: s.requests.threaded(), stop=2), when=_has_gradients,
                reach=_unless_a_wrapper, seeks_races=True),
    _if_allowed("gradients.second_order", derivatives.of_second_order,
                lambda s: s.requests.derivatives(), when=_has_derivatives, reach=_unless_a_wrapper),
    _if_allowed("gradients.forward_mode", derivatives.in_forward_mode,
                lambda s: s.requests.derivatives(), when=_has_derivatives, reach=_unless_a_wrapper),

    CheckSpec("placement.eager", placement.of_results, _few),
    _traced("placement.graph", placement.of_nodes, _to_trace),

    CheckSpec("state.inputs", state.keeps_inputs, _few, when=_has_inputs),
    CheckSpec("state.overlap", state.overlapping_calls, _part_of(_few, stop=1),
              when=_has_inputs_and_outputs),
    CheckSpec("state.steps", state.successive_steps, lambda s: s.requests.steps(),
              when=_changes_variables, reach=EVERY_DTYPE),
    CheckSpec("state.snapshot", state.keeps_snapshots, _few, when=_changes_variables),
    _traced("state.refusal", state.refusal_changes_nothing, _to_trace, when=_validates_updates),
    _traced("state.order", state.keeps_order, _to_trace, when=_changes_variables),

    CheckSpec("inputs.shapes", _refusing(mistakes.of_shapes), _few, when=_validates_inputs),
    CheckSpec("inputs.dtypes", _refusing(mistakes.of_dtypes), _few, when=_validates_inputs),
    CheckSpec("inputs.values", _refusing(mistakes.of_values), _few, when=_validates_values),
    _traced("inputs.traced", inputs.refused_in_a_graph, _to_trace, when=_validates_tensors),

    # A quick run traces one case in each mode, so they start at different ones.
    _traced("modes.function", modes.in_a_function, _to_trace),
    _traced("modes.constants", modes.with_constants, _to_trace,
            when=_takes_tensors, reach=_unless_a_wrapper),
    _traced("modes.vectorized", modes.vectorized, _to_trace,
            when=_is_a_function, reach=_unless_a_wrapper),
    _traced("modes.session", modes.in_a_session, _part_of(_to_trace, start=1),
            reach=_unless_a_plain_node),
    _traced("modes.xla", modes.under_xla, _to_trace, when=_claims_xla),
    _traced("modes.saved_model", modes.in_a_saved_model, _part_of(_to_trace, start=2),
            reach=_unless_a_plain_node),
    CheckSpec("modes.large", modes.with_known_sizes, lambda s: s.requests.known_large_sizes(),
              when=_has_room_for_large_sizes, reach=None),
]

_RAW_INPUTS = _if_allowed("inputs.raw", raw_inputs.refused_by_the_kernel, _few,
                          when=_takes_raw_inputs, split=raw_inputs.mistaken,
                          seeks=("crash", "accepted"))
# fmt: on
