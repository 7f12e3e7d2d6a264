"""One switch for the XLA compilation that kernels do on their own."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from opdock.declaration.autograph import unconverted

P = ParamSpec("P")
R = TypeVar("R")

_allowed = ContextVar("xla_allowed", default=True)


def compiled(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn` compiled by XLA, except inside `without_xla`, where it is called as it is."""

    @functools.cache
    def function() -> Callable[P, R]:
        import tensorflow as tf

        made: Callable[P, R] = tf.function(fn, jit_compile=True, autograph=False)
        return made

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return (function() if _allowed.get() else fn)(*args, **kwargs)

    return unconverted(run)


@contextmanager
def without_xla() -> Iterator[None]:
    """Kernels called or traced inside compile nothing, so their graph needs no XLA."""
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


def xla_allowed() -> bool:
    """False inside `without_xla`. A gradient traced later must remember its forward's answer."""
    return _allowed.get()
