"""What a call changes, and what it leaves alone."""

import contextlib
import functools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from opdock import SchemaError
from opdock.extend.tensorflow import has_xla_compiler
from opdock.extend.testing import numbers
from opdock_conformance.checks import gradients, values
from opdock_conformance.checks.inputs import expect_refusal
from opdock_conformance.execution import traces
from opdock_conformance.execution.feed import (
    Feed,
    arrays,
    eager_gradients,
    feed_of,
)
from opdock_conformance.oracle.arrays import (
    NO_TOLERANCE,
    Observation,
    arg_name,
    compare,
    compare_all,
)
from opdock_conformance.oracle.failures import saying
from opdock_conformance.oracle.outputs import check_results
from opdock_conformance.oracle.reference import NUDGES, Oracle
from opdock_conformance.sampling import mistakes
from opdock_conformance.sampling.cases import Case
from opdock_conformance.sampling.variables import with_variables
from opdock_conformance.subject.subject import Subject

STEPS = 3


def _unchanged(tensors: Mapping[str, tf.Tensor], before: Observation) -> None:
    for label, array in arrays(tensors).items():
        compare(label, array, before[label], NO_TOLERANCE)


def keeps_inputs(subject: Subject, case: Case) -> None:
    call_and_check_inputs(feed_of(subject, case))


def call_and_check_inputs(feed: Feed) -> Observation:
    """Call the op, and raise if it changed an input that it does not declare as changed."""
    changed = with_variables(feed.builder.schema).changed_inputs
    kept = {k: v for k, v in feed.variables.items() if arg_name(k) not in changed}
    before = arrays({**feed.tensors, **kept})
    outputs = feed.observe(feed.call)
    with saying("after the call, {}"):
        _unchanged({**feed.tensors, **kept}, before)
    return outputs


def overlapping_calls(subject: Subject, case: Case) -> None:
    """A second call comes before the first one's outputs are used and its gradient is taken."""
    wanted = gradients.upstream_for(Oracle(subject, case))
    first = feed_of(subject, case)
    second = feed_of(subject, subject.sampler.redrawn(case, 1) or case)

    def overlapping(tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        outputs = first.call(tensors)
        before = arrays(outputs)
        second.call(second.tensors)
        _unchanged(outputs, before)
        return outputs

    slopes, upstream = eager_gradients(first.anew(), wanted)
    with saying("after a later call, {}"):
        got = first.observe(overlapping, upstream)
        compare_all(got, slopes, functools.partial(gradients.gradient_tolerance, subject))


def successive_steps(subject: Subject, case: Case) -> None:
    """Each step is judged from the state that the kernel's last one left."""
    feed = feed_of(subject, case)
    for step in range(STEPS):
        fresh = subject.sampler.redrawn(case, step) or case
        before = arrays(feed.variables)
        arguments = feed.arguments(before)
        args = subject.schema.input_args.items()
        current = fresh.with_inputs({n: arguments[n] for n, arg in args if arg.resource})
        builder, quantized = subject.builder(fresh.attrs), subject.quantized_inputs
        stepping = Feed(builder, fresh.inputs, subject.device, feed.variables, quantized)
        oracle, got = Oracle(subject, current), stepping.observe(stepping.call)
        with saying(f"in step {step + 1}, {{}}"):
            check_results(oracle, got)
            for label, array in before.items():
                _check_untouched(oracle, label, array, got[label])


def _check_untouched(oracle: Oracle, label: str, before: np.ndarray, after: np.ndarray) -> None:
    """Elements that the reference does not change must keep their exact value."""
    stays = np.asarray(oracle.expected[label] == numbers.widen(before))
    if (stays & (after != before)).any():
        for trial in range(NUDGES):  # Not those that stay by a narrow margin, as in a maximum.
            nudged = oracle.nudged(trial, ulps=4)
            stays &= oracle.evaluate(nudged)[label] == nudged.get(label, before)
        compare(
            f"an untouched part of {label}", after, np.ma.masked_array(before, ~stays), NO_TOLERANCE
        )


def keeps_snapshots(subject: Subject, case: Case) -> None:
    feed = feed_of(subject, case)
    before = arrays(feed.variables)
    read = {label: variable.read_value() for label, variable in feed.variables.items()}
    feed.call(feed.tensors)
    with saying("in a tensor read before the call, {}"):
        _unchanged(read, before)


def refusal_changes_nothing(subject: Subject, case: Case) -> None:
    schema, trace = subject.schema, traces.with_known_sizes(subject, case)
    feed = trace.feed
    before = arrays(feed.variables)
    of_values = [m for m in mistakes.of_values(schema, case) if m.is_refused]
    for mistake in (
        *mistakes.of_shapes(schema, case),
        *mistakes.of_dtypes(schema, case),
        *of_values,
    ):
        if mistake.is_refused:
            wrong = feed.replacing(mistake.arg, mistake.case.inputs[mistake.arg.name])
            expect_refusal(mistake, SchemaError, functools.partial(wrong.call, wrong.tensors))
    with saying("after refused calls, {}"):
        _unchanged(feed.variables, before)

    functions = {"a tf.function": trace.function}
    if subject.kernel.xla and has_xla_compiler(feed.device):
        functions["XLA, which cannot raise,"] = feed.function("sizes", jit_compile=True)
    for where, function in functions.items():
        for mistake in (m for m in of_values if m.arg.within):
            wrong = feed.replacing(mistake.arg, mistake.case.inputs[mistake.arg.name])
            with contextlib.suppress(tf.errors.InvalidArgumentError), tf.device(feed.device):
                function(wrong.tensors)
            with saying(f"in {where} after {mistake.what}, {{}}"):
                _unchanged(feed.variables, before)


def keeps_order(subject: Subject, case: Case) -> None:
    """Reads, updates and assignments inside one tf.function keep the program's order."""

    def program(feed: Feed, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        start = {label: variable.read_value() for label, variable in feed.variables.items()}
        reads = {f"{label} as read first": tensor for label, tensor in start.items()}
        feed.call(tensors)
        reads |= {
            f"{label} as read between calls": v.read_value() for label, v in feed.variables.items()
        }
        first, value = next(iter(start.items()))
        # A value that the variable has not held yet, so that any stale read shows.
        feed.variables[first].assign(value + value if _can_be_added(value.dtype) else value)
        feed.call(tensors)
        return reads

    plain, traced = feed_of(subject, case), feed_of(subject, case)
    expected = plain.observe(functools.partial(program, plain))
    got = traced.observe(tf.function(lambda tensors: program(traced, tensors), autograph=False))
    with saying("inside a tf.function, {}"):
        compare_all(got, expected, functools.partial(values.between_modes, subject))


def _can_be_added(dtype: tf.DType) -> bool:
    return bool(dtype.is_numeric and not dtype.is_quantized and "float8" not in dtype.name)
