"""How many steps a graph without XLA writes out one by one, in place of a loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_most_steps = ContextVar("most_unrolled_steps", default=0)


@contextmanager
def unrolling(most_steps: int) -> Iterator[None]:
    """A scan traced inside has no loop if it is known to have at most this many steps."""
    token = _most_steps.set(most_steps)
    try:
        yield
    finally:
        _most_steps.reset(token)


def most_unrolled_steps() -> int:
    return _most_steps.get()
