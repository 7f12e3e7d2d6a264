"""The part of `opdock.extend` that reads models. It loads TensorFlow."""

from opdock.models.graph.graphs import producer
from opdock.models.options import checked_shapes
from opdock.models.sample_run import NodeCall, node_calls
from opdock.models.storage.keras_files import is_keras_file
from opdock.models.whole.exporting import as_function, export, specs_of
from opdock.models.whole.frozen import FrozenGraph, PlainSession, as_array
from opdock.models.whole.loading import LoadedModel, frozen_function, load_model
from opdock.models.whole.nodes import OLD_CONTROL_FLOW
from opdock.models.whole.pieces import Cutter
from opdock.models.whole.widening import widened

__all__ = [
    "OLD_CONTROL_FLOW",
    "Cutter",
    "FrozenGraph",
    "LoadedModel",
    "NodeCall",
    "PlainSession",
    "as_array",
    "as_function",
    "checked_shapes",
    "export",
    "frozen_function",
    "is_keras_file",
    "load_model",
    "node_calls",
    "producer",
    "specs_of",
    "widened",
]
