"""The declarations of the eleven CudnnRNN ops."""

from opdock import Op

_NEWEST = (
    "CudnnRNNV3",
    "CudnnRNNBackpropV3",
    "CudnnRNNParamsSize",
    "CudnnRNNParamsToCanonicalV2",
    "CudnnRNNCanonicalToParamsV2",
)


def is_older_version(op: type[Op]) -> bool:
    """Whether it is a newer op with fewer choices, and so shares that op's code."""
    return op.schema.name not in _NEWEST
