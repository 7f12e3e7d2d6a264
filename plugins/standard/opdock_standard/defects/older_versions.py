"""Defects that TensorFlow 2.20 has and 2.22 does not. None is strict, as 2.21 was not tried."""

import functools

import numpy as np

from opdock_standard.defects import EVERY_BACKEND, GRADIENTS, VALUES, Defects
from opdock_standard.defects.elementwise import where
from opdock_standard.defects.tensors import ND_SCATTERS

defects = Defects()
add = functools.partial(defects.add, tensorflow="<2.22")

add(
    "Round",
    "It turns every integer into 0.",
    dtypes=["int32", "int64"],
    sometimes=VALUES,
    message="is 0, expected",
)
add(
    "Erfinv",
    "It loses the digits of a small argument, by adding 1 to it.",
    dtypes=["float32"],
    sometimes=VALUES,
    when=where("x", lambda x: abs(x) < 0.125),
)
add(
    "AsString",
    "With a width, it drops all that follows a NUL character.",
    dtypes=["string"],
    sometimes=VALUES,
    when=lambda _, inputs: b"\0" in inputs["input"].item(),
)
add(
    "SegmentMax SegmentMin UnsortedSegmentMax UnsortedSegmentMin",
    "It drops a NaN that a number follows.",
    sometimes=["values.special"],
    message="expected nan",
)
add(
    "CumulativeLogsumexp",
    "It gives NaN for the sum of two infinities.",
    sometimes=["values.special"],
    message="is nan, expected inf",
)
add(
    "DynamicStitch",
    "A slice that a later one overwrites still gets a gradient.",
    sometimes=GRADIENTS,
    when=lambda _, inputs: (
        np.bincount(np.concatenate(inputs["indices"], axis=None)).max(initial=0) > 1
    ),
    message="the gradient of data",
    backend=EVERY_BACKEND,
)
add(
    "MatrixDeterminant",
    "Its gradient has the formula for real numbers, which is wrong for complex ones.",
    dtypes=["complex*"],
    sometimes=GRADIENTS,
    message="part of the gradient",
    backend=EVERY_BACKEND,
)
add(
    ND_SCATTERS,
    "Updates with too few axes abort the process.",
    sometimes=["inputs.raw"],
    when=lambda _, inputs: inputs["updates"].ndim < inputs["indices"].ndim - 1,
)
