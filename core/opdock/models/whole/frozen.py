"""A model as a function of its inputs alone, and how TensorFlow runs that with no rewrites."""

import functools
import itertools
import mmap
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.contracts.converters import Port
from opdock.models.graph import graphs
from opdock.models.whole.nodes import Library, constant, placeholder, rewired

_LARGE = 2**23
_NUMBERS = itertools.count()


@dataclass(frozen=True, eq=False)
class FrozenGraph:
    nodes: Mapping[str, Any]
    """By name, each after its inputs."""
    library: Library
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    weights: dict[str, Any] = field(default_factory=dict)
    """The values of the Const nodes that hold none themselves, which saves many copies."""
    state: Sequence[Any] = ()
    """The first values of the variables that it assigns. They are its last inputs and outputs."""

    @property
    def own_inputs(self) -> Sequence[Port]:
        return self.inputs[: len(self.inputs) - len(self.state)]

    @property
    def own_outputs(self) -> Sequence[Port]:
        return self.outputs[: len(self.outputs) - len(self.state)]

    def upstream(self, tensors: Iterable[str]) -> list[Any]:
        """Return the nodes that the tensors need, in order."""
        needed = graphs.upstream(map(graphs.producer, tensors), self.nodes)
        return [node for name, node in self.nodes.items() if name in needed]

    def within(self, node: Any) -> list[Any]:
        """Return the node, and those in its loop bodies, branches and other functions."""
        functions = self.library.needed_by([node]).functions.values()
        return [node, *(inner for function in functions for inner in function.nodes)]

    def value(self, name: str) -> Any:
        """Return a constant's array."""
        if name in self.weights:
            return self.weights[name]
        return tf.make_ndarray(self.nodes[name].attr["value"].tensor)

    def page_out(self) -> None:
        """Move large weights into a file, which takes no memory until they are read again."""
        large = [k for k, a in self.weights.items() if a.nbytes > _LARGE and a.dtype.kind == "f"]
        with tempfile.TemporaryFile() as file:
            for name in large:
                start = file.seek(-file.tell() % mmap.ALLOCATIONGRANULARITY, os.SEEK_CUR)
                value = self.weights[name]
                value.tofile(file)
                file.flush()
                self.weights[name] = np.memmap(file, value.dtype, "r", start, value.shape)
                file.seek(0, os.SEEK_END)

    def graph_def(self, with_weights: bool = True) -> Any:
        """Without weights, placeholders take their places."""
        graph_def = tf.compat.v1.GraphDef()
        graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
        short = {f"{name}:0": name for name in self.nodes}  # tf2onnx knows only this form.
        for name, node in self.nodes.items():
            if name not in self.weights:
                graph_def.node.append(rewired(node, short))
            elif with_weights:
                graph_def.node.append(constant(name, self.weights[name]))
            else:
                shape = self.weights[name].shape
                graph_def.node.append(placeholder(name, node.attr["dtype"].type, shape))
        functions = self.library.functions.values()
        graph_def.library.function.extend(f.as_proto(self.library) for f in functions)
        _rename_functions(graph_def)
        return graph_def

    @functools.cached_property
    def imported(self) -> tf.Graph:
        """Without its weights, and with no call that XLA compiles."""
        graph_def = self.graph_def(with_weights=False)
        for part in (*graphs.every_node(graph_def), *graph_def.library.function):
            part.attr.pop(graphs.MUST_COMPILE, None)
        for nodes in (graph_def.node, *(each.node_def for each in graph_def.library.function)):
            _keep_pads_apart(nodes)
        with tf.Graph().as_default() as graph, tf.device("/CPU:0"):
            tf.graph_util.import_graph_def(graph_def, name="")
        return graph


class PlainSession:
    """Runs a graph on the CPU, node by node as it is written."""

    def __init__(self, graph: FrozenGraph) -> None:
        config = tf.compat.v1.ConfigProto(
            allow_soft_placement=True, inter_op_parallelism_threads=-1
        )
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        self._graph = graph
        self._session = tf.compat.v1.Session(graph=graph.imported, config=config)

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        return self.fetch([port.tensor for port in self._graph.outputs], arrays)

    def fetch(
        self, tensors: Sequence[str], arrays: Sequence[Any], given: Mapping[str, Any] | None = None
    ) -> list[Any]:
        """Return the tensors' values for these inputs. Those in `given` are not computed."""
        feed = {f"{name}:0": value for name, value in self._graph.weights.items()}
        feed.update(zip((port.tensor for port in self._graph.inputs), arrays, strict=True))
        return list(map(as_array, self._session.run(list(tensors), {**feed, **(given or {})})))


def _keep_pads_apart(nodes: Sequence[Any]) -> None:
    """Even with no optimizer, oneDNN merges a Pad into a Conv2D, and keeps only its spatial part.

    It leaves two nodes alone if their control inputs differ.
    """
    pads = {node.name for node in nodes if node.op == "Pad"}
    for node in nodes:
        if node.op == "Conv2D" and (name := graphs.producer(node.input[0])) in pads:
            node.input.append(f"^{name}")


def _rename_functions(graph_def: Any) -> None:
    """A process has one function of each name, and these may differ from the model's own."""
    functions, number = graphs.functions_of(graph_def), next(_NUMBERS)
    names = {name: f"{name}_copy{number}" for name in functions}
    if names:
        graphs.rename_callees(graphs.every_node(graph_def), names)
    for name, function in functions.items():
        function.signature.name = names[name]


def as_array(value: Any) -> Any:
    """Strings become objects, since numpy's own type for bytes would drop trailing zeros."""
    return np.asarray(value, object if isinstance(value, bytes) else None)
