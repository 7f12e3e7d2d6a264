"""The switch with which a caller turns off the XLA compilation that kernels do on their own.

Unlike the rest of this package, it does not import TensorFlow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_off = ContextVar("without_xla", default=False)


@contextmanager
def without_xla() -> Iterator[None]:
    """Kernels called or traced inside compile nothing, so their graph needs no XLA."""
    token = _is_off.set(True)
    try:
        yield
    finally:
        _is_off.reset(token)


def is_inside_without_xla() -> bool:
    return _is_off.get()
