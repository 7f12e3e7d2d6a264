"""Sums and sizes that were recorded on real GPUs.

The sums with one direction are those that NVIDIA's cuDNN sample RNN_example.cu gives for an M40,
and those with two are from the tests of cudnn.torch. The weights are uniform, so they pin the
equations, the two biases and the gradients, but not the order of the gates.
"""

import numpy as np
import pytest

from opdock import ops
from opdock_cudnn import Layout

TIME, BATCH, WIDTH, LAYERS = 20, 64, 512, 2

# output, output_h, (output_c,) and the gradients of input, input_h, (input_c,) params.
PLAIN_BOTH_WAYS = (13.88634, 12.88997, 12.88729, 12.79004, 7.061081e7)
CHECKSUMS = {
    ("rnn_relu", 1): (1.315793e6, 1.315212e5, 66.76003, 64.25067, 1.453750e9),
    ("rnn_tanh", 1): (6.319591e5, 6.319605e4, 4.501830, 4.489546, 5.012598e7),
    ("lstm", 1): (5.749536e5, 5.774818e4, 4.365091e5, 384.2206, 11.82566, 9323.785, 4.313461e8),
    ("gru", 1): (6.358978e5, 6.281680e4, 6.296622, 2.289960e5, 5.397419e7),
    ("rnn_relu", 2): PLAIN_BOTH_WAYS,
    ("rnn_tanh", 2): PLAIN_BOTH_WAYS,
    ("lstm", 2): (3.134097e4, 1.922855, 3.845626, 4.794993, 2.468645, 2.870925e4, 1.121568e8),
    ("gru", 2): (6.555183e4, 5.830924, 4.271801, 6.555744e4, 1.701796e8),
}


@pytest.mark.parametrize(("rnn_mode", "directions"), CHECKSUMS)
def test_checksums(make_case, rnn_mode, directions):
    # All sequences are equal, so one stands for the batch.
    case = make_case(
        lengths=(TIME,),
        time=TIME,
        rnn_mode=rnn_mode,
        direction="bidirectional" if directions == 2 else "unidirectional",
        num_layers=LAYERS,
        num_units=WIDTH,
        input_size=WIDTH,
    )
    inputs = case.inputs
    for array in (inputs["input"], inputs["input_h"], inputs["input_c"], *case.upstream.values()):
        array.fill(1)
    inputs["params"].fill(1 / case.layout.size)
    for layer in case.layout.unpack(inputs["params"]) if directions == 1 else ():
        for piece in (piece for gate in layer.gates.values() for piece in gate):
            piece.fill(1 / piece.size if piece.ndim == 2 else 1)

    for results in (case.by_reference(), case.by_backprop(inputs)):
        sums = [BATCH * np.sum(result) for result in results]
        np.testing.assert_allclose(sums, CHECKSUMS[rnn_mode, directions], rtol=5e-5)


@pytest.mark.parametrize(
    ("model", "sizes", "recorded"),
    [
        ({"direction": "bidirectional"}, (3, 143, 143), 1315600),
        ({}, (1, 5, 7), 280),
        ({"rnn_mode": "gru"}, (1, 3, 2), 63),
    ],
)
def test_buffer_sizes(model, sizes, recorded):
    sizes = dict(zip(("num_layers", "num_units", "input_size"), sizes, strict=True))
    size = ops.CudnnRNNParamsSize(T="float32", S="int32", **model).call(**sizes).params_size
    assert size.numpy().tolist() == [recorded] == [Layout(**model, **sizes).size]


def test_a_skipped_matrix_has_no_elements():
    builder = ops.CudnnRNNParamsToCanonical(
        rnn_mode="gru", direction="bidirectional", input_mode="skip_input"
    )
    params = np.zeros(2 * 3 * 100 * 102, np.float32)
    weights = builder.call(num_layers=1, num_units=100, input_size=100, params=params).weights
    assert [tuple(w.shape) for w in weights] == ([(100, 0)] * 3 + [(100, 100)] * 3) * 2
