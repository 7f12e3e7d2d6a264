"""Keeps AutoGraph out of opdock, without importing TensorFlow to say so."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


def unconverted(fn: F) -> F:
    """Mark `fn` as `tf.autograph.experimental.do_not_convert` does.

    AutoGraph would otherwise rewrite it and all that it calls, which takes seconds.
    """
    fn.__dict__["autograph_info__"] = None
    return fn
