"""Defects of the CPU's kernels for sparse and ragged tensors."""

import math

import numpy as np

from opdock import Example
from opdock.testing import epsilon
from opdock_standard.defects import (
    EVERY_BACKEND,
    EVERY_CHECK,
    VALUES,
    Values,
    defect,
    long_sums,
    off_by_at_most,
)

_NO_INDICES: Values = {"indices": [], "segment_ids": []}
_ONE_LONG_ROW = {
    "a_indices": np.argwhere(np.ones([1, 5000])),
    "a_values": np.ones(5000),
    "a_shape": [1, 5000],
    "b": np.ones([5000, 1]),
}
_PADDING = {"shape": -1, "row_partition_types": ["ROW_SPLITS"]}


def _entries_in_a_row(attrs: Values, inputs: Values) -> int:
    return int(np.bincount(inputs["a_indices"][:, int(attrs["adjoint_a"])]).max(initial=0))


def _drift(attrs: Values, inputs: Values) -> float:
    """Each step of the longest range may cost one rounding."""
    starts, limits, deltas = (inputs[name].astype(float) for name in ("starts", "limits", "deltas"))
    sizes = np.fmax(np.abs(starts), np.abs(limits))
    return float(np.max((limits - starts) / deltas * sizes) * epsilon(attrs["T"]) / 2)


def _has_a_default_of_fewer_axes(_: Values, inputs: Values) -> bool:
    return bool(0 < inputs["default_value"].ndim < inputs["values"].ndim - 1)


def _has_splits_of_another_rank(_: Values, inputs: Values) -> bool:
    given = inputs.get("rt_nested_splits") or inputs["row_partition_tensors"]
    return bool(given[-1].ndim != 1)


def _has_another_ragged_rank(attrs: Values, inputs: Values) -> bool:
    right = inputs["indices"].ndim + len(inputs["params_nested_splits"]) - 1
    return bool(attrs["OUTPUT_RAGGED_RANK"] != right)


DEFECTS = [
    defect(
        "SparseTensorDenseMatMul",
        "The kernel sums in 16 bits, so a long sum stalls.",
        checks=VALUES,
        dtypes="bfloat16",
        **long_sums(_entries_in_a_row),
        examples=[Example(_ONE_LONG_ROW, dtype="bfloat16")],
    ),
    defect(
        "SparseSegmentSumGrad SparseSegmentMeanGrad SparseSegmentSqrtNGrad",
        "With no indices, the result is uninitialised memory.",
        checks=VALUES,
        when=lambda _, inputs: inputs["indices"].size == 0,
        failure="value nan infinity",
        max_error=math.inf,
        examples=[Example({"grad": [1], **_NO_INDICES, "output_dim0": 99}, check="shapes.empty")],
        strict=False,  # The memory may hold zeros.
    ),
    defect(
        "SparseSegmentSumGrad SparseSegmentMeanGrad SparseSegmentSqrtNGrad",
        "tf.vectorized_map takes the last segment id for the last row of grad, and so mixes up "
        "the batch where grad has more rows.",
        checks="modes.vectorized",
        backend=EVERY_BACKEND,
        when=lambda _, inputs: len(inputs["grad"]) > inputs["segment_ids"].max(initial=-1) + 1,
        failure="value",
        max_error=math.inf,
        examples=[
            Example(
                {"grad": [1, 3], "indices": [0], "segment_ids": [0], "output_dim0": 1},
                check="modes.vectorized",
            )
        ],
    ),
    defect(
        "SparseSegmentSumWithNumSegments",
        "With no indices, its gradient is uninitialised memory.",
        checks="gradients.empty",
        when=lambda _, inputs: inputs["indices"].size == 0,
        failure="value nan infinity",
        tensor="gradient.data",
        max_error=math.inf,
        examples=[
            Example(
                {"data": np.ones(99), **_NO_INDICES, "num_segments": 1}, check="gradients.empty"
            )
        ],
        strict=False,  # The memory may hold zeros.
    ),
    defect(
        "RaggedTensorToTensor",
        "It lines the default's axes up from the left, and so refuses a default that broadcasts.",
        checks=EVERY_CHECK,
        backend=EVERY_BACKEND,
        when=_has_a_default_of_fewer_axes,
        failure="error",
        raises="InvalidArgumentError ValueError",
        message=r"default_value.shape\[-1\] = \d+ but",
        examples=[
            Example(
                {
                    **_PADDING,
                    "values": [[[1, 2]]],
                    "default_value": [5, 6],
                    "row_partition_tensors": [[0, 1]],
                }
            )
        ],
    ),
    defect(
        "RaggedTensorToTensor",
        "The shape function takes the shape -1 only as a constant.",
        checks="modes.* placement.graph",
        backend=EVERY_BACKEND,
        when=lambda _, inputs: inputs["shape"].ndim == 0,
        failure="error",
        raises="ValueError",
        message="Received a shape scalar with unknown static value",
        examples=[
            Example(
                {**_PADDING, "values": [1], "default_value": 0, "row_partition_tensors": [[0, 1]]},
                check="modes.function",
            )
        ],
    ),
    defect(
        "RaggedRange",
        "It adds the step again and again, so the values drift.",
        checks=VALUES,
        dtypes="float32 float64",
        failure="value",
        tensor="rt_dense_values",
        max_error=off_by_at_most(_drift),
        examples=[Example({"starts": 0, "limits": 10.05, "deltas": 0.1})],
    ),
    # Mistaken inputs.
    defect(
        "RaggedTensorToTensor RaggedTensorToSparse",
        "The kernel takes splits of any rank.",
        checks="inputs.raw",
        when=_has_splits_of_another_rank,
        failure="accepted",
        examples=[
            Example(
                {
                    **_PADDING,
                    "values": [1],
                    "default_value": 0,
                    "row_partition_tensors": [[[0], [1]]],
                },
                op="RaggedTensorToTensor",
                check="inputs.raw",
            ),
            Example(
                {"rt_nested_splits": [[[0], [1]]], "rt_dense_values": [1]},
                op="RaggedTensorToSparse",
                check="inputs.raw",
            ),
        ],
    ),
    defect(
        "RaggedTensorToTensor",
        "It checks the default's axes from the left and broadcasts them from the right, and aborts "
        "if they fit only in the first way.",
        checks="inputs.raw",
        when=_has_a_default_of_fewer_axes,
        failure="crash",
        examples=[
            Example(
                {
                    **_PADDING,
                    "values": np.ones([1, 2, 3, 1]),
                    "default_value": [[5, 6, 7]],
                    "row_partition_tensors": [[0, 1]],
                },
                check="inputs.raw",
            )
        ],
    ),
    defect(
        "RaggedGather",
        "The process dies if the rank of the indices does not fit OUTPUT_RAGGED_RANK.",
        checks="inputs.raw",
        when=_has_another_ragged_rank,
        failure="crash accepted",
        examples=[
            Example(
                {
                    "params_nested_splits": [[0, 1]],
                    "params_dense_values": [1],
                    "indices": [[0]],
                    "OUTPUT_RAGGED_RANK": 1,
                },
                check="inputs.raw",
            )
        ],
    ),
]
