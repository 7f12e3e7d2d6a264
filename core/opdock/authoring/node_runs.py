"""Lets a kernel behind a bridged node keep state as TensorFlow's own kernels do: by node."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_run_index: ContextVar[int | None] = ContextVar("node_run_index", default=None)


def node_run_index() -> int | None:
    """How often the bridged node that is running has run before, or None outside such a node.

    A new Session counts from 0 again. So a seeded random kernel that derives its numbers from
    this repeats there, which it would not with the state of an eager random op.
    """
    return _run_index.get()


@contextmanager
def running_node(run_index: int) -> Iterator[None]:
    token = _run_index.set(run_index)
    try:
        yield
    finally:
        _run_index.reset(token)
