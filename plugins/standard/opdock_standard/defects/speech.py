"""Defects of the CPU's kernels for CTC."""

import math

import numpy as np

from opdock import Example
from opdock.extend.testing import numbers
from opdock_standard.defects import GRADIENTS, VALUES, Values, defect, off_by_at_most

_ONE_LABEL = {"labels_indices": [[0, 0]], "labels_values": [0]}


def _has_a_probability_that_underflows(attrs: Values, inputs: Values) -> bool:
    logits = inputs["inputs"].astype(float)
    reach = np.ptp(logits, axis=2).max() + math.log(logits.shape[2])
    return bool(reach > -math.log(numbers.float_format(attrs["T"]).smallest_normal))


DEFECTS = [
    defect(
        "CTCLoss",
        "It takes the logarithm of a softmax, so it loses the paths through a very unlikely class.",
        checks=f"{VALUES} {GRADIENTS}",
        when=_has_a_probability_that_underflows,
        failure="value infinity nan",
        max_error=math.inf,
        examples=[Example({"inputs": [[[0, 99]]], **_ONE_LABEL, "sequence_length": [1]})],
    ),
    defect(
        "CTCLoss",
        "It adds probabilities with the precision of float32.",
        checks=VALUES,
        dtypes="float64",
        failure="value",
        # Each frame costs each direction a few roundings of a number below 1.
        max_error=off_by_at_most(lambda _, inputs: 4 * len(inputs["inputs"]) * 2.0**-23),
        examples=[
            Example(
                {"inputs": np.zeros([2, 1, 2]), **_ONE_LABEL, "sequence_length": [2]},
                dtype="float64",
            )
        ],
    ),
]
