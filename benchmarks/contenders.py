"""One recurrent workload, as each framework runs it. Training takes the gradients of all inputs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import keras
import numpy as np
import tensorflow as tf
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from opdock_cudnn import CudnnRNNV3, Layout
from opdock_lstm import BlockLSTM

Step = Callable[[], object]

PRODUCT_SIZE = 1536
PRODUCT_FLOPS = 2 * PRODUCT_SIZE**3


@dataclass(frozen=True)
class Case:
    steps: int
    batch: int
    features: int
    units: int
    mode: Literal["lstm", "gru"] = "lstm"
    training: bool = False
    layers: int = 1
    bidirectional: bool = False
    ragged: bool = False

    @property
    def flops(self) -> int:
        """Of the matrix products of one layer. The backward pass takes twice as many again."""
        weights = (self.features + self.units) * self.units * (4 if self.mode == "lstm" else 3)
        return 2 * self.steps * self.batch * weights * (3 if self.training else 1)

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def x(self) -> np.ndarray:
        return _normal(self.steps, self.batch, self.features)

    def upstream(self) -> np.ndarray:
        return _normal(self.steps, self.batch, self.directions * self.units)

    def lengths(self) -> np.ndarray:
        """If ragged, spread evenly from all steps down to none, in no order."""
        if not self.ragged:
            return np.full(self.batch, self.steps, np.int32)
        spread = np.linspace(self.steps, 1, self.batch).astype(np.int32)
        return np.random.default_rng(0).permutation(spread)


def cudnn(case: Case, kernel: str) -> Step:
    direction = "bidirectional" if case.bidirectional else "unidirectional"
    sizes = {"num_layers": case.layers, "num_units": case.units, "input_size": case.features}
    params = _weight(Layout(**sizes, rnn_mode=case.mode, direction=direction).size)
    op = CudnnRNNV3(rnn_mode=case.mode, direction=direction, is_training=case.training)
    op = op.using(kernel)
    zeros = tf.zeros([case.layers * case.directions, case.batch, case.units])

    def layer(x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        inputs = {"input_h": zeros, "input_c": zeros, "params": params}
        return op.call(input=x, sequence_lengths=lengths, **inputs).output

    return _in_function(case, layer, [params], case.x(), case.upstream())


def block_lstm(case: Case, kernel: str) -> Step:
    op = BlockLSTM(cell_clip=-1).using(kernel)
    w, b = _weight(case.features + case.units, 4 * case.units), _weight(4 * case.units)
    peepholes = dict.fromkeys(("wci", "wcf", "wco"), tf.zeros([case.units]))
    state = dict.fromkeys(("cs_prev", "h_prev"), tf.zeros([case.batch, case.units]))

    def layer(x: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return op.call(seq_len_max=case.steps, x=x, w=w, b=b, **peepholes, **state).h

    return _in_function(case, layer, [w, b], case.x(), case.upstream())


def keras_layer(case: Case) -> Step:
    layer = {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU}[case.mode]
    built = layer(case.units, return_sequences=True)
    x, upstream = (array.swapaxes(0, 1) for array in (case.x(), case.upstream()))
    built.build(x.shape)
    weights = [weight.value for weight in built.trainable_weights]
    return _in_function(case, lambda x, _: built(x), weights, x, upstream)


def torch_layer(case: Case) -> Step:
    layer = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}[case.mode]
    module = layer(case.features, case.units, case.layers, bidirectional=case.bidirectional)
    x = torch.tensor(case.x(), requires_grad=case.training)
    upstream, lengths = torch.tensor(case.upstream()), torch.tensor(case.lengths())

    def forward() -> torch.Tensor:
        if not case.ragged:
            return module(x)[0]
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        return pad_packed_sequence(module(packed)[0])[0]

    if case.training:
        return lambda: torch.autograd.grad(forward(), [x, *module.parameters()], upstream)
    return torch.inference_mode()(forward)


def onnx_lstm(case: Case) -> Step:
    """Inference only. The weights are constants, which ONNX Runtime packs once."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It must be set before the import.
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    gates = 4 * case.units
    shapes = {"w": (1, gates, case.features), "r": (1, gates, case.units), "b": (1, 2 * gates)}
    x = case.x()
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["x", *shapes], ["y"], hidden_size=case.units)],
        "lstm",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(0.03 * _normal(*shape), name) for name, shape in shapes.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = onnxruntime.SessionOptions()
    # Its threads would otherwise spin on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: session.run(None, {"x": x})


def large_product() -> Step:
    """As near to the machine's peak as a library gets."""
    matrix = torch.tensor(_normal(PRODUCT_SIZE, PRODUCT_SIZE))
    return lambda: matrix @ matrix


def _in_function(
    case: Case,
    layer: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    weights: Sequence[tf.Variable],
    x: np.ndarray,
    upstream: np.ndarray,
) -> Step:
    @tf.function(autograph=False)
    def step(x: tf.Tensor, lengths: tf.Tensor, upstream: tf.Tensor) -> object:
        if not case.training:
            return layer(x, lengths)
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = layer(x, lengths)
        return tape.gradient(output, [x, *weights], upstream)

    arguments = [tf.constant(array) for array in (x, case.lengths(), upstream)]
    return lambda: step(*arguments)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _weight(*shape: int) -> tf.Variable:
    return tf.Variable(0.03 * _normal(*shape))
