"""The one place where this package reaches into TensorFlow's private modules."""

from tensorflow.core.protobuf.tpu.tpu_embedding_configuration_pb2 import TPUEmbeddingConfiguration
from tensorflow.python.eager.context import context as eager_context
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.tpu import tpu_embedding_v2, tpu_embedding_v2_utils

__all__ = [
    "ResourceVariable",
    "TPUEmbeddingConfiguration",
    "eager_context",
    "eager_mode",
    "tpu_embedding_v2",
    "tpu_embedding_v2_utils",
]
