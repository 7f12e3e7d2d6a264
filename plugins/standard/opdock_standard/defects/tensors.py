"""Defects of the CPU's kernels for layouts, gathers, scatters and variables."""

import math
from typing import Any

import numpy as np

from opdock import Example, ExpectedFailure
from opdock_standard.defects import (
    BACKWARD,
    EVERY_BACKEND,
    EVERY_CHECK,
    LOW_PRECISION,
    VALUES,
    Values,
    defect,
    examples,
    long_sums,
    only,
)
from opdock_standard.defects.reductions import most_repeats

TENSOR_SCATTERS = (
    "TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin TensorScatterUpdate"
)
_RESOURCE_ND_SCATTERS = "ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterNdUpdate"
_FLOAT8 = "float8_e5m2 float8_e4m3fn"


def nd_scatters(shape: list[int], arguments: Values, **rest: Any) -> list[Example]:
    """The same scatter into zeros of this shape, by ScatterNd and each TensorScatter op."""
    return [
        *examples("ScatterNd", {"shape": shape, **arguments}, **rest),
        *examples(TENSOR_SCATTERS, {"tensor": np.zeros(shape), **arguments}, **rest),
    ]


def drops_the_policy(ops: str, arguments: Values, **facts: Any) -> ExpectedFailure:
    """`arguments` are those of the example, but for its indices."""
    policy = {"bad_indices_policy": "IGNORE"}
    return defect(
        ops,
        "The gradient drops bad_indices_policy, and so raises for an index that the op ignores.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        attrs=policy,
        failure="error",
        raises="InvalidArgumentError",
        message=r"does not index into|segment_ids\[.*is out of range",
        examples=[Example({**arguments, "indices": [[5]], **policy}, check="gradients.output")],
        **facts,
    )


def _repeats_of_an_index(_: Values, inputs: Values) -> int:
    indices = inputs["indices"]
    if "resource" in inputs:
        return most_repeats(indices.ravel())
    return most_repeats(indices.reshape(math.prod(indices.shape[:-1]), indices.shape[-1]))


def _has_an_empty_input(_: Values, inputs: Values) -> bool:
    return any(array.size == 0 for array in inputs.values())


def _has_other_batch_axes(attrs: Values, inputs: Values) -> bool:
    batch = slice(attrs["batch_dims"])
    return bool(inputs["resource"].shape[batch] != inputs["indices"].shape[batch])


_NOTHING_TO_MIRROR = {"input": [], "paddings": [[0, 0]], "mode": "SYMMETRIC"}

_LAYOUT = [
    defect(
        "Tile",
        "The kernel is registered for this dtype, and refuses it.",
        checks=EVERY_CHECK,
        dtypes="uint16 float8_* q*",
        failure="error",
        raises="UnimplementedError",
        message="The input data type is not supported",
        examples=examples("", {"input": [1], "multiples": [2]}, f"uint16 {_FLOAT8} qint8"),
    ),
    defect(
        "TensorStridedSliceUpdate",
        "The kernel is registered for this dtype, and refuses it.",
        checks=EVERY_CHECK,
        dtypes="float8_* q*",
        failure="error",
        raises="InvalidArgumentError",
        message="Unsupported data type",
        examples=examples(
            "",
            {"input": [1], "begin": [0], "end": [1], "strides": [1], "value": [2]},
            f"{_FLOAT8} qint8",
        ),
    ),
    defect(
        "ConjugateTranspose",
        "A scalar or a vector of strings aborts the process.",
        checks=EVERY_CHECK,
        dtypes="string",
        failure="crash",
        when=lambda _, inputs: inputs["x"].ndim <= 1,
        examples=[Example({"x": ["a", "b"], "perm": [0]}, dtype="string")],
    ),
    defect(
        "SplitV",
        "With one output, the size -1 is refused.",
        checks=EVERY_CHECK,
        attrs={"num_split": 1},
        failure="error",
        raises="InvalidArgumentError",
        message="output size: -1",
        examples=[Example({"value": [1.0], "size_splits": [-1], "split_dim": 0, "num_split": 1})],
    ),
    defect(
        "SplitV",
        "The length of the axis is truncated to int8, which gives wrong sizes or an error.",
        checks=VALUES,
        attrs={"Tlen": "int8"},
        failure="shape error",
        raises="InvalidArgumentError",
        when=lambda _, inputs: inputs["value"].shape[inputs["split_dim"]] > 127,
        examples=[
            Example(
                {
                    "value": np.zeros(256),
                    "size_splits": [-1, 0],
                    "split_dim": 0,
                    "num_split": 2,
                    "Tlen": "int8",
                }
            )
        ],
    ),
    defect(
        "SplitV",
        "With constant sizes, its shape function takes an axis that is no constant for the last.",
        checks="modes.constants",
        backend=EVERY_BACKEND,
        failure="error",
        raises="ValueError",
        message="Split size at index|can't split axis of size",
        when=lambda _, inputs: inputs["split_dim"] not in (-1, inputs["value"].ndim - 1),
        examples=[
            Example(
                {"value": [[1.0], [2.0]], "size_splits": [1, 1], "split_dim": 0, "num_split": 2},
                check="modes.constants",
            )
        ],
    ),
    defect(
        "ConjugateTranspose",
        "If a constant order moves no axis, Grappler makes it a Conj, which refuses real numbers.",
        checks="modes.constants",
        backend=EVERY_BACKEND,
        failure="error",
        raises="InvalidArgumentError",
        message="RemoveIdentityTranspose",
        when=lambda _, inputs: (inputs["perm"] == np.arange(inputs["x"].ndim)).all(),
        examples=[Example({"x": [[1.0, 2.0]], "perm": [0, 1]}, check="modes.constants")],
    ),
    defect(
        "OnesLike",
        "Grappler folds it into zeros, since it cannot write a constant of this dtype.",
        checks="modes.*",
        dtypes="uint32 uint64",
        backend=EVERY_BACKEND,
        failure="value",
        max_error=only(lambda symptom: symptom.got == 0),
        examples=examples("", {"x": [5]}, "uint32 uint64", check="modes.constants"),
    ),
    defect(
        "GatherV2",
        "Where the axis is no constant, the shape function gives a negative batch_dims too many "
        "axes.",
        checks="modes.function",
        backend=EVERY_BACKEND,
        failure="shape",
        when=lambda attrs, _: attrs["batch_dims"] < 0,
        examples=[
            Example(
                {"params": [[1]], "indices": [[0]], "axis": 1, "batch_dims": -1},
                check="modes.function",
            )
        ],
    ),
    defect(
        "Roll",
        "tf.vectorized_map adds 1 to a negative axis too, and so rolls another axis or the batch.",
        checks="modes.vectorized",
        backend=EVERY_BACKEND,
        failure="value",
        max_error=math.inf,
        when=lambda _, inputs: (inputs["axis"] < 0).any(),
        examples=[Example({"input": [1], "shift": 1, "axis": -1}, check="modes.vectorized")],
    ),
    defect(
        "PadV2",
        "The constant has no gradient.",
        checks="gradients.*",
        backend=EVERY_BACKEND,
        failure="value",
        tensor="gradient.constant_values",
        max_error=only(lambda symptom: symptom.got == 0),
        examples=[
            Example(
                {"input": [1.0], "paddings": [[1, 1]], "constant_values": 5.0},
                check="gradients.output",
            )
        ],
    ),
    defect(
        "MirrorPad",
        "An empty axis is refused in the mode REFLECT, even with no padding.",
        checks="shapes.empty gradients.empty",
        attrs={"mode": "REFLECT"},
        failure="error",
        raises="InvalidArgumentError",
        message=r"0 (was )?not less than 0",
        when=_has_an_empty_input,
        examples=[
            Example({"input": [], "paddings": [[0, 0]], "mode": "REFLECT"}, check="shapes.empty")
        ],
    ),
    *(
        defect(
            op,
            f"{subject} refuses an empty axis in either mode, even with no padding.",
            checks=checks,
            failure="error",
            raises="InvalidArgumentError",
            message=r"0 (was )?not less than 0",
            when=_has_an_empty_input,
            examples=[Example(_NOTHING_TO_MIRROR, check=checks.split()[0])],
        )
        for op, subject, checks in [
            ("MirrorPadGrad", "It", "shapes.empty gradients.empty"),
            ("MirrorPad", "Its gradient calls MirrorPadGrad, which", "gradients.empty"),
        ]
    ),
    defect(
        "SpaceToBatchND BatchToSpaceND",
        "The shape function refuses a block_shape whose length is unknown.",
        checks="modes.*",
        backend=EVERY_BACKEND,
        failure="error",
        raises="ValueError",
        message="block_shape must have known size",
        examples=[
            Example(
                {"input": [[1.0]], "block_shape": [1], margins: [[0, 0]]},
                op=op,
                check="modes.function",
            )
            for op, margins in [("SpaceToBatchND", "paddings"), ("BatchToSpaceND", "crops")]
        ],
    ),
]

_EMPTY_ROW = {"indices": [[0]], "updates": [[]]}
_ONE_PLACE = {"indices": np.zeros((3000, 1), int), "updates": np.ones(3000)}
_TARGETS: list[tuple[str, Values]] = [
    ("ScatterNd", {"shape": [1]}),
    ("TensorScatterAdd TensorScatterSub", {"tensor": [0]}),
    ("ResourceScatterNdAdd ResourceScatterNdSub", {"ref": [0]}),
    (
        "ResourceScatterAdd ResourceScatterSub",
        {"resource": [0], "indices": np.zeros(3000, int)},
    ),
]

_GATHERS_AND_SCATTERS = [
    defect(
        f"GatherNd ResourceGatherNd ScatterNd {TENSOR_SCATTERS} {_RESOURCE_ND_SCATTERS}",
        "Empty slices are refused, where Gather takes them.",
        checks="shapes.empty gradients.empty",
        failure="error",
        raises="InvalidArgumentError",
        message="Requested more than 0 entries, but params is empty|specified for empty output",
        examples=[
            *examples("GatherNd", {"params": [[]], "indices": [[0]]}, check="shapes.empty"),
            *examples(
                "ResourceGatherNd", {"resource": [[]], "indices": [[0]]}, check="shapes.empty"
            ),
            *nd_scatters([1, 0], _EMPTY_ROW, check="shapes.empty"),
            *examples(_RESOURCE_ND_SCATTERS, {"ref": [[]], **_EMPTY_ROW}, check="shapes.empty"),
        ],
    ),
    defect(
        "GatherNd",
        "More than 32,767 int16 indices abort the process.",
        checks=VALUES,
        attrs={"Tindices": "int16"},
        failure="crash",
        when=lambda _, inputs: math.prod(inputs["indices"].shape[:-1]) > 32767,
        examples=[
            Example({"params": [1.0], "indices": np.zeros((65537, 1), int), "Tindices": "int16"})
        ],
    ),
    defect(
        "GatherNd",
        "With int16 indices it refuses more than 32,767 elements, even if every axis is shorter.",
        checks=VALUES,
        attrs={"Tindices": "int16"},
        failure="error",
        raises="InvalidArgumentError",
        message="too large for int16 indexing",
        when=lambda _, inputs: inputs["params"].size > 32767,
        examples=[Example({"params": np.zeros((2, 16384)), "indices": [[0]], "Tindices": "int16"})],
    ),
    defect(
        "ScatterNd TensorScatterAdd TensorScatterSub ResourceScatterAdd ResourceScatterSub "
        "ResourceScatterNdAdd ResourceScatterNdSub",
        "Updates with one index are summed in 16 bits, so a long sum stalls.",
        checks=f"{VALUES} state.steps",
        dtypes=LOW_PRECISION,
        **long_sums(_repeats_of_an_index),
        examples=[
            example
            for ops, target in _TARGETS
            for example in examples(ops, {**_ONE_PLACE, **target}, LOW_PRECISION)
        ],
    ),
    drops_the_policy("ScatterNd", {"shape": [1], "updates": [1.0]}),
    drops_the_policy(
        "TensorScatterAdd TensorScatterSub TensorScatterUpdate", {"tensor": [0], "updates": [1.0]}
    ),
    drops_the_policy("GatherNd", {"params": [1.0]}),
    defect(
        "GatherNd ResourceGatherNd",
        "The gradient raises for a single row of coordinates, and for rows of no coordinates.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        failure="error",
        raises="InvalidArgumentError ValueError",
        when=lambda _, inputs: inputs["indices"].ndim == 1 or inputs["indices"].shape[-1] == 0,
        examples=[
            Example({source: np.ones((2, 3)), "indices": [0]}, op=op, check="gradients.output")
            for op, source in [("GatherNd", "params"), ("ResourceGatherNd", "resource")]
        ],
    ),
    defect(
        "SparseToDense",
        "The gradient assumes a matrix of indices and a vector of values.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        failure="shape error",
        tensor="gradient.sparse_values",
        raises="InvalidArgumentError ValueError",
        when=lambda _, inputs: (
            inputs["sparse_indices"].ndim < 2 or inputs["sparse_values"].ndim == 0
        ),
        examples=[
            Example(
                {
                    "sparse_indices": [[0], [1]],
                    "output_shape": [2],
                    "sparse_values": 1.0,
                    "default_value": 0.0,
                },
                check="gradients.dense",
            )
        ],
    ),
    defect(
        "ResourceGather",
        "The gradient ignores batch_dims. It raises, or goes to the wrong row.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        failure="value error",
        tensor="gradient.resource",
        max_error=math.inf,
        raises="InvalidArgumentError ValueError",
        when=lambda attrs, _: attrs["batch_dims"] > 0,
        examples=[
            Example(
                {"resource": [[1.0], [1.0]], "indices": [0, 0], "batch_dims": 1},
                check="gradients.output",
            )
        ],
    ),
]

_MISTAKEN_INPUTS = [
    defect(
        "ResourceGather",
        "Batch axes that differ between the variable and the indices abort the process.",
        checks="inputs.raw",
        failure="crash accepted",
        when=_has_other_batch_axes,
        examples=[
            Example(
                {"resource": [[1.0], [1.0]], "indices": [0, 0, 0], "batch_dims": 1},
                check="inputs.raw",
            )
        ],
    ),
    defect(
        "ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub ResourceScatterMul "
        "ResourceScatterDiv ResourceScatterMax ResourceScatterMin",
        "The shape of the updates is not compared with that of the variable's rows.",
        checks="inputs.raw",
        failure="accepted crash",
        when=lambda _, inputs: (
            inputs["updates"].shape
            not in ((), inputs["indices"].shape + inputs["resource"].shape[1:])
        ),
        examples=[
            Example(
                {"resource": [[1.0], [1.0]], "indices": [0], "updates": [[1.0, 2.0]]},
                check="inputs.raw",
            )
        ],
    ),
    defect(
        "ResourceScatterUpdate",
        "It copies updates that are too long past the variable's rows. That call or a later one "
        "then crashes.",
        checks="inputs.raw",
        failure="crash",
        examples=[
            Example(
                {"resource": [[0.0]], "indices": [0], "updates": np.zeros((1, 10**7), "float32")},
                check="inputs.raw",
            )
        ],
        strict=False,  # It depends on what lies past the variable.
    ),
    defect(
        _RESOURCE_ND_SCATTERS,
        "It takes a vector of indices for a column, which its shape function refuses.",
        checks="inputs.raw",
        failure="accepted",
        when=lambda _, inputs: inputs["indices"].ndim == 1,
        examples=[
            Example({"ref": [[0.0]], "indices": [0], "updates": [[1.0]]}, check="inputs.raw")
        ],
    ),
    defect(
        "RngReadAndSkip",
        "It copies a state of more than three elements past its output. That call or a later one "
        "then crashes.",
        checks="inputs.raw",
        failure="crash",
        examples=[
            Example(
                {"resource": np.zeros(10**6, "int64"), "alg": 1, "delta": 1},
                dtype="int64",
                check="inputs.raw",
            )
        ],
        strict=False,  # It depends on what lies past the output.
    ),
]

DEFECTS = [*_LAYOUT, *_GATHERS_AND_SCATTERS, *_MISTAKEN_INPUTS]
