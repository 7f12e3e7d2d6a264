"""Train a small LSTM with BlockLSTM and AMSGrad, through opdock alone and under XLA.

The task needs memory: at each step, repeat the value seen two steps before.
"""

import numpy as np
import tensorflow as tf

from opdock_lstm import BlockLSTM
from opdock_optimizers import ResourceApplyAdamWithAmsgrad

TIME, BATCH, UNITS, DELAY, STEPS = 12, 32, 16, 2, 300
BETA1, BETA2 = 0.9, 0.999

rng = np.random.default_rng(0)
w = tf.Variable(rng.normal(0, 0.3, (1 + UNITS, 4 * UNITS)), dtype=tf.float32)
b = tf.Variable(tf.zeros(4 * UNITS))
readout = tf.Variable(rng.normal(0, 0.3, (UNITS, 1)), dtype=tf.float32)
weights = [w, b, readout]
slots = [{name: tf.Variable(tf.zeros_like(var)) for name in ("m", "v", "vhat")} for var in weights]


def loss_of(x: tf.Tensor) -> tf.Tensor:
    state, unused = tf.zeros((BATCH, UNITS)), tf.zeros(UNITS)
    lstm = BlockLSTM().call(
        seq_len_max=TIME,
        x=x,
        cs_prev=state,
        h_prev=state,
        w=w,
        wci=unused,
        wcf=unused,
        wco=unused,
        b=b,
    )
    return tf.reduce_mean(tf.square(lstm.h[DELAY:] @ readout - x[:-DELAY]))


@tf.function(jit_compile=True)  # Stock TensorFlow can compile neither op.
def train(x: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = loss_of(x)
    for var, state, grad in zip(weights, slots, tape.gradient(loss, weights), strict=True):
        ResourceApplyAdamWithAmsgrad().call(
            var=var,
            **state,
            beta1_power=BETA1**step,  # The op does not count steps.
            beta2_power=BETA2**step,
            lr=0.02,
            beta1=BETA1,
            beta2=BETA2,
            epsilon=1e-8,
            grad=grad,
        )
    return loss


def main() -> None:
    for step in range(1, STEPS + 1):
        x = tf.constant(rng.normal(size=(TIME, BATCH, 1)), tf.float32)
        loss = float(train(x, tf.constant(step, tf.float32)))
        if step == 1 or step % 50 == 0:
            print(f"step {step:3}: loss {loss:.4f}")
    if not loss < 0.05:
        raise SystemExit("The LSTM did not learn the task.")


if __name__ == "__main__":
    main()
