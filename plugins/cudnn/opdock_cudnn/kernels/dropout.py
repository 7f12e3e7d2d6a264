"""Dropout whose masks follow from a seed, which travels to the backward op in `reserve_space`."""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from opdock import SchemaError
from opdock_cudnn.geometry import MASK_SEED_DIGITS

# Every digit is exact even in bfloat16, and four of them fit an int32.
_BASE = 128

# To TensorFlow's random ops the seeds (0, 0) mean "unseeded"; to cuDNN they are just a seed.
_IN_PLACE_OF_ZEROS = (0, 2**62)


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
        halves = tf.reshape(tf.cast(self.digits, tf.int32), [2, MASK_SEED_DIGITS // 2])
        powers = [_BASE**place for place in range(MASK_SEED_DIGITS // 2)]
        seed = tf.reduce_sum(halves * powers, axis=1) + layer
        # Named, since XLA would choose another generator and so other masks.
        noise = tf.random.stateless_uniform(tf.shape(x), seed, alg="philox")
        return tf.where(noise >= self.rate, x / (1 - self.rate), tf.zeros_like(x))


def draw(rate: float, seed: int, seed2: int, dtype: tf.DType) -> Dropout:
    """New masks on every run. As on a GPU, the generator's state belongs to the node."""
    if not rate:
        return Dropout(rate, tf.zeros([MASK_SEED_DIGITS], dtype))
    seed, seed2 = (seed, seed2) if seed or seed2 else _IN_PLACE_OF_ZEROS
    digits = tf.raw_ops.RandomUniformInt(
        shape=[MASK_SEED_DIGITS], minval=0, maxval=_BASE, seed=seed, seed2=seed2
    )
    return Dropout(rate, tf.cast(digits, dtype))
