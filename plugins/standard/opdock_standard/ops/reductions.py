"""Reductions and scans."""

import numpy as np

from opdock import Array
from opdock.testing import Accumulates, masking_overflow, reduction
from opdock_standard.family import Family

family = Family("Reductions and scans")

OVERFLOW = "Results that overflow a signed integer."


def sum_(input: Array, reduction_indices: Array, *, keep_dims: bool) -> Array:
    return np.asarray(input.sum(tuple(np.ravel(reduction_indices)), keepdims=keep_dims))


family.add(
    "Sum",
    masking_overflow(sum_, "reduction_indices"),
    reduction(),
    Accumulates(),
    unspecified=OVERFLOW,
)
