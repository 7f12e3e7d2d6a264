"""The portable kernel in graphs that know little, as old ones do."""

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import ops

BOTH = {"direction": "bidirectional"}


@pytest.mark.slow
def test_one_trace_serves_any_sizes_with_skipping_and_projection_decided_at_run_time(
    make_case, assert_all_close
):
    model = {"input_mode": "auto_select", "num_proj": 3, "time_major": False}
    first = make_case(**model)
    forward = tf.function(lambda inputs: first.builder.call(**inputs), [first.specs(ranks=False)])
    for sizes in ({"num_layers": 3}, {"num_layers": 1, "num_units": 3, "input_size": 3}):
        case = make_case(**model, **sizes)
        got = case.by_tape(case.inputs, lambda **inputs: forward(inputs))
        assert_all_close(got, case.by_reference())

    for name, wrong in [("params", np.zeros(20)), ("sequence_lengths", np.int32([5, 6, 1]))]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"CudnnRNNV3: {name} has"):
            forward({**case.inputs, name: wrong})


def test_backprop_without_xla_holds_no_compiled_call_and_no_custom_gradient(
    make_case, assert_all_close
):
    case = make_case(rnn_mode="gru", **BOTH)
    case.inputs["input"][3:, 1] = np.nan
    with opdock.without_xla():
        function = tf.function(case.by_backprop, autograph=False).get_concrete_function(
            case.specs()
        )
    text = str(function.graph.as_graph_def())
    assert "_XlaMustCompile" not in text and "CustomGradient" not in text
    assert_all_close(function(tf.nest.map_structure(tf.constant, case.inputs)), case.by_reference())


def test_a_callers_xla_function_trains_with_unknown_sizes(make_case, assert_all_close):
    case = make_case(rnn_mode="rnn_tanh", **BOTH)
    function = tf.function(case.by_tape, [case.specs()], autograph=False, jit_compile=True)
    assert_all_close(function(case.inputs), case.by_reference())


@pytest.mark.parametrize("rnn_mode", ["rnn_relu", "lstm"])
def test_in_a_callers_xla_function_a_bad_length_makes_its_row_nan(make_case, rnn_mode):
    case = make_case(rnn_mode=rnn_mode, num_layers=1, **BOTH)
    function = tf.function(case.builder.call, jit_compile=True)
    bad = tf.nest.map_structure(
        tf.constant, {**case.inputs, "sequence_lengths": np.int32([6, 2, -1])}
    )
    for got, wanted in zip(function(**bad)[:2], case.by_reference(), strict=False):
        assert np.isnan(got.numpy()[:, [0, 2]]).all()
        np.testing.assert_allclose(got[:, 1], wanted[:, 1], atol=1e-9)


def test_a_v1_graph_sizes_packs_and_unpacks_a_buffer_from_placeholders():
    rng = np.random.default_rng(0)
    model = {"rnn_mode": "gru", "input_mode": "auto_select", **BOTH}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        names = ("num_layers", "num_units", "input_size")
        sizes = {name: tf.compat.v1.placeholder(tf.int32) for name in names}
        params = tf.compat.v1.placeholder(tf.float32)
        size = ops.CudnnRNNParamsSize(T="float32", S="int64", **model).build(**sizes).params_size
        lists = ops.CudnnRNNParamsToCanonical(num_params=24, **model).build(**sizes, params=params)
        packer = ops.CudnnRNNCanonicalToParams(**model)
        packed = packer.build(**sizes, weights=lists.weights, biases=lists.biases).params

        for features, columns, expected in ((5, 5, 378), (3, 0, 288)):
            feeds = dict(zip(sizes.values(), (2, 3, features), strict=True))
            assert session.run(size, feeds).tolist() == [expected]
            feeds[params] = rng.random(expected, np.float32)
            first, again = session.run([lists.weights[0], packed], feeds)
            assert first.shape == (3, columns)
            np.testing.assert_array_equal(again, feeds[params])

        with pytest.raises(tf.errors.InvalidArgumentError, match=r"num_params.* is 24"):
            session.run(packed, {**feeds, sizes["num_layers"]: 1})
