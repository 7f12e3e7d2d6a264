"""Static and run-time shapes and dtypes, compared with the schema's and the reference's."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from opdock import Invocation
from opdock_conformance import execution, raw, traces
from opdock_conformance.checks import values
from opdock_conformance.checks.check import Check
from opdock_conformance.compare import Failure, Observation, arg_name
from opdock_conformance.oracle import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject import Subject
from opdock_conformance.verdict import check_results


def checks(subject: Subject) -> Iterator[Check]:
    sampler = subject.sampler
    yield Check("shapes", _at_run_time, sampler.shapes, every_dtype=True, every_variant=False)
    if subject.is_declared:
        yield Check("shapes.static", _static, sampler.traced, traces=True)
    if raw.is_registered_kernel(subject):
        yield Check("shapes.inferred", _inferred, sampler.traced, version=2)
    yield Check("shapes.empty", _empty, sampler.empty, may_be_empty=True)


def check_declared(call: Invocation, outputs: Mapping[str, Any], known: str = "") -> None:
    """Compare tensors or arrays with the shapes and dtypes that the schema gives."""
    for arg in call.schema.output_args.values():
        shapes = call.output_shapes(arg)
        found = [label for label in outputs if arg_name(label) == arg.name]
        if len(found) != len(shapes):
            raise Failure(f"{arg.name} has {len(found)} tensors, expected {len(shapes)}")
        for label, shape in zip(found, shapes, strict=True):
            output = outputs[label]
            if not tf.TensorShape(output.shape).is_subtype_of(tf.TensorShape(shape)):
                raise Failure(f"{label} has the {known}shape {output.shape}, expected {shape}")
            if not arg.is_mixed_list:
                _check_dtype(label, output, call.dtype_of(arg))


def check_possible(
    outputs: Mapping[str, Any], expected: Mapping[str, Any], known: str = ""
) -> None:
    """Compare tensors or arrays with the shapes of the right results."""
    for label in (label for label in expected if label in outputs):
        shape, right = outputs[label].shape, expected[label].shape
        if shape != right and not tf.TensorShape(shape).is_compatible_with(right):
            raise Failure(f"{label} has the {known}shape {shape}, expected {right}")


def _check_dtype(label: str, output: Any, expected: str) -> None:
    if (dtype := tf.as_dtype(output.dtype).name) != expected:
        raise Failure(f"{label} has dtype {dtype}, expected {expected}")


def _check_outputs(oracle: Oracle, outputs: Mapping[str, Any], known: str = "") -> None:
    if oracle.subject.is_declared:
        check_declared(oracle.call, outputs, known)
    else:
        for label, output in outputs.items():
            if arg := oracle.subject.schema.output_args.get(arg_name(label)):
                _check_dtype(label, output, oracle.attrs.get(arg.dtype, arg.dtype))
    check_possible(outputs, oracle.expected, known)


def _observe(subject: Subject, case: Case) -> tuple[Oracle, Observation]:
    oracle, got = Oracle(subject, case), execution.results(subject, case)
    _check_outputs(oracle, got)
    return oracle, got


def _at_run_time(subject: Subject, case: Case) -> None:
    subject.memo[values.observation_key(case)] = _observe(subject, case)


def _empty(subject: Subject, case: Case) -> None:
    check_results(*_observe(subject, case))


def _static(subject: Subject, case: Case) -> None:
    _check_outputs(Oracle(subject, case), traces.with_known_sizes(subject, case).outputs, "static ")


def _inferred(subject: Subject, case: Case) -> None:
    """The op's own shape function, with nothing of opdock in front of it."""
    oracle = Oracle(subject, raw.with_derived_attrs(subject, case))
    _check_outputs(oracle, raw.inferred_outputs(oracle), "inferred ")
