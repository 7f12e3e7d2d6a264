"""The portable kernel and the Keras helpers against Keras' own layers."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

from opdock import SchemaError, ops
from opdock_cudnn import Layout, from_keras, to_keras

LAYERS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "SimpleRNN"}


@pytest.fixture
def keras():
    return pytest.importorskip("keras")


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("rnn_mode", ["lstm", "gru"])
def test_the_buffer_of_keras_gpu_path_gives_what_its_plain_layer_does(
    keras, monkeypatch, assert_all_close, rnn_mode, go_backwards
):
    rng = np.random.default_rng(0)
    x = tf.constant(rng.normal(size=(3, 5, 6)), tf.float32)
    state = [
        tf.constant(rng.normal(size=(3, 4)), tf.float32) for _ in range(1 + (rnn_mode == "lstm"))
    ]
    options = {"return_sequences": True, "return_state": True, "go_backwards": go_backwards}
    layer = getattr(keras.layers, LAYERS[rnn_mode])(4, zero_output_for_mask=True, **options)
    layer.build(x.shape)
    layer.set_weights([rng.uniform(-0.6, 0.7, weight.shape) for weight in layer.weights])
    arguments = {"initial_state": state, "mask": tf.sequence_mask([5, 2, 4])}
    layer.use_cudnn = False
    plain = layer(x, **arguments)

    buffers = []

    def portable(*, input, input_h, input_c, params, sequence_lengths, **attrs):
        buffers.append(params)
        builder = ops.CudnnRNNV3(**attrs).using("portable")
        tensors = {"input": input, "input_h": input_h, "input_c": input_c, "params": params}
        return builder.call(**tensors, sequence_lengths=sequence_lengths)

    backend = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(backend, "_is_gpu_available", lambda: True)
    build = {"is_cuda_build": True, "is_rocm_build": False}
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build)
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", portable)
    layer.use_cudnn = True
    assert_all_close(layer(x, **arguments), plain, 2e-6)

    layout = Layout(rnn_mode=rnn_mode, num_layers=1, num_units=4, input_size=6)
    np.testing.assert_array_equal(buffers, [from_keras(layout, [layer.get_weights()])])


@pytest.mark.parametrize("rnn_mode", LAYERS)
def test_a_bidirectional_stack_goes_to_keras_and_back(keras, make_case, rnn_mode):
    model = {"rnn_mode": rnn_mode, "direction": "bidirectional"}
    case = make_case(lengths=(3, 3), time=3, time_major=False, dtype="float32", **model)
    case.inputs["input_h"][:] = case.inputs["input_c"][:] = 0
    x, exported = case.inputs["input"], []
    for weights in to_keras(case.layout, case.inputs["params"]):
        inner = getattr(keras.layers, LAYERS[rnn_mode])(4, return_sequences=True)
        layer = keras.layers.Bidirectional(inner)
        layer.build(x.shape)
        layer.set_weights(weights)
        x = layer(x)
        exported.append(layer.get_weights())
    for params in (case.inputs["params"], from_keras(case.layout, exported)):
        output = case.builder.call(**{**case.inputs, "params": params}).output
        np.testing.assert_allclose(output, x, atol=2e-6)


def test_what_keras_cannot_express_is_refused():
    sizes = {"num_layers": 1, "num_units": 4, "input_size": 6}
    with pytest.raises(SchemaError, match="no projection"):
        to_keras(Layout(num_proj=2, **sizes), np.zeros(1000))
    reset_before = [np.zeros((6, 12)), np.zeros((4, 12)), np.zeros(12)]
    with pytest.raises(SchemaError, match=r"bias of layer 0 has shape \(12,\), expected \(2, 12\)"):
        from_keras(Layout(rnn_mode="gru", **sizes), [reset_before])
    with pytest.raises(SchemaError, match=r"\[2\] weights, expected \[3\]"):
        from_keras(Layout(rnn_mode="gru", **sizes), [reset_before[:2]])
