"""The tables live in the emulator, so these kernels hand it their batches in another form."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

import opdock
from opdock import Kernel


def emulated(op: str, /, **call: Any) -> Any:
    return opdock.default_registry().resolve(op, name="emulated").fn(**call)


def enqueue_integer_batch(*, batch: Sequence[Tensor], **call: Any) -> Any:
    """As a sparse batch with one id in each row."""
    return emulated(
        "EnqueueTPUEmbeddingSparseBatch",
        sample_indices=[tf.range(tf.size(ids)) for ids in batch],
        embedding_indices=batch,
        aggregation_weights=[tf.ones_like(ids, tf.float32) for ids in batch],
        **call,
    )


def enqueue_sparse_batch(**call: Any) -> Any:
    """With the ids in reverse, so that each row is summed in another order."""
    for name in ("sample_indices", "embedding_indices", "aggregation_weights"):
        call[name] = [tf.reverse(tensor, [0]) for tensor in call[name]]
    return emulated("EnqueueTPUEmbeddingSparseBatch", **call)


def activations(*, sliced_activations: Tensor, **_: Any) -> Tensor:
    return sliced_activations + 0.0


KERNELS = [
    Kernel("EnqueueTPUEmbeddingIntegerBatch", enqueue_integer_batch, name="plain"),
    Kernel("EnqueueTPUEmbeddingSparseBatch", enqueue_sparse_batch, name="plain"),
    Kernel("TPUEmbeddingActivations", activations, name="plain"),
]
