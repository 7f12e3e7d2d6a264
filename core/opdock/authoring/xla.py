"""One switch for the XLA compilation that kernels do on their own."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from opdock.declaration.autograph import unconverted

P = ParamSpec("P")
R = TypeVar("R")

_allowed = ContextVar("xla_allowed", default=True)
_has_lost_its_threads = False


def compiled(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn` compiled by XLA, or called as it is where `xla_allowed` is false."""

    @functools.cache
    def function() -> Callable[P, R]:
        import tensorflow as tf

        made: Callable[P, R] = tf.function(fn, jit_compile=True, autograph=False)
        return made

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return (function() if xla_allowed() else fn)(*args, **kwargs)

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
    """Whether a kernel may compile with XLA here.

    It may not inside `without_xla`, on a device that has no XLA compiler, under
    `enable_check_numerics`, or in a process that was forked after TensorFlow had started.
    A gradient that is traced later must remember the answer that its forward pass got.
    """
    if _has_lost_its_threads or not _allowed.get():
        return False

    from opdock.runtime import compiler  # Deferred: this import loads TensorFlow.

    return compiler.can_compile()


def is_inside_without_xla() -> bool:
    return not _allowed.get()


def _after_fork() -> None:
    """A child has none of the threads of TensorFlow's runtime, so any function would hang."""
    global _has_lost_its_threads
    if hasattr(sys.modules.get("tensorflow"), "function"):  # It has been imported, and in full.
        from opdock.runtime import _tf_private

        _has_lost_its_threads = _tf_private.has_runtime_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
