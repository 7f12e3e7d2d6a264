"""Reads the nodes of a model, for tools that want to know which ops it uses."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from opdock.models import files, graphs
from opdock.models.edges import Shapes
from opdock.registry.registry import Registry, default_registry


class ModelNode(NamedTuple):
    """A node that a model may run."""

    node_def: Any
    """With the attributes that were stripped filled in. TensorFlow may not know its op."""
    function: str
    """The function that holds it, or empty for the main graph."""
    input_shapes: tuple[tuple[int | None, ...] | None, ...]
    """The static shape of each data input, or None where not even the rank is known."""


def read_nodes(model: str | PathLike[str], registry: Registry | None = None) -> list[ModelNode]:
    """Return the nodes of any graph file that `inspect` reads, or raise `ModelError`.

    Nodes in functions that nothing calls are left out.
    """
    found = []
    for meta in files.read(Path(model)).meta_graphs:
        for body in graphs.bodies(meta):
            if not body.is_called:
                continue
            shapes = Shapes(body, meta.graph_def, registry or default_registry())
            for node in body.nodes:
                graphs.fill_defaults(node)
                input_shapes = tuple(map(shapes.shape, graphs.split_inputs(node)[0]))
                found.append(ModelNode(node, body.function_name, input_shapes))
    return found
