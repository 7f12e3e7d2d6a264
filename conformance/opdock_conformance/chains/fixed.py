"""A plugin's fixed chains as a check of one kernel, which makes its own op's node in each."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import tensorflow as tf

from opdock import Array, ChainStep
from opdock.extend import Converter, Run
from opdock.extend.models import FrozenGraph, as_array
from opdock_conformance.chains import values
from opdock_conformance.chains.drawing import Drawn
from opdock_conformance.chains.sketch import Sketch
from opdock_conformance.checks.spec import CheckSpec
from opdock_conformance.model.nodes import arguments_of, attrs_of, inputs_of
from opdock_conformance.model.trial import Model, Target, trial
from opdock_conformance.oracle.failures import Failure, KitError, raise_first
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject

_CALLS = ("first", "second")
"""Kernels cache constant weights in a layout of their own, and must cache no others."""


def as_check(check: CheckSpec) -> CheckSpec:
    def run(subject: Subject, case: Case) -> None:
        raise_first(list(_failures(check.chains, subject, case)))

    return replace(check, run=run)


def _failures(chains: Sequence[ChainStep], subject: Subject, case: Case) -> Iterator[Failure]:
    own = [step for step in chains if step.name.startswith(f"{subject.schema.name} ")]
    if not own:
        raise KitError(f"no chain's name starts with {subject.schema.name} and a space")
    tolerance = subject.close(subject.dtype).tolerance
    for number, step in enumerate(own):
        drawn = _drawn(step, Sketch(case.rng(number)), subject.dtype)
        run = _with_the_kernel(drawn.graph, subject)  # Here, a refusal is no failure.
        converter = Converter(functools.partial(lambda program, run: run, run=run))
        target = Target(subject.registry, subject.kernel.name, converter, subject.device)
        shapes = [port.shape for port in drawn.graph.inputs]
        for failure, call, _ in trial(Model(drawn.truth(tolerance)), target)[:1]:
            yield failure.reworded(f"{step.name} in the {_CALLS[call]} call: {{}}, for {shapes}")


def _drawn(step: ChainStep, sketch: Sketch, dtype: str) -> Drawn:
    x = sketch.input([sketch.size() for _ in range(sketch.pick(*step.ranks))], dtype)
    with sketch.graph.as_default():
        graph = sketch.frozen([step.apply(sketch, x)])
    ports = [([n or 0 for n in port.shape or ()], tf.as_dtype(port.dtype)) for port in graph.inputs]
    calls = [[values.draw(sketch.rng, *port, "ordinary") for port in ports] for _ in _CALLS]
    return Drawn(graph, calls, [step.name])


def _with_the_kernel(graph: FrozenGraph, subject: Subject) -> Run:
    registry, schema = subject.registry, subject.schema

    def copy(node: tf.Operation, inputs: Sequence[tf.Tensor]) -> object:
        if node.type != schema.name:
            return getattr(tf.raw_ops, node.type)(**arguments_of(registry, node, inputs))
        attrs = {k: v for k, v in attrs_of(node).items() if k not in schema.inferred}
        return subject.builder(attrs).call(**inputs_of(registry, node, inputs))

    def chain(*inputs: tf.Tensor) -> list[tf.Tensor]:
        tensors = {port.tensor: x for port, x in zip(graph.inputs, inputs, strict=True)}
        for name, node in graph.nodes.items():
            if node.op == "Const":
                tensors[f"{name}:0"] = tf.constant(graph.value(name))
            elif node.op != "Placeholder":
                operation = graph.imported.get_operation_by_name(name)
                results = tf.nest.flatten(copy(operation, [tensors[t] for t in node.input]))
                tensors |= {f"{name}:{index}": result for index, result in enumerate(results)}
        return [tensors[port.tensor] for port in graph.outputs]

    specs = [tf.TensorSpec(port.shape, port.dtype) for port in graph.inputs]
    with tf.device(subject.device):
        traced = tf.function(chain, specs, autograph=False).get_concrete_function()

    def run(arrays: Sequence[Array]) -> list[Array]:
        with tf.device(subject.device):
            return [as_array(result.numpy()) for result in traced(*map(tf.constant, arrays))]

    return run
