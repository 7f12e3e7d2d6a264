"""The five ops on the packed buffer. Where V1 and V2 share a kernel, `**attrs` tells them apart."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from opdock_cudnn.geometry import Dims, Geometry


def params_size(
    *, num_layers: Tensor, num_units: Tensor, input_size: Tensor, S: str, **attrs: Any
) -> Tensor:
    size = _geometry(attrs, num_layers, num_units, input_size).size
    return tf.cast(tf.convert_to_tensor([size], tf.int64), S)


def params_to_canonical(
    *, num_layers: Tensor, num_units: Tensor, input_size: Tensor, params: Tensor, **attrs: Any
) -> tuple[list[Tensor], list[Tensor]]:
    counts = (attrs.get(f"num_params_{of}") or attrs["num_params"] for of in ("weights", "biases"))
    weights, biases = _geometry(attrs, num_layers, num_units, input_size).canonical_shapes(*counts)
    pieces = cut(params, weights + biases)
    return pieces[: len(weights)], pieces[len(weights) :]


def canonical_to_params(
    *, weights: Sequence[Tensor], biases: Sequence[Tensor], **sizes_and_attrs: Any
) -> Tensor:
    return tf.concat([tf.reshape(piece, [-1]) for piece in (*weights, *biases)], axis=0)


def cut(flat: Tensor, shapes: Sequence[Dims]) -> list[Tensor]:
    """Consecutive pieces of these shapes. What is left over is ignored, as cuDNN does."""
    # One split, because the gradient of each slice would be as large as the whole.
    counts = [*map(math.prod, shapes), -1]
    pieces = tf.split(flat, tf.convert_to_tensor(counts), num=len(counts))
    return [tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=False)]


def _geometry(attrs: Mapping[str, Any], *sizes: Tensor) -> Geometry:
    def as_number(size: Tensor) -> int | Tensor:
        known = tf.get_static_value(size)
        return tf.cast(size, tf.int64) if known is None else int(known)

    return Geometry.of(attrs, *map(as_number, sizes))
