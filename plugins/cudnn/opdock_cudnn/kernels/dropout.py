"""Dropout whose masks follow from a seed, which travels to the backward op in `reserve_space`."""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from opdock import SchemaError, node_run_index
from opdock_cudnn.geometry import MASK_SEED_DIGITS

# Every digit is exact even in bfloat16, and all of them together fit an int64.
_BASE = 128

# To TensorFlow's random ops the seeds (0, 0) mean "unseeded"; to cuDNN they are just a seed.
_IN_PLACE_OF_ZEROS = (0, 2**62)

# How far a stateful random op advances its Philox counter for each number that it gives.
_COUNTS_PER_NUMBER = 256


class Dropout(NamedTuple):
    rate: float
    digits: Tensor

    def __call__(self, x: Tensor, layer: int | Tensor) -> Tensor:
        if not self.rate:
            return x
        if not self.digits.shape.is_compatible_with([MASK_SEED_DIGITS]):
            raise SchemaError(
                f"CudnnRNNBackprop: reserve_space has shape {self.digits.shape}, expected "
                f"({MASK_SEED_DIGITS},): with dropout it must come from a forward call of the "
                "portable kernel with is_training=True"
            )
        powers = [_BASE**place for place in range(MASK_SEED_DIGITS)]
        key = tf.reduce_sum(tf.cast(self.digits, tf.int64) * powers, keepdims=True)
        # Only the generator's raw bits are the same with and without XLA; its floats are not.
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=tf.shape(x),
            key=tf.cast(key, tf.uint64),
            counter=tf.cast(tf.stack([0, layer]), tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.int32,
        )
        kept = bits >= tf.int32.min + int(self.rate * 2**32)
        return tf.where(kept, x / (1 - self.rate), tf.zeros_like(x))


def draw(rate: float, seed: int, seed2: int, dtype: tf.DType) -> Dropout:
    """New masks on every run. As on a GPU, the generator's state belongs to the node."""
    if not rate:
        return Dropout(rate, tf.zeros([MASK_SEED_DIGITS], dtype))
    seed, seed2 = (seed, seed2) if seed or seed2 else _IN_PLACE_OF_ZEROS
    return Dropout(rate, tf.cast(_next_digits(seed, seed2), dtype))


def _next_digits(seed: int, seed2: int) -> Tensor:
    shape = [MASK_SEED_DIGITS]
    run = node_run_index()
    if run is None or not tf.executing_eagerly():
        return tf.raw_ops.RandomUniformInt(
            shape=shape, minval=0, maxval=_BASE, seed=seed, seed2=seed2
        )
    # An eager op's state outlives a bridged node, so compute what the op would give in this run.
    position = run * MASK_SEED_DIGITS * _COUNTS_PER_NUMBER
    return tf.raw_ops.StatelessRandomUniformIntV2(
        shape=shape,
        key=tf.constant([seed % 2**64], tf.uint64),
        counter=tf.constant([position, seed2 % 2**64], tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        minval=0,
        maxval=_BASE,
    )
