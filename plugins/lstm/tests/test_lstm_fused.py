"""The fused kernels of the sequence ops, at sizes that the conformance kit's gradients skip."""

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import ops
from opdock_lstm import reference
from opdock_lstm.fused.compiled import block_lstm

pytestmark = pytest.mark.skipif(bool(block_lstm.unavailable()), reason="fused kernels cannot run")


def random_inputs(time, batch, features, units):
    rng = np.random.default_rng(0)
    shapes = {"x": (time, batch, features), "w": (features + units, 4 * units), "b": (4 * units,)}
    shapes |= dict.fromkeys(("cs_prev", "h_prev"), (batch, units))
    shapes |= dict.fromkeys(("wci", "wcf", "wco"), (units,))
    return {name: rng.uniform(-0.2, 0.2, shape).astype("float32") for name, shape in shapes.items()}


@pytest.mark.parametrize("sizes", [(3, 1, 1, 1), (60, 1, 0, 9), (4, 6, 259, 17), (5, 70, 5, 67)])
def test_odd_sizes_equal_the_reference(sizes):
    inputs, steps = random_inputs(*sizes), sizes[0] - 1
    wide = {name: array.astype("float64") for name, array in inputs.items()}
    wanted = reference.block_lstm_v2(seq_len_max=steps, cell_clip=0, use_peephole=True, **wide)
    wanted = [np.ma.filled(output, 0) for output in wanted]  # Undefined past the last step.
    names = list(ops.BlockLSTMV2.schema.output_args)
    gradients = reference.block_lstm_grad_v2(
        seq_len_max=steps,
        use_peephole=True,
        cs_grad=np.zeros_like(wanted[0]),
        h_grad=np.ones_like(wanted[0]),
        **wide,
        **dict(zip(names, wanted, strict=True)),
    )

    @tf.function(autograph=False)
    def run(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            op = ops.BlockLSTMV2(use_peephole=True).using("fused")
            outputs = op.call(seq_len_max=steps, **inputs)
        sources = [name.removesuffix("_grad") for name in ops.BlockLSTMGradV2.schema.output_args]
        return [*outputs, *tape.gradient(outputs.h, [inputs[name] for name in sources])]

    for ours, theirs in zip(run(inputs), [*wanted, *gradients], strict=True):
        np.testing.assert_allclose(ours, theirs, 2e-5, 2e-5)


def test_forward_mode_gradients_of_a_large_default_call_still_work():
    inputs = {name: tf.constant(array) for name, array in random_inputs(2, 32, 128, 128).items()}
    assert (
        opdock.default_registry().resolve("BlockLSTM", dtype="float32", eager=True).name == "fused"
    )
    with tf.GradientTape() as tape:
        tape.watch(inputs["b"])
        total = tf.reduce_sum(ops.BlockLSTM().call(seq_len_max=2, **inputs).h)
    with tf.autodiff.ForwardAccumulator(inputs["b"], tf.ones([512])) as accumulator:
        again = tf.reduce_sum(ops.BlockLSTM().call(seq_len_max=2, **inputs).h)
    wanted = tf.reduce_sum(tape.gradient(total, inputs["b"]))
    np.testing.assert_allclose(accumulator.jvp(again), wanted, 1e-4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"seq_len_max": 4}, "seq_len_max is 4, expected 0 to 3"),
        ({"seq_len_max": -1}, "seq_len_max is -1"),
        ({"w": np.zeros((8, 20), "float32")}, r"w has shape \(8, 20\), expected .* = \(9, 20\)"),
        ({"wco": np.zeros(4, "float32")}, r"wco has shape \(4,\)"),
        ({"h_prev": np.zeros((3, 5), "float32")}, r"h_prev has shape \(3, 5\)"),
    ],
)
def test_mistaken_inputs_that_reach_the_compiled_node_raise(mistake, message):
    options = {"is_icfo": True, "forget_bias": 1.0, "cell_clip": 0.0, "use_peephole": False}
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        block_lstm(**{"seq_len_max": 3, **random_inputs(3, 2, 4, 5), **options, **mistake})
