"""Dropout, judged by its statistics, since no two kernels draw the same masks.

The probe is a relu network of identity matrices on an input of ones. Its output is the product
of its masks, and so is the gradient of its input.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from opdock import Array, Op, Trial
from opdock_cudnn.interop import from_keras
from opdock_cudnn.layout import Layout

_RATE = 0.2
# Two masks in a row, which must differ.
_LAYERS = 3
_KEPT = (1 - _RATE) ** (_LAYERS - 1)
_SHAPE = _TIME, _BATCH, _UNITS = 4, 48, 32
_ATTRS = {"rnn_mode": "rnn_relu", "dropout": _RATE, "seed": 11, "seed2": 12}
_MOST_DEVIATIONS = 5


def forward(trial: Trial) -> None:
    """Masks have the rate, are independent and fresh, and act only between layers in training."""
    builder, inputs = _configured(trial.builder), _inputs(trial)
    first, second = (builder.call(**inputs) for _ in range(2))
    kept, kept_again = _kept(first.output), _kept(second.output)
    _require_share(kept, _KEPT, "elements are kept")
    _require_share(kept & kept_again, _KEPT**2, "elements are kept in two calls in a row")
    for axis, name in enumerate(("steps", "sequences", "units")):
        halves = np.split(kept, 2, axis)
        _require_share(halves[0] & halves[1], _KEPT**2, f"elements are kept in two {name}")
    _require(np.all(np.asarray(first.output_h)[0] == 1), "dropout reached the input or a state")
    inference = _configured(builder, is_training=False).call(**inputs).output
    _require(np.all(np.asarray(inference) == 1), "dropout acted with is_training=False")


def seeds(trial: Trial) -> None:
    """A new node with the same seeds repeats the masks, also for (0, 0); other seeds do not."""
    inputs = _inputs(trial)
    with tf.Graph().as_default() as graph:
        outputs = [
            _configured(trial.builder, seed=0, seed2=seed2).call(**inputs).output
            for seed2 in (0, 1)
        ]
    runs = []
    for _ in range(2):
        with tf.compat.v1.Session(graph=graph) as session:
            runs.append([_kept(output) for output in session.run(outputs)])
    _require(np.array_equal(runs[0], runs[1]), "the same seeds gave other masks in a new session")
    _require_share(runs[0][0] & runs[0][1], _KEPT**2, "elements are kept under two seeds")


def gradient(trial: Trial) -> None:
    """The gradient has the masks of its forward pass."""
    inputs = _inputs(trial)
    inputs["input"] = x = tf.constant(inputs["input"])
    with tf.GradientTape() as tape:
        tape.watch(x)
        output = _configured(trial.builder).call(**inputs).output
    _require_same_masks(output, tape.gradient(output, x))


def backprop(trial: Trial) -> None:
    """Backprop has the masks of the forward call that it is given, and not of the latest."""
    inputs, op = _inputs(trial), trial.builder.schema.name.replace("Backprop", "")
    outputs, _ = (trial.run(op, _ATTRS, inputs) for _ in range(2))
    grads = _configured(trial.builder).call(
        **inputs,
        **outputs._asdict(),
        output_backprop=np.ones_like(outputs.output),
        output_h_backprop=np.zeros_like(outputs.output_h),
        output_c_backprop=np.zeros_like(outputs.output_c),
    )
    _require_same_masks(outputs.output, grads.input_backprop)


def _configured(builder: Op, **attrs: Any) -> Op:
    for name, value in {**_ATTRS, **attrs}.items():
        builder = getattr(builder, name)(value)
    return builder


def _inputs(trial: Trial) -> dict[str, Any]:
    layout = Layout(rnn_mode="rnn_relu", num_layers=_LAYERS, num_units=_UNITS, input_size=_UNITS)
    layer = [np.eye(_UNITS), np.zeros((_UNITS, _UNITS)), np.zeros(_UNITS)]
    floats = {
        "input": np.ones(_SHAPE),
        "input_h": np.zeros((_LAYERS, _BATCH, _UNITS)),
        "input_c": np.zeros(()),
        "params": from_keras(layout, [layer] * _LAYERS),
    }
    inputs = {name: array.astype(trial.dtype) for name, array in floats.items()}
    if "sequence_lengths" in trial.builder.schema.input_args:
        inputs["sequence_lengths"] = np.full(_BATCH, _TIME, np.int32)
    return inputs


def _kept(output: Any) -> Array:
    values = np.asarray(output).astype(float)
    wrong = values[(values != 0) & ~np.isclose(values, 1 / _KEPT, rtol=1e-2)]
    _require(not wrong.size, f"ones became {wrong[:3]}, expected 0 or {1 / _KEPT:.4f}")
    return np.asarray(values != 0)


def _require_same_masks(output: Any, input_gradient: Any) -> None:
    kept = _kept(output)
    _require_share(kept, _KEPT, "elements are kept")
    _require(np.array_equal(_kept(input_gradient), kept), "the gradient has other masks")


def _require_share(events: Array, expected: float, what: str) -> None:
    margin = _MOST_DEVIATIONS * np.sqrt(expected * (1 - expected) / events.size)
    message = f"{events.mean():.3f} of the {what}, expected {expected:.3f} +- {margin:.3f}"
    _require(abs(events.mean() - expected) <= margin, message)


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(message)
