"""The ways to run a builder on numpy inputs. Each gives outputs, variables and gradients."""

import copy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from opdock import Arg, Op
from opdock_conformance.compare import Failure, Observation, is_inexact

Known = Literal["sizes", "ranks", "nothing"]
Upstream = Mapping[str, Any] | None
"""By an output's label, the gradient that reaches it."""


class CallsPython(Exception):
    """The graph has a callback, which a SavedModel does not keep."""


class Feed:
    """A call's inputs as new tensors and variables, by label."""

    def __init__(
        self,
        builder: Op,
        inputs: Mapping[str, Any],
        device: str,
        variables: Mapping[str, tf.Variable] | None = None,
    ) -> None:
        self.builder, self._inputs, self._device = builder, inputs, device
        self.tensors: dict[str, tf.Tensor] = {}
        self.variables = dict(variables or {})
        for arg in builder.schema.input_args.values():
            if not (arg.resource and variables):
                self._add(arg)

    def replacing(self, arg: Arg, value: Any) -> "Feed":
        """A feed that shares all but this input."""
        other = copy.copy(self)
        other._inputs = {**self._inputs, arg.name: value}
        old = dict(arg.labelled(self._inputs[arg.name]))
        other.tensors = {k: tensor for k, tensor in self.tensors.items() if k not in old}
        other.variables = dict(self.variables)
        other._add(arg)
        return other

    def _add(self, arg: Arg) -> None:
        # Arrays are copied, since TensorFlow may share their memory.
        for label, array in arg.labelled(self._inputs[arg.name]):
            if arg.resource:
                with tf.device(self._device):
                    self.variables[label] = tf.Variable(array.copy())
            elif isinstance(array, np.ndarray) and not (arg.size and array.dtype.kind == "i"):
                self.tensors[label] = tf.constant(array.copy())

    @property
    def sources(self) -> dict[str, tf.Tensor]:
        """The inputs that have a gradient."""
        return {label: t for label, t in self.tensors.items() if t.dtype.is_floating}

    def arguments(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, Any]:
        """Keyword arguments. Sizes and Python values stay constants, as in most graphs."""
        given, arguments = {**self.variables, **tensors}, {}
        for name, arg in self.builder.schema.input_args.items():
            own = [given.get(label, value) for label, value in arg.labelled(self._inputs[name])]
            arguments[name] = own if arg.count else own[0]
        return arguments

    def call(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return self.labelled(self.builder.call(**self.arguments(tensors)))

    def labelled(self, outputs: Any) -> dict[str, tf.Tensor]:
        """The outputs of a named tuple or an Inst."""
        args = self.builder.schema.output_args.items()
        found = dict(item for name, arg in args for item in arg.labelled(getattr(outputs, name)))
        for label, output in found.items():
            if not isinstance(output, tf.Tensor):
                raise Failure(f"{label} is a {type(output).__name__}, expected a tensor")
        return found

    def signature(self, known: Known) -> dict[str, tf.TensorSpec]:
        def shape(tensor: tf.Tensor) -> Sequence[int | None] | None:
            return {"sizes": tensor.shape, "ranks": [None] * tensor.shape.rank}.get(known)

        return {
            label: tf.TensorSpec(shape(tensor), tensor.dtype, name=f"input_{index}")
            for index, (label, tensor) in enumerate(self.tensors.items())
        }

    def function(self, known: Known, jit_compile: bool = False) -> Any:
        return tf.function(
            lambda tensors: self.call(tensors),
            input_signature=[self.signature(known)],
            jit_compile=jit_compile or None,
            autograph=False,
        )

    def observe(self, run: Callable[..., Any], upstream: Upstream = None) -> Observation:
        if not upstream:
            return arrays({**run(self.tensors), **self.variables})
        with tf.GradientTape() as tape:
            tape.watch(self.sources)
            outputs = run(self.tensors)
        targets, incoming = _targets(outputs, upstream)
        gradients = tape.gradient(targets, list(self.sources.values()), incoming)
        return arrays({**outputs, **self.variables, **_gradients(self.sources, gradients)})


def arrays(tensors: Mapping[str, Any]) -> Observation:
    return {label: np.array(tensor.numpy()) for label, tensor in tensors.items()}


def gradient_label(label: str) -> str:
    return f"the gradient of {label}"


def eager(
    builder: Op, inputs: Mapping[str, Any], device: str, upstream: Upstream = None
) -> Observation:
    feed = Feed(builder, inputs, device)
    return feed.observe(feed.call, upstream)


def function(
    builder: Op, inputs: Mapping[str, Any], device: str, upstream: Upstream = None
) -> Observation:
    feed = Feed(builder, inputs, device)
    return feed.observe(feed.function("ranks"), upstream)


def xla(
    builder: Op, inputs: Mapping[str, Any], device: str, upstream: Upstream = None
) -> Observation:
    feed = Feed(builder, inputs, device)
    with tf.device(device):
        return feed.observe(feed.function("sizes", jit_compile=True), upstream)


def saved_model(
    builder: Op, inputs: Mapping[str, Any], device: str, upstream: Upstream = None
) -> Observation:
    feed = Feed(builder, inputs, device)
    root = tf.Module()
    root.slots, root.run = list(feed.variables.values()), feed.function("ranks")
    graph = root.run.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    if any("PyFunc" in node.op for node in nodes):
        raise CallsPython
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(root, folder, signatures={})
        with tf.device(device):
            loaded = tf.saved_model.load(folder)
    feed.variables = dict(zip(feed.variables, loaded.slots, strict=True))
    return feed.observe(loaded.run, upstream)


def session(
    builder: Op, inputs: Mapping[str, Any], device: str, upstream: Upstream = None
) -> Observation:
    v1 = tf.compat.v1
    config = v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=False)
    with tf.Graph().as_default(), v1.Session(config=config) as running:
        feed = Feed(builder, inputs, device)
        fed = {
            label: v1.placeholder(spec.dtype, spec.shape)
            for label, spec in feed.signature("ranks").items()
        }
        inst = builder.build(**feed.arguments(fed))
        fetches = feed.labelled(inst)
        if upstream:
            sources = {label: fed[label] for label in feed.sources}
            targets, incoming = _targets(fetches, upstream)
            fetches |= _gradients(sources, tf.gradients(targets, list(sources.values()), incoming))
        values = {fed[label]: tf.get_static_value(t) for label, t in feed.tensors.items()}
        running.run([variable.initializer for variable in feed.variables.values()])
        fetched, _ = running.run([fetches, inst.op], values)
        return {k: np.array(v) for k, v in {**fetched, **running.run(feed.variables)}.items()}


def upstream_for(
    expected: Observation, labels: Sequence[str], dtype: str, rng: np.random.Generator
) -> Observation:
    """Random gradients for these outputs, with zeros where the op leaves them undefined."""
    return {
        label: np.where(
            np.ma.getmaskarray(expected[label]), 0, rng.uniform(-0.8, 1.2, expected[label].shape)
        ).astype(dtype)
        for label in labels
        if is_inexact(expected[label].dtype)
    }


def _targets(outputs: Mapping[str, tf.Tensor], upstream: Mapping[str, Any]) -> tuple[Any, Any]:
    targets = [outputs[label] for label in upstream]
    incoming = [tf.cast(tf.constant(upstream[label]), outputs[label].dtype) for label in upstream]
    return targets, incoming


def _gradients(sources: Mapping[str, tf.Tensor], gradients: Sequence[Any]) -> dict[str, tf.Tensor]:
    """Where TensorFlow finds no path, the gradient is zero."""
    return {
        gradient_label(label): tf.zeros_like(source) if g is None else tf.convert_to_tensor(g)
        for (label, source), g in zip(sources.items(), gradients, strict=True)
    }
