"""Tells a kernel that the graph which it traces is meant for a converter, such as TFLite's."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_on = ContextVar("for_converters", default=False)


@contextmanager
def for_converters() -> Iterator[None]:
    """Kernels traced inside write the graph that converts best, even if it trains less well."""
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def is_for_converters() -> bool:
    return _is_on.get()
