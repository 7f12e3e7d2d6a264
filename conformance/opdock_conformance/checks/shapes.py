"""Static and run-time shapes and dtypes, against the schema and the reference."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from opdock import Invocation
from opdock_conformance import execution
from opdock_conformance.checks import values
from opdock_conformance.checks.probe import Probe, rich
from opdock_conformance.compare import Failure, Observation
from opdock_conformance.oracle import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.sampling.recipes import Recipe, Recipes
from opdock_conformance.subject import Subject


def probes(subject: Subject) -> Iterator[Probe]:
    yield Probe("shapes", _at_run_time, _recipes, every_dtype=True)
    yield Probe("shapes.static", _static, rich, traces=True)
    yield Probe("shapes.empty", _empty, lambda _, recipes: recipes.each_size(0), may_be_empty=True)


def check_declared(call: Invocation, outputs: Mapping[str, Any], known: str = "") -> None:
    """Tensors or arrays against the shapes and dtypes that the schema gives."""
    for arg in call.schema.output_args.values():
        shapes = call.output_shapes(arg)
        found = [label for label in outputs if label.partition("[")[0] == arg.name]
        if len(found) != len(shapes):
            raise Failure(f"{arg.name} has {len(found)} tensors, expected {len(shapes)}")
        for label, shape in zip(found, shapes, strict=True):
            output = outputs[label]
            if not tf.TensorShape(output.shape).is_subtype_of(tf.TensorShape(shape)):
                raise Failure(f"{label} has the {known}shape {output.shape}, expected {shape}")
            if not arg.is_mixed_list and tf.as_dtype(output.dtype) != call.dtype_of(arg):
                dtype = tf.as_dtype(output.dtype).name
                raise Failure(f"{label} has dtype {dtype}, expected {call.dtype_of(arg)}")


def check_possible(
    outputs: Mapping[str, Any], expected: Mapping[str, Any], known: str = ""
) -> None:
    """Tensors or arrays against the shapes of the right results."""
    for label in (label for label in expected if label in outputs):
        shape, right = outputs[label].shape, expected[label].shape
        if not tf.TensorShape(shape).is_compatible_with(right):
            raise Failure(f"{label} has the {known}shape {shape}, expected {right}")


def built(feed: execution.Feed) -> dict[str, tf.Tensor]:
    """The outputs of the op's Inst, traced with all sizes known."""
    found: dict[str, tf.Tensor] = {}

    def trace(tensors: Mapping[str, tf.Tensor]) -> None:
        found.update(feed.labelled(feed.builder.build(**feed.arguments(tensors))))

    tf.function(trace, autograph=False).get_concrete_function(feed.signature("sizes"))
    return found


def _recipes(subject: Subject, recipes: Recipes) -> Iterator[Recipe]:
    yield recipes.default()
    yield recipes.all_sizes(1)
    if subject.is_thorough:
        yield from recipes.each_value()
        yield from recipes.each_size(1)


def _at_run_time(subject: Subject, case: Case) -> None:
    _observe(subject, case, Oracle(subject, case))


def _observe(subject: Subject, case: Case, oracle: Oracle) -> Observation:
    got = execution.eager(subject.builder(case.attrs), case.inputs, subject.device)
    check_declared(oracle.call, got)
    check_possible(got, oracle.expected)
    return got


def _empty(subject: Subject, case: Case) -> None:
    oracle = Oracle(subject, case)
    values.check_results(subject, oracle, _observe(subject, case, oracle))


def _static(subject: Subject, case: Case) -> None:
    oracle = Oracle(subject, case)
    outputs = built(execution.Feed(subject.builder(case.attrs), case.inputs, subject.device))
    check_declared(oracle.call, outputs, "static ")
    check_possible(outputs, oracle.expected, "static ")
