"""The packed buffer, by walking through it one piece at a time."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from opdock import Kernel

_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}

Shapes = list[tuple[int, ...]]


def params_size(*, S: str, **call: Any) -> Tensor:
    return tf.constant([sum(map(math.prod, itertools.chain(*_shapes(call))))], S)


def params_to_canonical(*, params: Tensor, **call: Any) -> tuple[list[Tensor], list[Tensor]]:
    weights, biases = _shapes(call)
    pieces, start = [], 0
    for shape in weights + biases:
        pieces.append(tf.reshape(tf.slice(params, [start], [math.prod(shape)]), shape))
        start += math.prod(shape)
    return pieces[: len(weights)], pieces[len(weights) :]


def _shapes(call: Mapping[str, Any]) -> tuple[Shapes, Shapes]:
    """Of the weights and of the biases. The sizes must be known while tracing."""
    sizes = (call[name] for name in ("num_layers", "num_units", "input_size"))
    layers, units, features = (int(tf.get_static_value(size)) for size in sizes)
    gates, ways = _GATES[call["rnn_mode"]], 2 if call["direction"] == "bidirectional" else 1
    width = call["num_proj"] if call["rnn_mode"] == "lstm" and call.get("num_proj") else units
    if call["input_mode"] != "linear_input" and features == units:
        features = 0
    weights: Shapes = []
    for columns in [features] * ways + [ways * width] * ways * (layers - 1):
        weights += [(units, columns)] * gates + [(units, width)] * gates
        weights += [(width, units)] if width != units else []
    return weights, [(units,)] * (2 * gates * ways * layers)


KERNELS = [
    Kernel("CudnnRNNParamsSize", params_size, name="plain", dtypes=("float32",)),
    Kernel("CudnnRNNParamsToCanonicalV2", params_to_canonical, name="plain", dtypes=("float32",)),
]
