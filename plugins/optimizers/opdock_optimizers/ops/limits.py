"""What TensorFlow's kernels refuse besides shapes and indices. Each has only some of these."""

import math

from opdock import Invocation


def rate_is_positive(call: Invocation) -> None:
    """lr is above 0. It may be 0 with multiply_linear_by_lr."""
    lr = call.value("lr")
    if call.attrs.get("multiply_linear_by_lr"):
        call.require(lr >= 0, "lr is {}, expected at least 0", lr)
    else:
        call.require(lr > 0, "lr is {}, expected more than 0", lr)


def penalties_are_not_negative(call: Invocation) -> None:
    """No regularization strength is below 0."""
    for name in ("l1", "l2", "l2_shrinkage"):
        if name in call.schema.input_args:
            strength = call.value(name)
            call.require(strength >= 0, f"{name} is {{}}, expected at least 0", strength)


def rows_are_not_empty(call: Invocation) -> None:
    """A row has at least one element."""
    width = math.prod((call.shape("var") or ())[1:])
    call.require(width >= 1, "var has rows of {} elements, expected at least 1", width)


def rate_does_not_grow(call: Invocation) -> None:
    """lr_power is at most 0."""
    lr_power = call.value("lr_power")
    call.require(lr_power <= 0, "lr_power is {}, expected at most 0", lr_power)
