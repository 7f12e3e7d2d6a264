"""Lets a graph that stays in this process hold fused kernels by default."""

from contextlib import AbstractContextManager


def unsaved_graph() -> AbstractContextManager[None]:
    """Promise that the graph being traced is never saved, nor sent to another process.

    Builders that are called inside then get a fused kernel wherever an eager call would.
    """
    from opdock.runtime import acceleration  # Deferred: this import loads TensorFlow.

    return acceleration.unsaved_graph()
