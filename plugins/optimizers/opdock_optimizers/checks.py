"""Checks of corners that training starts in, and that random samples never reach."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opdock import Check, Trial
from opdock.testing import assert_close


def _untrained_weights(trial: Trial) -> None:
    """FTRL from empty slots leaves a weight at 0 until a gradient arrives."""
    var = _var_after(trial, dict.fromkeys(("var", "accum", "linear", "grad", "l2"), 0))
    assert_close("var, where accum, linear, grad and l2 are all 0,", var, np.zeros_like(var))


def _step_zero(trial: Trial) -> None:
    """At step 0 dual averaging has no penalty yet, so var is -lr * 1 / sqrt(4)."""
    slots = {"gradient_accumulator": 1, "gradient_squared_accumulator": 4}
    var = _var_after(trial, {**slots, "var": -0.25, "grad": 0, "lr": 0.5, "global_step": 0})
    assert_close("var, where global_step is 0,", var, np.full_like(var, -0.25), allowed=0.0025)


def _var_after(trial: Trial, constants: Mapping[str, float]) -> Any:
    """var after one call, with these inputs filled and the others drawn."""
    import tensorflow as tf  # Deferred: listing the checks needs no TensorFlow.

    inputs = trial.inputs({}, _SIZES)
    inputs |= {name: np.full_like(inputs[name], value) for name, value in constants.items()}
    inputs |= {name: tf.Variable(inputs[name]) for name in trial.builder.schema.changed_inputs}
    trial.builder.call(**inputs)
    return inputs["var"].numpy().astype(np.float64)


_SIZES = {"rows": 4, "count": 2, "row_0": 3}
"""TensorFlow has other code for rows of one element."""
_FORMS = ("ResourceApply", "ResourceSparseApply")

UNTRAINED_WEIGHTS = Check(
    "values.untrained_weights",
    _untrained_weights,
    ops=[form + rule for form in _FORMS for rule in ("Ftrl", "FtrlV2")],
)
STEP_ZERO = Check("values.step_zero", _step_zero, ops=[f"{form}AdagradDA" for form in _FORMS])
