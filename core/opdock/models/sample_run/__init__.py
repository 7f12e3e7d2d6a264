"""Runs a model once on made-up inputs, to learn how each of its nodes is called.

Stored failure scripts that name one node of a model get that node's inputs from here.
"""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import tensorflow as tf

from opdock.models import options
from opdock.models.sample_run.values import NodeCall, Value
from opdock.models.sample_run.walk import Walk
from opdock.models.storage import files, keras_files
from opdock.registry.registry import Registry, default_registry

__all__ = ["NodeCall", "node_calls"]


def node_calls(
    model: str | PathLike[str],
    inputs: Mapping[str, Any] | Iterable[str] = (),
    seed: int = 0,
    registry: Registry | None = None,
) -> Iterator[NodeCall]:
    """Yield the call of each node that the model runs, or raise `ModelError`.

    Args:
        model: A graph file that `inspect` reads, or a Keras 3 file.
        inputs: The shapes of tensors by name, or texts such as "x:1,20,3".
        seed: Chooses the made-up values.
        registry: Where ops and kernels come from, in place of the default registry.
    """
    path, registry = Path(model), registry or default_registry()
    shapes = options.checked_shapes(inputs)
    if keras_files.is_keras_file(path):
        meta, weights = _keras_graph(path, shapes)
        yield from Walk(meta, registry, seed).main_graph({}, weights)
        return
    yield from Walk(files.read(path).serving_graph, registry, seed).main_graph(shapes, {})


def _keras_graph(path: Path, shapes: Mapping[str, Any]) -> tuple[Any, dict[str, Value]]:
    """Return the model's inference as a MetaGraphDef, and its weights by their node's name."""
    model = keras_files.load(path)
    graph = keras_files.traced(model, str(path), shapes).graph
    by_handle = {id(variable.handle): variable for variable in graph.variables}
    weights = {
        placeholder.op.name: Value(tf.convert_to_tensor(by_handle.get(id(outer), outer)), True)
        for outer, placeholder in graph.captures
    }
    return tf.compat.v1.MetaGraphDef(graph_def=graph.as_graph_def(add_shapes=True)), weights
