"""Wrong kernels of the cuDNN ops."""

from typing import Any

import tensorflow as tf
from right_kernels.cudnn import params_size, params_to_canonical
from tensorflow import Tensor

import opdock
from wrong_kernels.faults import WrongKernels, differs

wrong = WrongKernels()

RNN, V3, TO_CANONICAL = "CudnnRNN", "CudnnRNNV3", "CudnnRNNParamsToCanonicalV2"


def portable(op: str, /, **call: Any) -> Any:
    # Each case has new shapes, and compiling for them would take most of the time.
    with opdock.without_xla():
        return opdock.default_registry().resolve(op, name="portable").fn(**call)


@wrong(RNN, "values", differs("output"))
def reverse_output_in_reverse_order(**call: Any) -> Any:
    output, *others = portable(RNN, **call)
    if call["direction"] == "bidirectional":
        forward, reverse = tf.split(output, 2, axis=2)
        output = tf.concat([forward, reverse[::-1]], axis=2)
    return output, *others


@wrong(V3, "values", differs("output"))
def reverse_starts_in_the_padding(**call: Any) -> Any:
    output, *others = portable(V3, **call)
    if call["direction"] == "bidirectional":
        time = tf.shape(call["input"])[0 if call["time_major"] else 1]
        lengths = tf.zeros_like(call["sequence_lengths"]) + time
        padded = portable(V3, **call | {"sequence_lengths": lengths})[0]
        halves = [tf.split(output, 2, axis=2)[0], tf.split(padded, 2, axis=2)[1]]
        output = tf.where(output == 0, output, tf.concat(halves, axis=2))
    return output, *others


@wrong(RNN, "values", differs("output"))
def tanh_for_relu(*, rnn_mode: str, **call: Any) -> Any:
    return portable(RNN, rnn_mode=rnn_mode.replace("relu", "tanh"), **call)


@wrong(RNN, "values.sizes", differs("output"))
def third_layer_starts_from_the_seconds_state(*, input_h: Tensor, **call: Any) -> Any:
    if call["direction"] == "unidirectional":
        input_h = tf.gather(input_h, tf.minimum(tf.range(tf.shape(input_h)[0]), 1))
    return portable(RNN, input_h=input_h, **call)


@wrong(V3, "values", differs("output"))
def runs_one_step_of_an_empty_sequence(*, sequence_lengths: Tensor, **call: Any) -> Any:
    return portable(V3, sequence_lengths=tf.maximum(sequence_lengths, 1), **call)


@wrong(V3, "values", differs("output_h"))
def transposes_the_batch_major_state(**call: Any) -> Any:
    output, h, *others = portable(V3, **call)
    if not call["time_major"]:
        batch, passes, width = tf.unstack(tf.shape(h))
        h = tf.transpose(tf.reshape(h, [passes, batch, width]), [1, 0, 2])
    return output, h, *others


@wrong("CudnnRNNBackprop", "values", differs("input_backprop"))
def ignores_the_gradient_of_the_cell_state(*, output_c_backprop: Tensor, **call: Any) -> Any:
    return portable("CudnnRNNBackprop", output_c_backprop=0 * output_c_backprop, **call)


@wrong(RNN, "values.dropout", "AssertionError: dropout acted with is_training=False")
def drops_out_in_inference(**call: Any) -> Any:
    return portable(RNN, **call | {"is_training": True})


@wrong(RNN, "values.dropout_seeds", "AssertionError: .* kept under two seeds")
def ignores_the_second_seed(**call: Any) -> Any:
    return portable(RNN, **call | {"seed2": 0})


@wrong(RNN, "gradients.output", differs("the gradient of input_c"))
def no_gradient_for_the_cell_state(*, input_c: Tensor, **call: Any) -> Any:
    return portable(RNN, input_c=tf.stop_gradient(input_c), **call)


@wrong(RNN, "gradients.output_h", differs(r"the gradient of \w+"))
def no_gradient_from_the_reverse_state(**call: Any) -> Any:
    output, h, *others = portable(RNN, **call)
    if call["direction"] == "bidirectional":
        is_reverse = tf.range(tf.shape(h)[0])[:, None, None] % 2 == 1
        h = tf.where(is_reverse, tf.stop_gradient(h), h)
    return output, h, *others


@wrong("CudnnRNNParamsSize", "values", differs("params_size"))
def ignores_the_projection(*, num_proj: int, **call: Any) -> Tensor:
    return params_size(num_proj=0, **call)


@wrong(TO_CANONICAL, "values", differs("weights"))
def reads_matrices_by_columns(**call: Any) -> Any:
    weights, biases = params_to_canonical(**call)
    return [tf.transpose(tf.reshape(w, w.shape[::-1])) for w in weights], biases


@wrong("CudnnRNNCanonicalToParams", "values", differs("params"))
def packs_biases_first(*, weights: Any, biases: Any, **call: Any) -> Tensor:
    return portable("CudnnRNNCanonicalToParams", weights=biases, biases=weights, **call)


@wrong(TO_CANONICAL, "shapes", r"weights\[0\] has the shape")
def gives_flat_matrices(**call: Any) -> Any:
    weights, biases = params_to_canonical(**call)
    return [tf.reshape(w, [-1]) for w in weights], biases


@wrong(TO_CANONICAL, "inputs.shapes", "the schema allows params of shape .* no spare elements")
def refuses_a_longer_buffer(**call: Any) -> Any:
    size = params_size(S="int32", **call)
    tf.debugging.assert_equal(tf.shape(call["params"]), size, "params may have no spare elements")
    return params_to_canonical(**call)


@wrong(TO_CANONICAL, "modes.session", differs("biases"))
def lstm_biases_swapped_in_a_graph(**call: Any) -> Any:
    weights, biases = params_to_canonical(**call)
    is_swapped = call["rnn_mode"] == "lstm" and not tf.executing_eagerly()
    return weights, biases[::-1] if is_swapped else biases
