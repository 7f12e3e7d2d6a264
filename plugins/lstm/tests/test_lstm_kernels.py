"""What the portable kernels promise beyond the conformance kit's checks."""

import numpy as np
import pytest
import tensorflow as tf

from opdock import ops
from opdock_lstm import reference

BATCH, FEATURES, UNITS = 3, 6, 4
PEEPHOLES = ("wci", "wcf", "wco")


def random(dtype="float32", **shapes):
    rng = np.random.default_rng(3)
    return {name: rng.uniform(-0.8, 0.9, shape).astype(dtype) for name, shape in shapes.items()}


def lstm_inputs(*time, dtype="float32"):
    return random(
        dtype,
        x=(*time, BATCH, FEATURES),
        **dict.fromkeys(("cs_prev", "h_prev"), (BATCH, UNITS)),
        w=(FEATURES + UNITS, 4 * UNITS),
        **dict.fromkeys(PEEPHOLES, UNITS),
        b=4 * UNITS,
    )


def gru_inputs():
    rows = FEATURES + UNITS
    state = {"x": (BATCH, FEATURES), "h_prev": (BATCH, UNITS)}
    return random(**state, w_ru=(rows, 2 * UNITS), w_c=(rows, UNITS), b_ru=2 * UNITS, b_c=UNITS)


def constants(arrays):
    return {name: tf.constant(array) for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("op", "time"), [("BlockLSTM", 5), ("BlockLSTMV2", 5), ("BlockLSTMV2", 40)]
)
def test_outputs_and_gradients_equal_torchs(op, time):
    torch = pytest.importorskip("torch")
    arrays = lstm_inputs(time, dtype="float64")
    theirs = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    # torch's gates are in the order i, f, c, o, and it has no forget bias.
    order = [0, 2, 1, 3] if op == "BlockLSTM" else [0, 1, 2, 3]
    w, b = (theirs[n].unflatten(-1, (4, UNITS))[..., order, :].flatten(-2) for n in ("w", "b"))
    forget_bias = torch.tensor([0.0, op == "BlockLSTM", 0, 0]).double().repeat_interleave(UNITS)
    module = torch.nn.LSTM(FEATURES, UNITS).double()
    weights = (w[:FEATURES].T, w[FEATURES:].T, b, forget_bias)
    state = (theirs["h_prev"][None], theirs["cs_prev"][None])
    parameters = dict(zip(module.state_dict(), weights, strict=True))
    h, (_, cs) = torch.func.functional_call(module, parameters, (theirs["x"], state))
    (h.sin().sum() + cs.cos().sum()).backward()

    ours = constants(arrays)
    with tf.GradientTape() as tape:
        tape.watch(ours)
        outputs = getattr(ops, op)(cell_clip=0.0).call(seq_len_max=time, **ours)
        loss = tf.reduce_sum(tf.sin(outputs.h)) + tf.reduce_sum(tf.cos(outputs.cs[-1]))
    np.testing.assert_allclose(outputs.h, h.detach(), atol=1e-12)
    for name, grad in tape.gradient(loss, ours).items():
        wanted = 0 if name in PEEPHOLES else theirs[name].grad
        np.testing.assert_allclose(grad, wanted, atol=1e-10, err_msg=name)


@pytest.mark.parametrize(("steps", "traced"), [(0, False), (3, False), (3, True)])
def test_past_seq_len_max_all_is_zero_whatever_the_input_holds(steps, traced):
    arrays = lstm_inputs(5)
    arrays["x"][steps:] = np.nan

    def run(length, inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = ops.BlockLSTM(use_peephole=True).call(seq_len_max=length, **inputs)
        return outputs, tape.gradient(list(outputs), inputs)

    run = tf.function(run, autograph=False) if traced else run
    outputs, grads = run(tf.constant(steps, tf.int64), constants(arrays))
    for sequence in (*outputs, grads["x"]):
        assert np.all(sequence[steps:] == 0) and np.all(sequence[:steps] != 0)
    assert all(np.isfinite(grad).all() for grad in grads.values())


def test_in_a_callers_xla_function_a_length_past_the_end_gives_nan():
    function = tf.function(ops.BlockLSTM().call, jit_compile=True)
    outputs = function(seq_len_max=tf.constant(6, tf.int64), **constants(lstm_inputs(5)))
    assert np.isnan(outputs).all()


@pytest.mark.parametrize(("dtype", "spacing"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_half_precision_is_rounded_once_however_long_the_sequence(dtype, spacing):
    arrays = lstm_inputs(60, dtype=dtype)
    attrs = {"forget_bias": 3.0, "cell_clip": 0.0, "use_peephole": False}
    cs = ops.BlockLSTM(**attrs).call(seq_len_max=60, **arrays).cs
    wide = {name: array.astype("float64") for name, array in arrays.items()}
    wanted = reference.block_lstm(seq_len_max=np.int64(60), **wide, **attrs)[1]
    np.testing.assert_allclose(cs.numpy().astype("float64"), wanted, rtol=spacing / 2, atol=2e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize(
    ("builder", "arrays"),
    [
        (ops.LSTMBlockCell(use_peephole=True, cell_clip=0.4), lstm_inputs()),
        (ops.GRUBlockCell(), gru_inputs()),
    ],
    ids=["lstm", "gru"],
)
def test_the_cells_convert_to_tflite_builtins(builder, arrays, tmp_path):
    function = tf.function(lambda **inputs: builder.call(**inputs)._asdict())
    specs = {name: tf.TensorSpec(array.shape, name=name) for name, array in arrays.items()}
    concrete = function.get_concrete_function(**specs)
    tf.saved_model.save(tf.Module(), tmp_path, concrete)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    got = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()(**arrays)
    for name, wanted in builder.using("native").call(**arrays)._asdict().items():
        np.testing.assert_allclose(got[name], wanted, atol=1e-6, err_msg=name)


def test_a_trace_with_unknown_sizes_has_few_nodes():
    """Tracing, optimising, saving and loading all take time for each node."""
    inputs = lstm_inputs(5)
    specs = {name: tf.TensorSpec([None] * array.ndim) for name, array in inputs.items()}
    op = ops.BlockLSTM(use_peephole=True).using("portable")
    function = tf.function(lambda steps, tensors: op.call(seq_len_max=steps, **tensors))
    traced = function.get_concrete_function(tf.TensorSpec([], tf.int64), specs)
    assert len(traced.graph.get_operations()) < 300
