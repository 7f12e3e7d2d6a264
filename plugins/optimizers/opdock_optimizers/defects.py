"""What TensorFlow's own kernels get wrong."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdock import Defect, Example, ExpectedFailure, Invocation, Symptom
from opdock_optimizers import checks


def _seen_on_a_cpu(defect: Defect) -> list[Defect]:
    """The defect, and the same one in the GPU kernel, whose source has the same formula."""
    return [replace(defect, backends=["cpu"]), replace(defect, backends=["gpu"], evidence="read")]


def _may_repeat_an_index(call: Invocation) -> bool:
    indices = call.known_value("indices")
    return indices is None or len(np.unique(indices)) < len(indices)


# A defect that names no backend also holds for a vendor's kernel.
_STOCK = ("cpu", "gpu")
_ZERO_OVER_ZERO = "a weight whose accum and linear are 0 becomes NaN when l2 is 0"
_FTRL_SETTINGS = {"lr": 0.25, "l1": 0, "l2": 0, "lr_power": -0.5}
_THREE_LONG_UPDATES = {"rows": 1, "count": 3, "row_0": 12_288}

_HALF_PRECISION = Defect(
    "it rounds every intermediate value to half precision, where small squares vanish",
    dtypes=["float16", "bfloat16"],
    checks=["values*", "state.steps", "modes.*"],
    failure="value",
    max_error=lambda symptom: 4 * symptom.tolerance,  # A rule rounds about a dozen times.
    examples=[
        Example(
            {"var": [1], "accum": [256], "linear": [0], "grad": [1], **_FTRL_SETTINGS},
            dtype="bfloat16",
            op="ResourceApplyFtrl",
        )
    ],
)
_HALF_SCALARS = Defect(
    "it takes its scalars in half precision, where 1e-8 can become 0, and 0.999 can become 1",
    dtypes=["float16", "bfloat16"],
)
_DENSE_FTRL = Defect(f"under XLA {_ZERO_OVER_ZERO}", backends=_STOCK)
# Whether a maximum keeps a NaN depends on the instruction set, and on the element's position.
_MAXIMUM_DROPS_NAN = _seen_on_a_cpu(
    Defect(
        "its maximum drops a NaN",
        checks=["values.special"],
        failure="finite infinity",
        tensor="var v vhat",
        examples=[
            Example({"grad": [math.nan] * 16}, check="values.special", sizes={"shape_0": 16})
        ],
        strict=False,
    )
)
_SPARSE_FTRL = _seen_on_a_cpu(
    Defect(_ZERO_OVER_ZERO, checks=[checks.UNTRAINED_WEIGHTS.id], failure="nan")
)
_STEP_ZERO = Defect(
    "rows become NaN when global_step is 0",
    backends=["cpu"],
    checks=[checks.STEP_ZERO.id],
    failure="nan",
)
_NO_COMPLEX_XLA = _seen_on_a_cpu(
    Defect(
        "XLA cannot compile it for complex numbers",
        dtypes=["complex64", "complex128"],
        checks=["modes.xla"],
        failure="error",
        examples=[Example(dtype="complex64", check="modes.xla")],
    )
)
_RACE = Defect("threads race on repeated indices", backends=_STOCK)
_RACE_SEEN = Defect(
    _RACE.reason,
    backends=["cpu"],
    when=_may_repeat_an_index,
    checks=["values.sizes", "values.long", "values.threads"],
    failure="value",
    max_error=math.inf,  # Any number of updates may be lost.
    examples=[Example({"indices": [0, 0, 0]}, check="values.threads", sizes=_THREE_LONG_UPDATES)],
    strict=False,
)
_GPU_RACE = Defect(
    "its threads update repeated indices at the same time, and lose all updates but one",
    backends=["gpu"],
    when=_may_repeat_an_index,
    checks=["values*", "state.steps", "modes.*"],
    failure="value",
    max_error=math.inf,
    examples=[Example({"indices": [0, 0]}, sizes={"rows": 1, "count": 2})],
    evidence="read",
)

_BY_OP: Mapping[str, Sequence[Defect]] = {
    "ResourceApplyAdaMax": _MAXIMUM_DROPS_NAN,
    "ResourceApplyAdamWithAmsgrad": _MAXIMUM_DROPS_NAN,
    "ResourceApplyFtrl": [_DENSE_FTRL],
    "ResourceApplyFtrlV2": [_DENSE_FTRL],
    "ResourceApplyMomentum": _NO_COMPLEX_XLA,
    "ResourceSparseApplyAdagrad": [_RACE, _RACE_SEEN],
    "ResourceSparseApplyAdagradV2": [_RACE, _RACE_SEEN],
    "ResourceSparseApplyAdagradDA": [_STEP_ZERO],
    "ResourceSparseApplyFtrl": _SPARSE_FTRL,
    "ResourceSparseApplyFtrlV2": _SPARSE_FTRL,
}


def _on_a_cpu(ops: str, check: str, reason: str, **limits: Any) -> ExpectedFailure:
    return ExpectedFailure(ops, "native", check, reason, backend="cpu", **limits)


def _has_another_shape(name: str, other: str | None) -> Callable[[Any, Any], bool]:
    return lambda _, inputs: inputs[name].shape != (inputs[other].shape if other else ())


def _nearly_cancels(attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> bool:
    m, grad, beta = (inputs[name].astype(np.float64) for name in ("m", "grad", "beta"))
    return bool((abs(beta * m + (1 - beta) * grad) <= 2**-7 * abs(beta * m)).any())


def _a_few_steps(symptom: Symptom) -> float:
    """A wrong sign changes the gain on the gradient, which is at most a few times the rate."""
    grad = symptom.inputs["grad"].astype(np.float64)
    step = float(symptom.inputs["lr"]) * float(abs(grad[np.isfinite(grad)]).max())
    return symptom.error * 4 * step / float(abs(symptom.got - symptom.expected))


# These are no reason for a call to avoid the kernel: no valid call has them, or no default does.
EXPECTED_FAILURES = [
    *(
        _on_a_cpu(
            op,
            "inputs.raw",
            f"It does not check the shape of {name}.",
            failure="accepted crash",
            when=_has_another_shape(name, like),
            examples=[Example({name: [0.5] * 3}, check="inputs.raw", sizes={"shape_0": 2})],
        )
        for op, name, like in (
            ("ResourceApplyAdadelta", "accum_update", "var"),
            ("ResourceApplyAdamWithAmsgrad", "vhat", "var"),
            ("ResourceApplyAddSign ResourceApplyPowerSign", "sign_decay", None),
        )
    ),
    _on_a_cpu(
        "ResourceSparseApply*",
        "inputs.raw",
        "Before 2.22, it does not check the rank of grad.",
        tensorflow="<2.22",
        failure="accepted crash",
        when=lambda _, inputs: inputs["grad"].ndim != inputs["var"].ndim,
        examples=[
            Example({"grad": np.ones((1, 1, 1, 1, 1))}, check="inputs.raw", sizes={"count": 1})
        ],
        strict=False,  # Some of the ops do.
    ),
    _on_a_cpu(
        "Resource*ApplyFtrl*",
        "values.special",
        "A NaN in linear sets var to 0.",
        failure="finite",
        tensor="var",
        examples=[
            Example(
                {"linear": [math.nan]},
                check="values.special",
                op="ResourceApplyFtrl",
                sizes={"shape_0": 1},
            )
        ],
    ),
    _on_a_cpu(
        "ResourceApplyAddSign ResourceApplyPowerSign",
        "values* state.steps modes.*",
        "It rounds the two terms of m, so where they nearly cancel, m loses its sign.",
        dtype="float16 bfloat16",
        failure="value",
        tensor="var",
        when=_nearly_cancels,
        max_error=_a_few_steps,
        examples=[
            Example(
                {"var": [0], "m": [-0.4668], "grad": [0.8477], "beta": 0.6445},
                dtype="bfloat16",
                sizes={"shape_0": 1},
            )
        ],
    ),
]


def of_native(op: str, backends: Sequence[str], dtypes: Sequence[str]) -> list[Defect]:
    defects = [_HALF_SCALARS, *_BY_OP.get(op, ())]
    if {"float16", "bfloat16"}.intersection(dtypes):
        defects.insert(0, replace(_HALF_PRECISION, backends=backends))
    if op.startswith("ResourceSparse") and "gpu" in backends:
        defects.append(_GPU_RACE)
    return defects
