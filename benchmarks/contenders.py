"""One recurrent workload, as each framework runs it. Training takes the gradients of all inputs."""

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
    def is_plain(self) -> bool:
        return self.layers == 1 and not self.bidirectional and not self.ragged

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


def cudnn(case: Case) -> Step:
    direction = "bidirectional" if case.bidirectional else "unidirectional"
    sizes = {"num_layers": case.layers, "num_units": case.units, "input_size": case.features}
    params = _weight(Layout(**sizes, rnn_mode=case.mode, direction=direction).size)
    op = CudnnRNNV3(rnn_mode=case.mode, direction=direction, is_training=case.training)
    zeros = tf.zeros([case.layers * case.directions, case.batch, case.units])

    def layer(x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        inputs = {"input_h": zeros, "input_c": zeros, "params": params}
        return op.call(input=x, sequence_lengths=lengths, **inputs).output

    return _in_function(case, layer, [params], case.x(), case.upstream())


def block_lstm(case: Case, kernel: str | None = None) -> Step:
    op = BlockLSTM(cell_clip=-1).using(kernel) if kernel else BlockLSTM(cell_clip=-1)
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
