"""The reference and the portable kernel against torch's layers on the CPU, in float64."""

import itertools

import numpy as np
import pytest

from opdock import SchemaError
from opdock_cudnn import Layout, from_torch, to_torch

MODELS = [
    {"rnn_mode": mode, "direction": direction, "num_layers": layers}
    for mode, (direction, layers) in itertools.product(
        ("lstm", "gru", "rnn_tanh", "rnn_relu"), (("unidirectional", 3), ("bidirectional", 2))
    )
] + [
    {"num_proj": 3, "direction": "bidirectional"},
    {"num_proj": 2, "num_layers": 1, "lengths": (5, 5)},
    {"lengths": (19, 3, 11, 20), "time": 20, "direction": "bidirectional"},
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def module_for(torch, layout, **options):
    options.update(num_layers=layout.num_layers, bidirectional=layout.direction == "bidirectional")
    sizes = (layout.input_size, layout.num_units)
    torch.manual_seed(0)
    if layout.rnn_mode == "lstm":
        return torch.nn.LSTM(*sizes, proj_size=layout.num_proj, **options).double()
    if layout.rnn_mode == "gru":
        return torch.nn.GRU(*sizes, **options).double()
    return torch.nn.RNN(*sizes, nonlinearity=layout.rnn_mode[4:], **options).double()


def by_torch(torch, module, case):
    """The outputs, the gradients of the input and the state, and those of the parameters."""
    rnn = torch.nn.utils.rnn
    x, h, c = (torch.tensor(a, requires_grad=True) for a in list(case.inputs.values())[:3])
    lengths = case.inputs["sequence_lengths"].tolist()
    packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, final = module(packed, (h, c) if case.is_lstm else h)
    y, _ = rnn.pad_packed_sequence(y, total_length=len(x))
    outputs = [y, *final] if case.is_lstm else [y, final]
    upstream = [torch.tensor(grad) for grad in case.upstream.values()]
    torch.autograd.backward(outputs, upstream[: len(outputs)])
    grads = [source.grad for source in (x, h, c)[: len(outputs)]]
    by_name = {name: parameter.grad for name, parameter in module.named_parameters()}
    return [tensor.detach().numpy() for tensor in outputs + grads], by_name


@pytest.mark.parametrize("model", MODELS, ids=lambda model: "-".join(map(str, model.values())))
def test_outputs_and_all_gradients_equal_torchs(torch, make_case, assert_all_close, model):
    case = make_case(**model)
    module = module_for(torch, case.layout)
    case.inputs["params"] = from_torch(case.layout, module.state_dict())
    results, parameter_grads = by_torch(torch, module, case)
    wanted = [*results, from_torch(case.layout, parameter_grads)]

    padding = np.arange(len(case.inputs["input"]))[:, None] >= case.inputs["sequence_lengths"]
    case.inputs["input"][padding] = case.upstream["output_backprop"][padding] = np.nan
    assert_all_close(case.by_reference(), wanted)
    assert_all_close(case.by_tape(case.inputs), wanted)
    assert_all_close(case.by_backprop(case.inputs), wanted)


def test_a_large_traced_batch_equals_torch(torch, make_case, assert_all_close):
    """From 32 sequences on, a graph runs the long and the short ones as two loops."""
    import tensorflow as tf

    lengths = np.random.default_rng(0).integers(1, 8, 33)
    case = make_case(lengths, time=7, num_layers=1, direction="bidirectional")
    module = module_for(torch, case.layout)
    case.inputs["params"] = from_torch(case.layout, module.state_dict())
    results, parameter_grads = by_torch(torch, module, case)
    got = tf.function(case.by_tape)(tf.nest.map_structure(tf.constant, case.inputs))
    assert_all_close(got, [*results, from_torch(case.layout, parameter_grads)])


@pytest.mark.parametrize("rnn_mode", ["lstm", "gru"])
def test_skip_input_is_torch_with_identity_matrices(torch, make_case, assert_all_close, rnn_mode):
    model = {"input_mode": "skip_input", "input_size": 4, "direction": "bidirectional"}
    case = make_case(rnn_mode=rnn_mode, **model)
    module, state = module_for(torch, case.layout), to_torch(case.layout, case.inputs["params"])
    module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    assert_all_close(case.by_tape(case.inputs)[:-1], by_torch(torch, module, case)[0])
    np.testing.assert_array_equal(from_torch(case.layout, state), case.inputs["params"])


def test_a_module_without_biases_gets_zeros(torch):
    layout = Layout(num_layers=1, num_units=4, input_size=3)
    params = from_torch(layout, module_for(torch, layout, bias=False).state_dict())
    assert params[:-32].all() and not params[-32:].any()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"num_layers": 2}, "expected .*weight_ih_l1"),
        ({"rnn_mode": "gru"}, r"weight_ih_l0 has shape \(16, 4\), expected \(12, 4\)"),
        ({"input_mode": "skip_input"}, "not the identity"),
    ],
)
def test_another_models_state_dict_is_refused(torch, other, message):
    sizes = {"num_layers": 1, "num_units": 4, "input_size": 4}
    with pytest.raises(SchemaError, match=message):
        from_torch(Layout(**{**sizes, **other}), module_for(torch, Layout(**sizes)).state_dict())
