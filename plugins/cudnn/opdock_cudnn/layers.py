"""Keras 3 layers with the arguments and the weights of Keras 2's CuDNNLSTM and CuDNNGRU."""

from contextlib import nullcontext
from typing import Any, ClassVar

import keras
import tensorflow as tf
from tensorflow import Tensor

from opdock.fused import unsaved_graph
from opdock_cudnn.geometry import GATES, RnnMode
from opdock_cudnn.ops.rnn import CudnnRNNV3

_WEIGHTS = {"kernel": "kernel", "recurrent": "recurrent_kernel", "bias": "bias"}
"""The prefix of each weight's arguments, and its name."""

_OPTIONS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_INITIALIZERS = {"kernel": "glorot_uniform", "recurrent": "orthogonal", "bias": "zeros"}

_KERAS_STEPS = ("one_step_on_data", "one_step_on_data_distributed", "multi_step_on_data")
"""The names of the functions that Keras traces for fit, evaluate and predict."""

# Keras keeps a GRU's gates as z, r, n.
_CUDNN_ORDER = {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2)}


def packed(rnn_mode: RnnMode, kernel: Any, recurrent_kernel: Any, bias: Any) -> Tensor:
    """The buffer for the old layers' weights. Each gate's columns went into it untransposed."""
    order = _CUDNN_ORDER[rnn_mode]
    pieces = []
    for weight in (kernel, recurrent_kernel, *tf.split(bias, 2)):
        gates = tf.split(weight, len(order), axis=-1)
        pieces += [tf.reshape(gates[index], [-1]) for index in order]
    return tf.concat(pieces, axis=0)


def _is_tracing_a_local_step() -> bool:
    """Whether this is the graph of Keras' fit, evaluate or predict, which no export contains.

    Under a distribution strategy that graph may be sent to another process.
    """
    if tf.executing_eagerly() or tf.distribute.has_strategy():
        return False
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return getattr(graph, "name", "") in _KERAS_STEPS


class _Cell(keras.layers.Layer):  # type: ignore[misc]
    """Holds the weights, as `keras.layers.RNN` expects. It is never run step by step."""

    def __init__(self, rnn_mode: RnnMode, units: int, options: dict[str, Any], **kwargs: Any):
        super().__init__(name=f"{rnn_mode}_cell", **kwargs)
        self.output_size = units
        self.state_size = [units] * (2 if rnn_mode == "lstm" else 1)
        self._width, self._options = len(GATES[rnn_mode]) * units, options

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        shapes = [
            (input_shape[-1], self._width),
            (self.output_size, self._width),
            (2 * self._width,),
        ]
        for (prefix, name), shape in zip(_WEIGHTS.items(), shapes, strict=True):
            options = {option: self._options[f"{prefix}_{option}"] for option in _OPTIONS}
            setattr(self, name, self.add_weight(name=name, shape=shape, **options))


class _CuDNNRNN(keras.layers.RNN):  # type: ignore[misc]
    rnn_mode: ClassVar[RnnMode]

    def __init__(self, units: int, *, time_major: bool = False, **kwargs: Any) -> None:
        layer = type(self).__name__
        if not isinstance(units, int) or units < 1:
            raise ValueError(f"{layer}: units is {units!r}, expected a positive integer")
        if time_major:
            raise ValueError(f"{layer}: time_major is True, but in Keras 3 the batch comes first")
        options = {}
        for prefix in _WEIGHTS:
            for option, module in _OPTIONS.items():
                default = _INITIALIZERS[prefix] if option == "initializer" else None
                options[f"{prefix}_{option}"] = module.get(
                    kwargs.pop(f"{prefix}_{option}", default)
                )
        batch_shape = kwargs.pop("batch_input_shape", None)
        if batch_shape:
            kwargs["input_shape"] = tuple(batch_shape[1:])
        kwargs["activity_regularizer"] = keras.regularizers.get(kwargs.get("activity_regularizer"))
        shared = {name: kwargs[name] for name in ("dtype", "trainable") if name in kwargs}
        super().__init__(_Cell(self.rnn_mode, units, options, **shared), **kwargs)
        self.units, self._options = units, options
        self.input_spec = keras.InputSpec(ndim=3)
        # Keras 3's Sequential drops the batch size, which a stateful layer needs.
        self._stateful_shape = tuple(batch_shape) if batch_shape and self.stateful else None

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        super().build(self._with_batch_size(sequences_shape), initial_state_shape)

    def compute_output_shape(self, sequences_shape: Any, initial_state_shape: Any = None) -> Any:
        shape = self._with_batch_size(sequences_shape)
        return super().compute_output_shape(shape, initial_state_shape)

    def _with_batch_size(self, shape: Any) -> Any:
        if self._stateful_shape and shape[0] is None:
            return (self._stateful_shape[0], *shape[1:])
        return shape

    def inner_loop(
        self, sequences: Tensor, initial_state: list[Tensor], mask: Any, training: bool = False
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        if any(part is not None for part in tf.nest.flatten(mask)):
            raise ValueError(f"{type(self).__name__}: it got a mask, which cuDNN layers never took")
        batch, steps = tf.shape(sequences)[:1], tf.shape(sequences)[1]
        weights = (tf.convert_to_tensor(getattr(self.cell, name)) for name in _WEIGHTS.values())
        in_step = _is_tracing_a_local_step()
        # Only cuDNN itself cannot give a gradient after is_training=False.
        infers = in_step and not training and not tf.config.list_logical_devices("GPU")
        op = CudnnRNNV3(rnn_mode=self.rnn_mode, time_major=False, is_training=not infers)
        with unsaved_graph() if in_step else nullcontext():
            result = op.call(
                input=tf.reverse(sequences, [1]) if self.go_backwards else sequences,
                input_h=initial_state[0][:, None],
                input_c=initial_state[-1][:, None],
                params=tf.cast(packed(self.rnn_mode, *weights), sequences.dtype),
                sequence_lengths=tf.fill(batch, steps),
            )
        states = [part[:, 0] for part in (result.output_h, result.output_c)[: len(initial_state)]]
        return states[0], result.output, states

    def get_config(self) -> dict[str, Any]:
        flags = ("return_sequences", "return_state", "go_backwards", "stateful")
        shape = {"batch_input_shape": self._stateful_shape} if self._stateful_shape else {}
        return {
            **keras.layers.Layer.get_config(self),
            **shape,
            **{name: getattr(self, name) for name in ("units", *flags)},
            **{name: keras.saving.serialize_keras_object(o) for name, o in self._options.items()},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "_CuDNNRNN":
        return cls(**config)


@keras.saving.register_keras_serializable("opdock_cudnn")
class CuDNNGRU(_CuDNNRNN):
    """Keras 2's CuDNNGRU, with or without a GPU.

    It takes `units`; an initializer, regularizer and constraint each for `kernel`, `recurrent`
    and `bias`; `activity_regularizer`, `return_sequences`, `return_state`, `go_backwards` and
    `stateful`. Its weights are [features, 3 * units], [units, 3 * units] and [6 * units].
    """

    rnn_mode = "gru"


@keras.saving.register_keras_serializable("opdock_cudnn")
class CuDNNLSTM(_CuDNNRNN):
    """Keras 2's CuDNNLSTM, with or without a GPU.

    It takes the arguments of `CuDNNGRU`, and `unit_forget_bias`. Its weights are
    [features, 4 * units], [units, 4 * units] and [8 * units].
    """

    rnn_mode = "lstm"

    def __init__(self, units: int, *, unit_forget_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.unit_forget_bias = unit_forget_bias

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        is_new = not self.cell.built
        super().build(sequences_shape, initial_state_shape)
        if is_new and self.unit_forget_bias:
            # The forget gate's block of the recurrent biases.
            with tf.init_scope():
                forget = tf.range(8 * self.units) // self.units == 5
                bias = tf.convert_to_tensor(self.cell.bias)
                self.cell.bias.assign(tf.where(forget, tf.ones_like(bias), bias))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "unit_forget_bias": self.unit_forget_bias}
