"""Steers the kit's samples where sizes, buffers and lists must fit one another."""

import math

import numpy as np

from opdock import Draft
from opdock_cudnn.geometry import Geometry

_FORWARD_INPUTS = ("input", "input_h", "input_c", "params", "sequence_lengths")
_FEW_STEPS, _MANY_STEPS = 3, 8
MANY_LAYERS = 9
"""Only a check of large sizes asks for this many, and it always gets a third layer."""
_LARGE = 5.0
"""Only saturating samples hold larger finite values."""


def of_sizes(draft: Draft) -> None:
    _fitted(draft)


def of_packed(draft: Draft) -> None:
    geometry = _fitted(draft)
    # Some buffers are longer than they need be, as old cuDNN versions made them.
    draft.sizes["params_size"] = size = geometry.size + int(draft.rng.choice([0, 0, 3]))
    # Wider weights would saturate the gates, and make a relu network blow up.
    draft.inputs["params"] = draft.random([size], -0.45, 0.55)


def of_lists(draft: Draft) -> None:
    geometry = _fitted(draft)
    counts = (geometry.weight_count, geometry.bias_count)
    weights, biases = geometry.canonical_shapes(*counts)
    if draft.rng.random() < 0.5:
        weights = [(math.prod(shape),) for shape in weights]
    draft.inputs["weights"] = [draft.random(shape) for shape in weights]
    draft.inputs["biases"] = [draft.random(shape) for shape in biases]


def of_forward(draft: Draft) -> None:
    if draft.attrs["dropout"] and draft.attrs.get("is_training", True):
        draft.sizes["layers"] = 1  # There dropout must do nothing; `checks` judges the rest.
    if not draft.given:
        _shorten(draft.sizes)
    of_packed(draft)


def of_backprop(draft: Draft) -> None:
    of_forward(draft)
    names = _FORWARD_INPUTS if draft.op.endswith("V3") else _FORWARD_INPUTS[:-1]
    for name in names:
        draft.draw(name)
    _keep_one_input_large(draft)
    inputs = {name: draft.inputs[name] for name in names}
    outputs = draft.run(draft.op.replace("Backprop", ""), draft.attrs, inputs)
    draft.inputs.update(outputs._asdict())
    draft.inputs["output_c_backprop"] = draft.random(np.shape(outputs.output_c))


def _keep_one_input_large(draft: Draft) -> None:
    """Where the sequence and the states are all large, scale down all but one of them.

    A backward pass gets a gate's slope from the rounded gate, and multiplies that rounding error by
    both. Even a right kernel in plain float32 would then exceed the tolerance in some cases.
    """
    sizes = {name: np.abs(draft.inputs[name]).max(initial=0) for name in _FORWARD_INPUTS[:3]}
    large = [name for name, size in sizes.items() if size > _LARGE]
    if len(large) > 1:
        has_cell_state = draft.attrs["rnn_mode"] == "lstm"
        kept = "input_c" if has_cell_state and draft.rng.random() < 0.5 else "input"
        for name in set(large) - {kept}:
            draft.inputs[name] = draft.inputs[name] / sizes[name]


def _shorten(sizes: dict[str, int]) -> None:
    """Make an ordinary sequence short, since each step adds to the trace. Long ones stay.

    Its length is swapped with the size that was as short, so that all sizes still differ.
    """
    steps = sizes["time"]
    if _FEW_STEPS < steps < _MANY_STEPS:
        for name, size in sizes.items():
            if size == _FEW_STEPS:
                sizes[name] = steps
        sizes["time"] = _FEW_STEPS


def _fitted(draft: Draft) -> Geometry:
    """Change the sample's sizes until they fit its attributes, and give their geometry."""
    attrs, sizes = draft.attrs, draft.sizes
    # Each layer takes time, and a third is like the second.
    if sizes["layers"] > 2 and "layers" not in draft.given:
        is_deep = draft.rng.random() < 0.15 or sizes["layers"] >= MANY_LAYERS
        sizes["layers"] = 3 if is_deep else 2
    if 0 < sizes["units"] < attrs.get("num_proj", 0):
        sizes["units"] = attrs["num_proj"]
    skips = {"linear_input": False, "skip_input": True, "auto_select": draft.rng.random() < 0.5}
    if skips[attrs["input_mode"]]:
        sizes["features"] = sizes["units"]
    return Geometry.of(attrs, sizes["layers"], sizes["units"], sizes["features"])
