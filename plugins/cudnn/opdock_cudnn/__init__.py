"""TensorFlow's CudnnRNN ops, with a GPU or without one."""

from opdock_cudnn.interop import from_keras, from_torch, to_keras, to_torch
from opdock_cudnn.layout import Gate, LayerWeights, Layout
from opdock_cudnn.ops.params import (
    CudnnRNNCanonicalToParams,
    CudnnRNNCanonicalToParamsV2,
    CudnnRNNParamsSize,
    CudnnRNNParamsToCanonical,
    CudnnRNNParamsToCanonicalV2,
)
from opdock_cudnn.ops.rnn import (
    CudnnRNN,
    CudnnRNNBackprop,
    CudnnRNNBackpropV2,
    CudnnRNNBackpropV3,
    CudnnRNNV2,
    CudnnRNNV3,
)

__all__ = [
    "CudnnRNN",
    "CudnnRNNBackprop",
    "CudnnRNNBackpropV2",
    "CudnnRNNBackpropV3",
    "CudnnRNNCanonicalToParams",
    "CudnnRNNCanonicalToParamsV2",
    "CudnnRNNParamsSize",
    "CudnnRNNParamsToCanonical",
    "CudnnRNNParamsToCanonicalV2",
    "CudnnRNNV2",
    "CudnnRNNV3",
    "Gate",
    "LayerWeights",
    "Layout",
    "from_keras",
    "from_torch",
    "to_keras",
    "to_torch",
]
