"""The part of `opdock.extend` that reads models. It loads TensorFlow."""

from opdock.models.sample_run import NodeCall, node_calls

__all__ = ["NodeCall", "node_calls"]
