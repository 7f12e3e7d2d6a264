"""Keeps a caller's `tf.function` from rewriting our source, which takes seconds."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import tensorflow as tf

P = ParamSpec("P")
R = TypeVar("R")


def no_autograph(function: Callable[P, R]) -> Callable[P, R]:
    """`function` and all that it calls are traced as they are written."""
    return cast(Callable[P, R], tf.autograph.experimental.do_not_convert(function))
