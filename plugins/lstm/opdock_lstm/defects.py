"""What TensorFlow's own kernels and gradients get wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdock import Defect, Example, ExpectedFailure, Invocation, Symptom

_ONE_UNIT = {"time": 1, "batch": 1, "features": 1, "units": 1}
_NO_BATCH = {**_ONE_UNIT, "batch": 0}
_GATES = ("i", "f", "o", "ci", "co")
_STATES = ("gradients.cs", "gradients.h")
_ANY_NUMBER = "value nan infinity"


def _clamps(call: Invocation) -> bool:
    return bool(call.attrs["cell_clip"] > 0)


def _has_empty_batch(call: Invocation) -> bool:
    shape = call.shape("cs_prev")
    return shape is not None and isinstance(shape[0], int) and shape[0] == 0


def _rounding_of_each_term(symptom: Symptom) -> float:
    """A term adds at most half a unit in the last place, and the tolerance is four units."""
    steps_and_batch = math.prod(symptom.inputs["x"].shape[:-1])
    terms = max(*symptom.inputs["w"].shape, steps_and_batch)
    return symptom.tolerance * (2 + terms / 8)


# TensorFlow's gradients are written in Python, so their defects are the same on every backend.
_NO_GRADIENT = Defect(
    "TensorFlow registers no gradient for this op",
    kind="gradient",
    checks=["gradients.*"],
    failure="no_gradient",
    examples=[Example(check="gradients.h", sizes=_ONE_UNIT)],
)
_GATES_DROPPED = Defect(
    "its gradient discards what reaches i, f, o, ci and co",
    kind="gradient",
    checks=[f"gradients.{name}" for name in (*_GATES, "sizes", "empty", "threads")],
    failure="value",
    tensor="gradient.*",
    max_error=math.inf,
    examples=[Example({"seq_len_max": 1}, check="gradients.i", sizes=_ONE_UNIT)],
)
_WRONG_ORDER = Defect(
    "its gradient runs BlockLSTMGrad, which has its gates in another order",
    kind="gradient",
    backward="BlockLSTMGrad",
    checks=_STATES,
    failure="value",
    tensor="gradient.*",
    max_error=math.inf,
    examples=[Example({"seq_len_max": 1}, check="gradients.h", sizes=_ONE_UNIT)],
)
_EMPTY_GRADIENT = Defect(
    "with a batch of size 0, the gradient of w is uninitialised memory",
    kind="gradient",
    backends=["cpu"],
    when=_has_empty_batch,
    checks=["gradients.empty"],
    failure=_ANY_NUMBER,
    tensor="gradient.w",
    max_error=math.inf,
    examples=[Example({"seq_len_max": 1}, check="gradients.empty", sizes=_NO_BATCH)],
    strict=False,  # That memory may hold zeros.
)


def _clamp_ignored(backward: str, checks: Sequence[str] = ()) -> Defect:
    clamped = {"seq_len_max": 1, "cs_prev": [[50.0]], "cell_clip": 3.0}
    return Defect(
        "its gradient takes the cell_clip clamp for the identity",
        kind="gradient",
        when=_clamps,
        backward=backward,
        checks=checks,
        failure="value",
        tensor="gradient.*",
        max_error=math.inf,
        examples=[Example(clamped, check="gradients.cs", sizes=_ONE_UNIT)] if checks else [],
    )


_EMPTY_BATCH_REFUSED = Defect(
    "it refuses a batch of size 0",
    kind="error",
    backends=["cpu"],
    when=_has_empty_batch,
    checks=["shapes.empty", "gradients.empty"],
    failure="error",
    raises="InvalidArgumentError",
    examples=[Example(check="shapes.empty", sizes=_NO_BATCH)],
)
_UNINITIALISED = Defect(
    "with a batch of size 0, w_grad is uninitialised memory",
    backends=["cpu"],
    when=_has_empty_batch,
    checks=["shapes.empty"],
    failure=_ANY_NUMBER,
    tensor="w_grad",
    max_error=math.inf,
    examples=[Example({"seq_len_max": 1}, check="shapes.empty", sizes=_NO_BATCH)],
    strict=False,  # That memory may hold zeros.
)
_PEEPHOLES_TWICE = Defect(
    "it adds the peephole terms to cs_prev_grad twice",
    backends=["gpu"],
    attrs={"use_peephole": True},
    checks=["values*", "modes.*"],
    failure="value",
    # Over several steps, the wrong cs_prev_grad reaches every other gradient.
    max_error=math.inf,
    examples=[Example({"use_peephole": True}, sizes=_ONE_UNIT)],
    evidence="read",
)
_PEEPHOLES_CLEARED = Defect(
    "in a graph it clears a peephole weight that nothing else reads, before it has used it",
    backends=["cpu"],
    attrs={"use_peephole": True},
    checks=["modes.vectorized"],
    failure="value",
    max_error=math.inf,  # A whole term is lost.
    examples=[Example({"use_peephole": True}, check="modes.vectorized", sizes=_ONE_UNIT)],
)


def _half_precision(example: Example) -> Defect:
    return Defect(
        "it rounds every intermediate value to float16, so the error grows with the sizes",
        backends=["cpu"],
        dtypes=["float16"],
        checks=["values*", "modes.*"],
        failure="value",
        max_error=_rounding_of_each_term,
        examples=[example],
        strict=False,  # How much is lost depends on the order of the sum, and so on the CPU.
    )


_LONG_SUM = {"x": np.full((1, 4096), 0.001), "w": np.ones((4097, 4)) / 4}
_WIDE = {**_ONE_UNIT, "features": 4096}
_HALF_CELL = _half_precision(Example(_LONG_SUM, dtype="float16", sizes=_WIDE))
_HALF_SEQUENCE = _half_precision(
    Example({**_LONG_SUM, "x": [_LONG_SUM["x"]], "seq_len_max": 1}, dtype="float16", sizes=_WIDE)
)
_HALF_BACKWARD = _half_precision(Example(dtype="float16", sizes={**_ONE_UNIT, "batch": 4099}))

_OF_FORWARD = [_GATES_DROPPED, _EMPTY_GRADIENT, _HALF_SEQUENCE]
_OF_BACKWARD = [_UNINITIALISED, _PEEPHOLES_TWICE, _HALF_BACKWARD]

OF_NATIVE: Mapping[str, Sequence[Defect]] = {
    "LSTMBlockCell": [
        _NO_GRADIENT,
        _clamp_ignored("LSTMBlockCellGrad"),
        _EMPTY_BATCH_REFUSED,
        _HALF_CELL,
    ],
    "BlockLSTM": [*_OF_FORWARD, _clamp_ignored("BlockLSTMGrad", _STATES)],
    "BlockLSTMV2": [_WRONG_ORDER, *_OF_FORWARD, _clamp_ignored("BlockLSTMGradV2")],
    "LSTMBlockCellGrad": [_PEEPHOLES_TWICE, _PEEPHOLES_CLEARED, _HALF_BACKWARD],
    "BlockLSTMGrad": _OF_BACKWARD,
    "BlockLSTMGradV2": _OF_BACKWARD,
    "GRUBlockCell": [_NO_GRADIENT],
}


def _unchecked(
    ops: str, reason: str, failure: str, example: Example, **limits: Any
) -> ExpectedFailure:
    """A builder refuses the calls that have such a defect, so it changes no default."""
    return ExpectedFailure(
        ops,
        "native",
        "inputs.raw",
        reason,
        backend="cpu",
        failure=failure,
        examples=[example],
        **limits,
    )


def _mistaken(**inputs: Any) -> Example:
    return Example(inputs, check="inputs.raw", sizes={**_ONE_UNIT, "time": 2})


UNCHECKED_INPUTS = [
    _unchecked(
        "LSTMBlockCell LSTMBlockCellGrad",
        "An input of too low a rank aborts the process, and other wrong shapes are accepted.",
        "crash accepted",
        _mistaken(x=[1.0]),
    ),
    _unchecked(
        "BlockLSTMGrad BlockLSTMGradV2",
        "It does not check that its inputs have the same number of steps and the same batch.",
        "crash accepted",
        _mistaken(seq_len_max=1, h_grad=np.ones((3, 1, 1))),
    ),
    _unchecked(
        "BlockLSTM BlockLSTMV2",
        "Before 2.22, an input of a wrong shape aborts the process.",
        "crash accepted",
        _mistaken(x=[[1.0]]),
        tensorflow="<2.22",
        strict=False,
    ),
]
