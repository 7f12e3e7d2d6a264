"""Random ops, which are judged by statistics at a fixed seed."""

from typing import Any

import numpy as np
import scipy

from opdock import Array
from opdock.testing import Draw, Random, Sample, distributed
from opdock_standard.family import Family

family = Family("Random")


def seeded_shapes(draw: Draw) -> Sample:
    """A shape of rank 0 to 6, and two seeds."""
    return {"shape": draw.shape(), "seed": draw.integer(1, 10**6), "seed2": draw.integer(1, 10**6)}


def of_shape(shape: Array) -> Array:
    return np.zeros(shape)


def _uniform(**_: Any) -> Any:
    return scipy.stats.uniform()


family.add("RandomUniform", of_shape, seeded_shapes, Random(distributed(_uniform, open_above=True)))
