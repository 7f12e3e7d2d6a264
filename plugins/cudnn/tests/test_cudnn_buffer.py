"""The packed buffer: its layout, the conversion ops and the typed helpers."""

from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock import SchemaError, ops
from opdock_cudnn import Layout

PROJECTED = Layout(num_layers=2, num_units=4, input_size=3, direction="bidirectional", num_proj=2)


@st.composite
def layouts(draw):
    units = draw(st.integers(1, 4))
    input_mode = draw(st.sampled_from(["linear_input", "skip_input", "auto_select"]))
    return Layout(
        num_layers=draw(st.integers(1, 3)),
        num_units=units,
        input_size=units if input_mode == "skip_input" else draw(st.integers(1, 4)),
        rnn_mode=draw(st.sampled_from(["lstm", "gru", "rnn_tanh"])),
        input_mode=input_mode,
        direction=draw(st.sampled_from(["unidirectional", "bidirectional"])),
        num_proj=draw(st.integers(0, units)),
    )


def test_offsets_of_a_projected_bidirectional_stack():
    layers = PROJECTED.unpack(np.arange(512))
    starts = [
        (w.gates["i"].w[0, 0], w.gates["i"].r[0, 0], w.projection[0, 0], w.gates["i"].w_bias[0])
        for w in layers
    ]
    assert PROJECTED.size == 512
    assert starts == [
        (0, 48, 80, 384),
        (88, 136, 168, 416),
        (176, 240, 272, 448),
        (280, 344, 376, 480),
    ]
    assert [(w.layer, w.reverse) for w in layers] == [(0, False), (0, True), (1, False), (1, True)]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(layouts())
def test_the_ops_and_the_helpers_agree_and_are_exact_inverses(layout):
    attrs = asdict(layout)
    sizes = {name: attrs.pop(name) for name in ("num_layers", "num_units", "input_size")}
    params = np.random.default_rng(0).random(layout.size).astype(np.float16)
    weights, biases = ops.CudnnRNNParamsToCanonicalV2(**attrs).call(**sizes, params=params)
    layers = layout.unpack(params)
    for named, listed in zip(
        layers[-1].gates.values(), biases[-len(layers[0].gates) :], strict=True
    ):
        np.testing.assert_array_equal(named.r_bias, listed)

    flat = [weight.numpy().ravel() for weight in weights]
    packer = ops.CudnnRNNCanonicalToParamsV2(**attrs)
    for again in (
        packer.call(**sizes, weights=flat, biases=biases).params,
        layout.pack(layers[::-1]),
    ):
        np.testing.assert_array_equal(again, params, strict=True)


def test_a_projection_as_wide_as_the_cell_is_none():
    sizes = {"num_layers": 2, "num_units": 4, "input_size": 3}
    assert Layout(num_proj=4, **sizes).size == Layout(**sizes).size


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rnn_mode": "LSTM"}, "rnn_mode is 'LSTM', expected one of"),
        ({"num_layers": 0}, "num_layers is 0"),
        ({"num_units": 4.0}, "num_units is 4.0"),
        ({"num_proj": 5}, "num_proj is 5, expected at most num_units = 4"),
        ({"input_mode": "skip_input"}, "input_size is 3, expected num_units = 4"),
    ],
)
def test_an_impossible_layout_is_refused(fields, message):
    with pytest.raises(SchemaError, match=message):
        Layout(**{**asdict(PROJECTED), **fields})


def test_weights_that_do_not_fit_are_refused_by_name():
    with pytest.raises(SchemaError, match=r"shape \(511,\), expected a vector of at least 512"):
        PROJECTED.unpack(np.zeros(511))
    *others, last = PROJECTED.unpack(np.zeros(512))
    transposed = {**last.gates, "g": last.gates["g"]._replace(r=np.zeros((2, 4)))}
    for wrong, message in [
        (others[0], r"got the \(layer, reverse\)"),
        (last._replace(gates=transposed), r"r of gate g in reverse layer 1 has shape \(2, 4\)"),
        (last._replace(gates={}), "has gates"),
        (last._replace(projection=None), "lacks its projection"),
    ]:
        with pytest.raises(SchemaError, match=message):
            PROJECTED.pack([*others, wrong])
