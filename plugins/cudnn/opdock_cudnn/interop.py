"""Between the packed buffer and the weights of torch's and Keras' recurrent layers.

Neither framework is imported: weights come and go as arrays.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from opdock import Array, SchemaError
from opdock_cudnn.geometry import GATES
from opdock_cudnn.layout import Gate, LayerWeights, Layout

_TORCH_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_TORCH_PROJECTION = "weight_hr"
_KERAS_GATES = {**GATES, "gru": ("z", "r", "n")}
_KERAS_NAMES = ("kernel", "recurrent_kernel", "bias")


def to_torch(layout: Layout, params: npt.ArrayLike) -> dict[str, Array]:
    """The `state_dict` of the `torch.nn.LSTM`, `GRU` or `RNN` that computes the same."""
    state: dict[str, Array] = {}
    for weights in layout.unpack(params):
        suffix = _torch_suffix(weights)
        stacked = _stacked(weights, GATES[layout.rnn_mode])
        state |= {name + suffix: array for name, array in zip(_TORCH_NAMES, stacked, strict=True)}
        if weights.projection is not None:
            state[_TORCH_PROJECTION + suffix] = weights.projection.copy()
    return state


def from_torch(layout: Layout, state_dict: Mapping[str, Any]) -> Array:
    """The buffer for a `state_dict` on the CPU. A module without biases gets zeros."""
    blank = _blank(layout)
    shapes = {name: array.shape for name, array in to_torch(layout, blank).items()}
    if not any(name.startswith("bias") for name in state_dict):
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith("bias")}
    state = _checked("from_torch", state_dict, shapes)
    layers = []
    for template in layout.unpack(blank):
        suffix = _torch_suffix(template)
        w, r, w_bias, r_bias = (state.get(name + suffix) for name in _TORCH_NAMES)
        projection = state.get(_TORCH_PROJECTION + suffix)
        gates = _unstacked(template, GATES[layout.rnn_mode], w, r, w_bias, r_bias)
        layers.append(template._replace(gates=gates, projection=projection))
    return layout.pack(layers)


def to_keras(layout: Layout, params: npt.ArrayLike) -> list[list[Array]]:
    """For each layer, what `set_weights` takes on a Keras `LSTM`, `GRU` or `SimpleRNN`.

    If the layout has two directions, that layer is inside `Bidirectional`. A GRU must have
    `reset_after=True`; the other cells have one bias, the sum of cuDNN's two.
    """
    layers: list[list[Array]] = [[] for _ in range(layout.num_layers)]
    for weights in layout.unpack(params):
        if weights.projection is not None:
            raise SchemaError(f"num_proj is {layout.num_proj}, but Keras' LSTM has no projection")
        w, r, w_bias, r_bias = _stacked(weights, _KERAS_GATES[layout.rnn_mode])
        bias = np.stack([w_bias, r_bias]) if layout.rnn_mode == "gru" else w_bias + r_bias
        layers[weights.layer] += [w.T, r.T, bias]
    return layers


def from_keras(layout: Layout, layers: Sequence[Sequence[npt.ArrayLike]]) -> Array:
    """The buffer for each layer's `get_weights()`. A single bias becomes bR, as Keras has it."""
    blank = _blank(layout)
    wanted = to_keras(layout, blank)
    counts, wanted_counts = [list(map(len, lists)) for lists in (layers, wanted)]
    if counts != wanted_counts:
        raise SchemaError(
            f"from_keras: the layers have {counts} weights, expected {wanted_counts}: "
            f"{', '.join(_KERAS_NAMES)} for each direction of each layer"
        )
    shapes = {name: np.shape(array) for name, array in _named(wanted).items()}
    arrays = iter(_checked("from_keras", _named(layers), shapes).values())
    packed = []
    for template in layout.unpack(blank):
        kernel, recurrent_kernel, bias = (next(arrays) for _ in _KERAS_NAMES)
        w_bias, r_bias = bias if layout.rnn_mode == "gru" else (None, bias)
        order = _KERAS_GATES[layout.rnn_mode]
        gates = _unstacked(template, order, kernel.T, recurrent_kernel.T, w_bias, r_bias)
        packed.append(template._replace(gates=gates))
    return layout.pack(packed)


def _stacked(weights: LayerWeights, order: Sequence[str]) -> list[Array]:
    """W, R, bW and bR with the gates one below the other. A skipped W is the identity."""
    gates = [weights.gates[name] for name in order]
    if not gates[0].w.size:
        gates = [gate._replace(w=np.eye(len(gate.w), dtype=gate.w.dtype)) for gate in gates]
    return [np.concatenate(kind) for kind in zip(*gates, strict=True)]


def _unstacked(
    template: LayerWeights, order: Sequence[str], w: Any, *others: Array | None
) -> dict[str, Gate]:
    """The inverse of `_stacked`. None stands for a bias of zeros."""
    if not template.gates[order[0]].w.size:
        if not np.array_equal(w, _stacked(template, order)[0]):
            raise SchemaError("the layout skips the input, but the first W is not the identity")
        w = w[:, :0]
    stacked = (w, *(np.zeros(len(w), w.dtype) if kind is None else kind for kind in others))
    return dict(zip(order, map(Gate, *(np.split(k, len(order)) for k in stacked)), strict=True))


def _checked(
    caller: str, given: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    if given.keys() != shapes.keys():
        raise SchemaError(f"{caller}: got {', '.join(given)}, expected {', '.join(shapes)}")
    arrays = {name: np.asarray(given[name]) for name in shapes}
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            raise SchemaError(f"{caller}: {name} has shape {array.shape}, expected {shapes[name]}")
    return arrays


def _named(layers: Sequence[Sequence[npt.ArrayLike]]) -> dict[str, npt.ArrayLike]:
    names = [*_KERAS_NAMES, *(f"backward {name}" for name in _KERAS_NAMES)]
    return {
        f"the {name} of layer {index}": array
        for index, arrays in enumerate(layers)
        for name, array in zip(names, arrays, strict=False)
    }


def _blank(layout: Layout) -> Array:
    """A buffer that serves for its shapes."""
    return np.zeros(layout.size, np.int8)


def _torch_suffix(weights: LayerWeights) -> str:
    return f"_l{weights.layer}{'_reverse' if weights.reverse else ''}"
